"""The requests of the jobs that make a corpus, or a first project."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral
from typing import Annotated, Literal, TypeAlias, final, get_args

from nnlm.errors import InputError, option
from nnlm.requests.base import Choice, Count, File, Name, Names, Number, Option, Request, Switch
from nnlm.requests.shared import SpeechOptions, TableOptions

UnitName: TypeAlias = Literal["words", "chars", "unspaced-chars", "sentencepiece"]
ColumnList: TypeAlias = str | int | Collection[str | int]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}

_Inputs = Annotated[Names, File(metavar="INPUT...", many=True)]
_Output = Annotated[Name, File("The corpus to write.", "OUT.h5", flags=["-o", "--output"])]
# For a setting that a config or a corpus holds too. The class that reads those checks its range.
_Integer = partial(Count, least=-math.inf)


@final
@dataclass(frozen=True)
class Columns(Option):
    """Columns of a table: a list of names or numbers, or one text with commas between them."""

    metavar: str | None = "COLS"

    def wanted(self, value: object) -> str | None:
        items = value if isinstance(value, Collection) else [value]
        return None if all(isinstance(item, str | Integral) for item in items) else "names or numbers"


@final
@dataclass(frozen=True)
class InitRequest(Request):
    """Write DIR/config.yaml and a small real corpus, ready to train.

    Example:
      nnlm init demo && nnlm train demo/config.yaml
    """

    folder: Annotated[Name, File(metavar="DIR")]


@final
@dataclass(frozen=True)
class PrepareTextRequest(Request):
    """Build a corpus from UTF-8 text with one sentence a line.

    INPUT may be plain, .gz or .xz, or - for standard input. All words are kept unless an option
    says otherwise; then the others become <unk>. `--units sentencepiece --vocab-size N` trains N pieces.
    `--units unspaced-chars` suits Chinese: characters, with no symbol between words.

    Example:
      nnlm prepare text news.txt books.txt.gz --vocab-size 50000 -o train.h5
    """

    inputs: _Inputs = ()
    _: KW_ONLY
    output: _Output
    sentences: Annotated[
        Iterable[str] | None, Option("The text as strings.", objects=True, python_only=True)
    ] = None
    vocab_size: Annotated[int | None, _Integer("Keep N symbols: </s>, <unk> and the commonest words.")] = None
    min_count: Annotated[int, _Integer("Keep the words seen at least N times.")] = 1
    vocab: Annotated[Name | None, File("Keep these words: one a line, or 'word id' lines.")] = None
    unk: Annotated[str, Option("The word for all others.", "WORD")] = "<unk>"
    units: Annotated[UnitName | None, Choice("By default, words.", of=get_args(UnitName))] = None
    sentencepiece: Annotated[Name | None, File("Split words with this model.", "MODEL")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sentences is not None:
            if isinstance(self.sentences, str | bytes) or not isinstance(self.sentences, Iterable):
                raise InputError(f"{option('sentences')} is {self.sentences!r:.60}; give a list of strings")
            if self.inputs:
                raise InputError(f"give either files or {option('sentences')}, not both")
        size, is_pieces = self.trained_pieces, self.unit_name == "sentencepiece"
        if (size is not None and size < 3) or bool(size) + bool(self.sentencepiece) != is_pieces:
            raise InputError(
                f"{option('units', 'sentencepiece')} takes either {option('vocab_size')}, of 3 or more, "
                f"or {option('sentencepiece')}"
            )

    @property
    def unit_name(self) -> UnitName:
        return self.units or ("sentencepiece" if self.sentencepiece else "words")

    @property
    def trained_pieces(self) -> int | None:
        """The size of the SentencePiece model to train, if there is one."""
        return self.vocab_size if self.unit_name == "sentencepiece" else None


@dataclass(frozen=True)
class _PrepareRequest(Request):
    inputs: _Inputs
    _: KW_ONLY
    output: _Output

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.inputs:
            raise InputError("there is nothing to prepare; give at least one input")


@final
@dataclass(frozen=True, kw_only=True)
class PrepareTableRequest(_PrepareRequest):
    """Build a corpus from CSV or TSV tables with one frame a row.

    INPUT may be plain, .gz or .xz, or - for standard input. COLS is a comma-separated list of
    header names, or of column numbers and ranges such as 1,3-5.

    Example:
      nnlm prepare table plant.csv --features valve,pump --targets level -o train.h5
    """

    features: Annotated[ColumnList | None, Columns("The inputs; by default, all columns not named.")] = None
    targets: Annotated[ColumnList | None, Columns('What to predict; an empty cell is "don\'t care".')] = None
    weights: Annotated[ColumnList | None, Columns("What the targets' errors are multiplied by.")] = None
    streams: Annotated[
        Mapping[str, ColumnList] | Sequence[str],
        Option("A further stream.", "NAME=COLS", flags=["--stream"], many=True, mapping=True),
    ] = ()
    sequence: Annotated[
        str | int | None, Columns("Start a sequence where COL changes, not at each file.", "COL")
    ] = None
    split: Annotated[str | int | None, Columns("Make masks from a column of train, valid, test.", "COL")] = (
        None
    )
    labels: Annotated[bool, Switch("Read the one target column as class names.")] = False
    separator: Annotated[str | None, Option("Between cells; by default, detected.", "CHAR|tab|space")] = None
    decimal: Annotated[
        Literal[".", ","] | None, Choice("The decimal mark; by default, detected.", of=(".", ","))
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if "targets" not in self.stream_columns() and self.labels:
            raise InputError(f"{option('labels')} needs a column of class names; give {option('targets')}")
        character = self.separator_character
        if character is not None and (len(character) != 1 or character in '"\r\n'):
            raise InputError(
                f"{option('separator')} {self.separator!r} can't separate cells; "
                "give one character, tab or space"
            )

    @property
    def separator_character(self) -> str | None:
        return self.separator and _SEPARATOR_NAMES.get(self.separator.lower(), self.separator)

    def stream_columns(self) -> dict[str, list[str]]:
        """Each stream's columns, with the standard streams first."""
        standard = {"features": self.features, "targets": self.targets, "weights": self.weights}
        given = [(name, columns) for name, columns in standard.items() if columns is not None]
        if isinstance(self.streams, Mapping):
            given += self.streams.items()
        else:
            given += [
                (name.strip(), rest) for name, _, rest in (each.partition("=") for each in self.streams)
            ]
        streams: dict[str, list[str]] = {}
        for name, columns in given:
            if name in streams:
                raise InputError(f"the stream '{name}' is given twice; list all its columns in one option")
            streams[name] = _column_items(columns)
            if not streams[name]:
                example = option("streams", "extra=a,b")
                raise InputError(f"the stream '{name}' has no columns; list some, as in {example}")
        return streams


