"""Keeping a file from getting the name of another format than the one that it holds."""

from pathlib import Path

from nnlm.errors import InputError
from nnlm.outputs import format_suffix, is_stream, note_output

HDF5 = ".h5", ".hdf5", ".hdf"
EVENT_FORMATS = "plain", "rttm", "ctm", "csv", "tsv"  # all but the first are their suffixes

# Those by which a program chooses its reader. Others, such as .bin or .ckpt, promise nothing.
_KNOWN = frozenset(
    (
        *HDF5,
        *(".onnx", ".ort", ".safetensors", ".tflite", ".pt", ".pth", ".pb", ".gguf", ".vec", ".arpa"),
        *(".npy", ".npz", ".pkl", ".mat", ".ark", ".scp", ".slf", ".fst", ".ctm", ".rttm"),
        *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".xlsx", ".parquet", ".zip", ".bz2", ".zst"),
    )
)


def check_suffix(path: Path, content: str, *own: str) -> None:
    """`own` are the suffixes that suit the content, the usual one first."""
    note_output(path)
    suffix = format_suffix(path)
    if suffix in _KNOWN and suffix not in own and not is_stream(path):
        raise InputError(
            f"{path} would hold {content}, which {suffix} does not stand for; end it in {own[0]}"
        )
