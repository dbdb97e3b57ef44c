"""Reading safetensors files: named arrays, and metadata of strings."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, import_extra
from nnlm.files import READ_ERRORS, first_bytes, format_suffix, is_compressed, open_bytes, scratch_folder
from nnlm.outputs import note_input

_REALS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def is_tensor_file(path: Path) -> bool:
    """Tell by the file's name, or by its start: the header's length in eight bytes, and then JSON."""
    if format_suffix(path) == ".safetensors":
        return not path.is_dir()
    return first_bytes(path, 10)[6:] == b'\0\0{"'


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Path]]:
    """Give the library, and a name under which it can read the file."""
    safetensors = import_extra("safetensors", "export")
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    note_input(path)
    try:
        if is_compressed(path):
            with scratch_folder() as folder, open_bytes(path) as file:
                (folder / "unpacked").write_bytes(file.read())
                yield safetensors, folder / "unpacked"
        else:
            yield safetensors, path
    except (safetensors.SafetensorError, *READ_ERRORS) as error:
        raise InputError(f"{path} cannot be read as safetensors ({error})") from None


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path) as (safetensors, plain), safetensors.safe_open(plain, "numpy") as file:
        return dict(file.metadata() or {})


def saved_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return the config that `nnlm export` saved. It is empty if the key is missing, or another program's."""
    try:
        config = dict(json.loads(metadata["config"]))
        return config if "layers" in config["model"] else {}
    except (KeyError, TypeError, ValueError):
        return {}


def read_tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    with _opened(path) as (safetensors, plain):
        stored = safetensors.deserialize(plain.read_bytes())  # its NumPy reader lacks bfloat16
    tensors = {}
    for name, tensor in sorted(stored):
        kind = tensor["dtype"]
        if kind == "BF16":  # the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif kind in _REALS:
            with np.errstate(over="ignore"):
                values = np.frombuffer(tensor["data"], _REALS[kind]).astype(np.float32, copy=False)
        else:
            raise InputError(f"{path}: '{name}' is of type {kind}; save it as F32, F16, BF16 or F64")
        if not np.isfinite(values).all():
            raise InputError(f"{path}: '{name}' holds a NaN or an infinity")
        tensors[name] = values.reshape(tensor["shape"])
    return tensors