def _column_items(columns: ColumnList) -> list[str]:
    if isinstance(columns, str):
        return [item.strip() for item in columns.split(",") if item.strip()]
    return list(map(str, columns if isinstance(columns, Collection) else [columns]))


@dataclass(frozen=True, kw_only=True)
class PrepareSpeechRequest(_PrepareRequest):
    """The targets that recordings and features can both have. Only one kind may be given."""

    labels: Annotated[
        Names,
        File("A class an utterance: 'key label' lines.", many=True, excludes=["transcripts", "alignments"]),
    ] = ()
    transcripts: Annotated[
        Names, File("For CTC: 'key words...' lines.", many=True, excludes=["alignments"])
    ] = ()
    units: Annotated[UnitName | None, Choice("Of transcripts; by default, words.", of=get_args(UnitName))] = (
        None
    )
    vocab: Annotated[Name | None, File("Their symbols: a recognizer's tokens.txt.")] = None
    sentencepiece: Annotated[Name | None, File("Split transcripts with this model.", "MODEL")] = None
    alignments: Annotated[
        Names, File("A class a frame: a Kaldi ark or scp, or RETURNN's HDF5.", many=True)
    ] = ()
    classes: Annotated[int | None, Count("They count from 0 to N-1.", most=1 << 24, needs=["alignments"])] = (
        None
    )
    subsampled: Annotated[int | None, Count("They may have every Kth frame.", "K", needs=["alignments"])] = (
        None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.units and (self.units == "sentencepiece") != bool(self.sentencepiece):
            raise InputError(
                f"{option('units', 'sentencepiece')} takes {option('sentencepiece')}, and other units do not"
            )


@final
@dataclass(frozen=True, kw_only=True)
class PrepareKaldiRequest(PrepareSpeechRequest, TableOptions):
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features.

    INPUT is an ark (binary, compressed or text), an scp, a data folder with a feats.scp, an HDF5
    file, or - for an ark on standard input. The prefixes ark: and scp: override the suffix.

    Example:
      nnlm prepare kaldi data/train/feats.scp --alignments pdfs.ark --classes 3400 -o train.h5
    """


_TARGET_FILES = "labels", "transcripts", "alignments"


@final
@dataclass(frozen=True, kw_only=True)
class PrepareAudioRequest(PrepareSpeechRequest, SpeechOptions):
    """Build a corpus of Kaldi's log mel filterbanks from WAV, FLAC, MP3 and other audio.

    INPUT is a wav.scp, a Kaldi data folder, a folder to search, a recording, or a manifest of NeMo,
    wenet, lhotse or Common Voice, with its transcripts. A file's key is its name less the suffix.

    Example:
      nnlm prepare audio data/train --transcripts data/train/text --units chars -o train.h5
    """

    sample_rate: Annotated[int | None, _Integer("Resample; by default, to the first recording's.", "HZ")] = (
        None
    )
    mel_bins: Annotated[int, _Integer("Features a frame.")] = 40
    frame_length: Annotated[float, Number("A frame's length.", "MS")] = 25
    frame_shift: Annotated[float, Number("From one frame to the next.", "MS")] = 10
    low_frequency: Annotated[float, Number("The filters' lower edge.", "HZ")] = 20
    high_frequency: Annotated[
        float, Number("The upper; 0 (default) or less is from half the rate.", "HZ")
    ] = 0
    preemphasis: Annotated[float, Number("Its coefficient.")] = 0.97
    window: Annotated[str, Option("povey, hamming, hanning, blackman or rectangular.", "NAME")] = "povey"
    snip_edges: Annotated[
        bool, Switch("Only whole frames (default), or pad.", flags=["--snip-edges/--no-snip-edges"])
    ] = True
    dither: Annotated[float, Number("Noise, in 16-bit steps; by default, none.")] = 0
    round_samples: Annotated[
        bool, Switch("To 16-bit steps (default), or not.", flags=["--round-samples/--no-round-samples"])
    ] = True
    keep_audio: Annotated[bool, Switch("Store the samples too, for data.augment.")] = False
    threads: Annotated[int | None, Count("CPU threads; by default, one a core.")] = None
    folder_labels: Annotated[
        bool, Switch("A recording's class is its folder's name.", excludes=[*_TARGET_FILES, "regions"])
    ] = False
    regions: Annotated[
        Names,
        File(
            "A class a frame: RTTM, CTM, STM, UEM, or 'key start end label'.",
            many=True,
            excludes=_TARGET_FILES,
        ),
    ] = ()
    region_label: Annotated[
        str | None, Option("One label for all regions, which may overlap.", "WORD", needs=["regions"])
    ] = None
    allow_unmarked: Annotated[
        bool, Switch("A recording without regions holds nothing.", needs=["regions"])
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.region_label is not None and not self.region_label.strip():
            raise InputError(f"{option('region_label')} is empty; give a word")
