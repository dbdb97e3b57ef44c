"""`nnlm export`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nnlm.cli.options import PATH, checkpoint_argument, choose_format
from nnlm.errors import InputError
from nnlm.outputs import is_stream

if TYPE_CHECKING:
    from nnlm.network.checkpoint import Checkpoint

_FORMATS = {".onnx": "onnx", ".safetensors": "safetensors", ".vec": "word2vec", ".txt": "word2vec"}
_ONNX_FORMATS = ("onnx", "sherpa", "sherpa-online", "sherpa-ctc")


def _tokens_path(output: Path, given: Path | None) -> Path:
    from nnlm.outputs import check_suffix

    if given is None and is_stream(output):
        raise InputError(
            "sherpa-ctc also writes a list of tokens; with a stream as OUT, give --write-tokens FILE"
        )
    tokens = given or output.parent / f"{output.stem}.tokens.txt"
    if os.path.realpath(tokens) == os.path.realpath(output):
        raise InputError(f"--write-tokens {tokens} is also OUT; give it another name")
    check_suffix(tokens, "a list of tokens", ".txt")
    return tokens


def _export_graph(
    model: "Checkpoint", output: Path, kind: str, int8: bool, tokens: Path | None, chunk_size: int | None
) -> None:
    """These imports need the extra."""
    from nnlm.backend.cpu.device import CpuDevice
    from nnlm.backend.ops import Ops
    from nnlm.export.onnx_job import Job
    from nnlm.export.onnx_model import export_onnx
    from nnlm.export.sherpa_ctc import export_ctc
    from nnlm.export.sherpa_lm import export_offline_lm, export_online_lm

    job = Job(model, Ops(CpuDevice(1), "float32"), int8)
    if kind == "sherpa-ctc":
        export_ctc(job, output, _tokens_path(output, tokens), chunk_size)
    else:
        {"onnx": export_onnx, "sherpa": export_offline_lm, "sherpa-online": export_online_lm}[kind](
            job, output
        )


@click.command()
@checkpoint_argument
@click.argument("output", metavar="OUT", type=PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(sorted({*_FORMATS.values(), *_ONNX_FORMATS})),
    help="By default, OUT's suffix.",
)
@click.option("--sherpa", is_flag=True, help="ONNX as sherpa-onnx's offline LM; short for --format sherpa.")
@click.option("--int8", is_flag=True, help="For ONNX and sherpa-onnx: store the weights in 8 bits.")
@click.option(
    "--write-tokens",
    type=PATH,
    metavar="FILE",
    help="For sherpa-ctc; default: OUT with the suffix .tokens.txt.",
)
@click.option(
    "--chunk-size",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="For sherpa-ctc: input frames a call; default: about 16.",
)
@click.option("--layer", metavar="NAME", help="For word vectors: the embedding, if there are several.")
def export(
    checkpoint: Path,
    output: Path,
    kind: str | None,
    sherpa: bool,
    int8: bool,
    write_tokens: Path | None,
    chunk_size: int | None,
    layer: str | None,
) -> None:
    """Write a model for other programs: ONNX, safetensors or word vectors.

    An ONNX model is first run in onnxruntime, and is written only if it gives nnlm's own outputs.
    For sherpa-onnx, the format sherpa is an offline LM, sherpa-online an LM for shallow fusion, and
    sherpa-ctc a streaming recognizer.

    \b
    Example:
      nnlm export exp/ptb model.onnx
    """
    from nnlm.export.vectors import export_vectors
    from nnlm.network.model_files import load_model, save_tensors, without_paths
    from nnlm.outputs import check_suffix, note_input

    if sherpa and kind not in (None, "onnx", "sherpa"):
        raise InputError(f"--sherpa is short for --format sherpa; leave it out, or --format {kind}")
    kind = choose_format(output, "sherpa" if sherpa else kind, _FORMATS, streamed="onnx")
    if layer is not None and kind != "word2vec":
        raise InputError(f"--layer {layer} chooses word vectors; leave it out, or give --format word2vec")
    if int8 and kind not in _ONNX_FORMATS:
        raise InputError(f"--int8 is for ONNX files, and not for {kind}; leave it out")
    for option, value in ("--write-tokens", write_tokens), ("--chunk-size", chunk_size):
        if value is not None and kind != "sherpa-ctc":
            raise InputError(
                f"{option} {value} is for a recognizer; leave it out, or give --format sherpa-ctc"
            )
    loaded = load_model(checkpoint)
    for path in loaded.config.data.paths.values():  # word vectors must not replace the training text
        if path.is_absolute():
            note_input(path)
    loaded = without_paths(loaded)
    content = "onnx" if kind in _ONNX_FORMATS else kind
    check_suffix(output, content, *(suffix for suffix in _FORMATS if _FORMATS[suffix] == content))
    if kind == "safetensors":
        save_tensors(loaded, output)
    elif kind == "word2vec":
        export_vectors(loaded, output, layer)
    else:
        _export_graph(loaded, output, kind, int8, write_tokens, chunk_size)
