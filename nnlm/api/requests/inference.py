"""The requests of the jobs that run a trained model."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeAlias, final, get_args

from nnlm.api.requests.base import Choice, Count, File, Name, Number, Option, Request, Switch
from nnlm.errors import InputError, option
from nnlm.outputs import choose_format


@final
@dataclass(frozen=True)
class GenerateRequest(Request):
    """Sample sentences from a language model, one a line.

    Example:
      nnlm generate exp/ptb --prompt "the market" --top-p 0.9 --seed 1
    """

    count: Annotated[int, Count("Sentences.", flags=["-n", "--count"])] = 1
    _: KW_ONLY
    prompt: Annotated[str, Option("What each sentence starts with.", "TEXT")] = ""
    seed: Annotated[int | None, Count("It fixes the text; by default, a new one.", least=0)] = None
    temperature: Annotated[float, Number("Below 1 favours likely words; 0 takes the likeliest.", least=0)] = 1
    top_k: Annotated[int | None, Count("Draw from the K likeliest symbols.", "K")] = None
    top_p: Annotated[float, Number("Draw from the likeliest symbols that together reach P.", "P")] = 1
    max_tokens: Annotated[int, Count("Cut a sentence after N symbols.")] = 200


ExportFormat: TypeAlias = Literal["onnx", "safetensors", "sherpa", "sherpa-ctc", "sherpa-online", "word2vec"]
_EXPORT_SUFFIXES = {".onnx": "onnx", ".safetensors": "safetensors", ".vec": "word2vec", ".txt": "word2vec"}


@final
@dataclass(frozen=True)
class ExportRequest(Request):
    """Write a model for other programs: ONNX, safetensors or word vectors.

    An ONNX model is first run in onnxruntime, and is written only if it gives nnlm's own outputs.
    For sherpa-onnx, the format sherpa is an offline LM, sherpa-online an LM for shallow fusion, and
    sherpa-ctc a streaming recognizer.

    Example:
      nnlm export exp/ptb model.onnx
    """

    output: Annotated[Name, File(metavar="OUT")]
    _: KW_ONLY
    format: Annotated[
        ExportFormat | None, Choice("By default, the one for OUT's suffix.", of=get_args(ExportFormat))
    ] = None
    sherpa: Annotated[bool, Switch("ONNX as sherpa-onnx's offline LM; short for --format sherpa.")] = False
    int8: Annotated[bool, Switch("For ONNX and sherpa-onnx: store the weights in 8 bits.")] = False
    write_tokens: Annotated[
        Name | None, File("For sherpa-ctc; by default, OUT with the suffix .tokens.txt.")
    ] = None
    chunk_size: Annotated[
        int | None, Count("For sherpa-ctc: input frames a call; by default, about 16.", most=10_000)
    ] = None
    layer: Annotated[str | None, Option("For word vectors: one of several embeddings.", "NAME")] = None

    @property
    def chosen_format(self) -> str:
        given = "sherpa" if self.sherpa else self.format
        return choose_format(Path(self.output), given, _EXPORT_SUFFIXES, streamed="onnx")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sherpa and self.format not in (None, "onnx", "sherpa"):
            raise InputError(
                f"{option('sherpa')} is short for {option('format', 'sherpa')}; "
                f"leave it out, or {option('format', self.format)}"
            )
        kind = self.chosen_format
        if self.int8 and kind in ("safetensors", "word2vec"):
            raise InputError(f"{option('int8')} is for ONNX files, and not for {kind}; leave it out")
        for name, own in ("layer", "word2vec"), ("write_tokens", "sherpa-ctc"), ("chunk_size", "sherpa-ctc"):
            if self.is_given(name) and kind != own:
                raise InputError(
                    f"{option(name, getattr(self, name))} is not for {kind}; "
                    f"leave it out, or give {option('format', own)}"
                )
