"""`nnlm export`."""

from pathlib import Path

import click

from nnlm.cli.options import PATH, checkpoint_argument, choose_format
from nnlm.errors import InputError
from nnlm.outputs import note_output

_FORMATS = {".onnx": "onnx", ".safetensors": "safetensors", ".vec": "word2vec", ".txt": "word2vec"}


@click.command()
@checkpoint_argument
@click.argument("output", metavar="OUT", type=PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(sorted({*_FORMATS.values(), "sherpa"})),
    help="By default, OUT's suffix.",
)
@click.option("--sherpa", is_flag=True, help="ONNX as sherpa-onnx's offline LM; short for --format sherpa.")
@click.option("--layer", metavar="NAME", help="For word vectors: the embedding, if there are several.")
def export(checkpoint: Path, output: Path, kind: str | None, sherpa: bool, layer: str | None) -> None:
    """Write a model for other programs: ONNX, safetensors or word vectors.

    An ONNX model is first run in onnxruntime, and is written only if it gives nnlm's own outputs.

    \b
    Example:
      nnlm export exp/ptb model.onnx
    """
    from nnlm.backend.cpu.device import CpuDevice
    from nnlm.backend.ops import Ops
    from nnlm.export.tensors import export_safetensors
    from nnlm.export.vectors import export_vectors
    from nnlm.network.checkpoint import load_checkpoint

    if sherpa and kind not in (None, "onnx", "sherpa"):
        raise InputError(f"--sherpa writes ONNX; leave out --format {kind}")
    kind = choose_format(output, "sherpa" if sherpa else kind, _FORMATS, streamed="onnx")
    if layer is not None and kind != "word2vec":
        raise InputError(f"--layer {layer} chooses word vectors; leave it out, or give --format word2vec")
    loaded = load_checkpoint(checkpoint)
    note_output(output)
    if kind == "safetensors":
        export_safetensors(loaded, output)
    elif kind == "word2vec":
        export_vectors(loaded, output, layer)
    else:
        from nnlm.export.onnx_model import export_onnx, export_sherpa  # needs the extra

        (export_sherpa if kind == "sherpa" else export_onnx)(loaded, output, Ops(CpuDevice(1), "float32"))
