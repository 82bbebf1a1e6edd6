"""Run the benchmarks, print Markdown tables and write JSON: `python -m benchmarks --help`."""

import argparse
import importlib.metadata
import json
import os
import pkgutil
import sys
from pathlib import Path

import jax

SUITES = {
    "solves": "solves:run",
    "interfaces": "interfaces:run",
    "divergences": "interfaces:divergences",
    "priors": "priors:run",
    "tails": "real_chains:tails",
    "heavy_tails": "real_chains:heavy_tails",
    "dependent": "real_chains:dependent",
    "angles": "real_chains:angles",
    "cosmology": "real_chains:cosmology",
    "densities": "known_densities:run",
    "marginals": "known_densities:marginals",
    "product": "reach:product",
    "reach": "reach:errors",
    "catalogue": "catalogue:run",
    "embedding": "simulators:run",
    "textbook": "textbook:run",
    "forms": "forms:run",
    "accuracy": "accuracy:run",
    "closed_forms": "closed_forms:run",
    "large": "large:against_nuts",
    "scaling": "large:scaling",
    "subsampled": "large:subsampled",
    "guides": "guides:run",
    "budget": "costs:budget",
    "evaluations": "costs:evaluations",
    "calls": "costs:calls",
    "chains": "chains:run",
    "peers": "peers:run",
    "gpu": "gpu:run",
}


def cell(value):
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def table(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(c)) for c in columns] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny cases, to check that all runs")
    parser.add_argument("--data", type=Path, help="the folder that `benchmarks.data` fills")
    parser.add_argument("--only", nargs="+", help="run only these models or tables")
    parser.add_argument("--seeds", type=int, default=3, help="fits per model or table")
    parser.add_argument("--json", type=Path, default=Path("output/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    known_names = set()

    def select_names(names):
        known_names.update(names)
        return [name for name in names if name in (options.only or names)]

    options.select = select_names
    options.json.parent.mkdir(parents=True, exist_ok=True)
    versions = {name: importlib.metadata.version(name) for name in ("jax", "numpyro", "diffrax")}
    results = {
        "machine": {
            "device": jax.devices()[0].device_kind,
            "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
            **versions,
        }
    }
    print(results["machine"])
    for suite in options.suites or SUITES:
        rows = results[suite] = []
        for row in pkgutil.resolve_name(f"benchmarks.{SUITES[suite]}")(options):
            rows.append(row)
            print(*map(cell, row.values()), sep=" | ", file=sys.stderr, flush=True)
            options.json.write_text(json.dumps(results, indent=1, default=float))
        print(f"\n## {suite}\n\n{table(rows) if rows else 'Skipped.'}", flush=True)
    if unknown := sorted(set(options.only or ()) - known_names):
        sys.exit(f"--only: these suites have no case {unknown}. They have {sorted(known_names)}.")
    checked = [
        row for suite in ("accuracy", "closed_forms", "gpu") for row in results.get(suite, ())
    ]
    if failed := [row.get("model") or row["case"] for row in checked if row["passes"] != "yes"]:
        sys.exit(f"These failed their checks: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
