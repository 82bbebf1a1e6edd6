"""The command line that the examples share."""

import argparse
from pathlib import Path


def options(description, **extra):
    """Parse `--short`, `--output`, and one more option for each entry of `extra`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--short", action="store_true", help="train briefly, to check that it runs")
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for figures")
    for name, settings in extra.items():
        parser.add_argument(f"--{name}", **settings)
    parsed = parser.parse_args()
    parsed.output.mkdir(parents=True, exist_ok=True)
    return parsed
