"""Bring the description in an older file up to the current format."""

from collections.abc import Mapping
from typing import Any


def migrated(kind: str, description: Any, arrays: Mapping[str, Any], version: int) -> Any:
    """The description of a `"distribution"` or a `"posterior"`, in the current format."""
    if kind != "posterior":
        return _from_version_1(description, False) if version == 1 else description
    fields = description["dict"]
    if version == 1:
        fields = fields | _verdict_of_version_1(fields, arrays)
    return {"dict": _migrate_posterior_of_version_2(fields, arrays) if version <= 2 else fields}


def _migrate_posterior_of_version_2(
    fields: dict[str, Any], arrays: Mapping[str, Any]
) -> dict[str, Any]:
    """Each Gaussian counted as a mode, and the probe's densities lack the padding."""
    fields = dict(fields)
    counts = (len(array) for name, array in arrays.items() if name.endswith(".mode_logits"))
    return {
        "probe": {"tuple": [fields.pop("probe"), fields.pop("probe_log_density")]},
        **fields,
        "num_modes": next(counts, 1),
        "has_plain_coordinates": True,
        "extrapolated_sites": {"tuple": []},
        "fingerprint": None,
    }


def _verdict_of_version_1(fields: dict[str, Any], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Importance sampling was the only correction, and these were its checks."""
    sound = fields["pareto_k"] <= 0.7 and fields["efficiency"] >= 0.01
    # Its search stopped at 32 modes.
    sound &= all(len(a) < 32 for name, a in arrays.items() if name.endswith(".mode_logits"))
    return {
        "doubt": None if sound else "the flow misses part of the posterior. Fit again.",
        "forward_mode": False,
        **dict.fromkeys(("particles", "particle_weights", "num_starts", "num_evaluations")),
    }


def _from_version_1(node: Any, fitted: bool) -> Any:
    """Blocks act everywhere, and flows keep their samplers' coordinates, as posteriors need."""
    if isinstance(node, list):
        return [_from_version_1(item, fitted) for item in node]
    if not isinstance(node, dict):
        return node
    if "dict" in node:  # Its keys are a user's names.
        return {"dict": {k: _from_version_1(v, fitted) for k, v in node["dict"].items()}}
    if "flow" in node:
        fitted = node["flow"]["layout"] is not None
        node = {"flow": {**node["flow"], "several_modes": False, "embedding": None}}
    if "block" in node:
        calibrated = fitted and node["block"]["steps"]["class"] == "FixedSteps"
        block = {**node["block"], "region": None, "coverage": None, "calibrated": calibrated}
        return {**node, "block": block, "stack": None}
    return {key: _from_version_1(value, fitted) for key, value in node.items()}
