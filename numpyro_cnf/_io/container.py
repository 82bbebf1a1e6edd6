"""The file itself: named arrays and a JSON description, in one safetensors file."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

FORMAT = "numpyro_cnf"
VERSION = 3
MAX_BYTES = 2**31
MAX_DESCRIPTION = 2**22


def _checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}:{array.dtype}:{list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def write(path: str | os.PathLike, description: Any, arrays: dict[str, np.ndarray]) -> None:
    """Write the file under another name and then rename it, so an old one is never half gone."""
    path, text = Path(path).resolve(), json.dumps(description, allow_nan=False)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    metadata = {"format": FORMAT, "version": str(VERSION), "description": text}
    content = safetensors.numpy.save(arrays, {**metadata, "sha256": _checksum(text, arrays)})
    if len(content) > MAX_BYTES or len(text) > MAX_DESCRIPTION:
        raise ValueError("This flow is past the file limits: 2 GiB, and 4 MiB of description.")
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> tuple[str, dict[str, np.ndarray], int]:
    """The description, the arrays and the format version of a whole, undamaged file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    if Path(path).stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of 2 GiB, so `save` did not write it.")
    try:
        # safetensors checks every size in the header against the length of the file.
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _require_ours(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is truncated or damaged, or was not written by `numpyro_cnf.save` ({error}). "
            "Copy or save it again."
        ) from error
    text = metadata.get("description", "")
    if len(text) > MAX_DESCRIPTION or metadata.get("sha256") != _checksum(text, arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or save it again.")
    return text, arrays, int(metadata["version"])


def _require_ours(path: str | os.PathLike, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not one from `numpyro_cnf.save`.")
    if metadata.get("version") not in [str(i + 1) for i in range(VERSION)]:
        raise ValueError(
            f"{path} has format version {metadata.get('version')!r:.20}, and this release reads "
            f"versions up to {VERSION}. If the file is newer, upgrade numpyro_cnf."
        )
