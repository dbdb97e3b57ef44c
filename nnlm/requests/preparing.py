"""The requests of the jobs that make a corpus, or a first project."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY
from typing import Literal, TypeAlias, final

from nnlm.errors import InputError, option
from nnlm.requests.base import Name, Names, Request, required, setting
from nnlm.requests.shared import DeviceOptions, SpeechOptions, TableOptions, ThreadOptions

UnitName: TypeAlias = Literal["words", "chars", "unspaced-chars", "sentencepiece"]
Case: TypeAlias = Literal["keep", "lower", "upper"]
Punctuation: TypeAlias = Literal["keep", "remove", "separate"]
Sentences: TypeAlias = Literal["lines", "split"]
Numbers: TypeAlias = Literal["keep", "spell"]
UnicodeForm: TypeAlias = Literal["keep", "nfc", "nfkc"]
ColumnList: TypeAlias = str | int | Collection[str | int]

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
# The least value of a setting that a config or a corpus holds too. The class that reads those checks it.
_ANY = -math.inf


@final
class InitRequest(DeviceOptions):
    """Write DIR/config.yaml for a language model of your text, which trains in the time that you have.

    It chooses the cleaning, the vocabulary and held-out texts, and times this machine to choose the model
    and its steps. FILE may be plain, .gz or .xz, or - for standard input. Without a text, it writes a demo.

    Examples:
      nnlm init lm --text books/*.txt --minutes 3 && nnlm train lm/config.yaml
      nnlm init demo
    """

    folder: Name = required(metavar="DIR")
    _: KW_ONLY
    text: Names = setting((), "Raw text to learn from.", "FILE...")
    minutes: float = setting(
        3.0, "How long `train` is to take.", "N", least=0.001, most=100_000, needs=["text"]
    )
    valid: Name | None = setting(None, "Validate on this, and hold nothing out.", needs=["text"])
    keys: bool = setting(False, "Drop the utterance id that starts each line.", needs=["text"])
    as_is: bool = setting(False, "Do not clean: the text has one sentence a line.", needs=["text"])
    vocab: Name | None = setting(
        None, "A recognizer's words or characters.", needs=["text"], excludes=["sentencepiece"]
    )
    sentencepiece: Name | None = setting(None, "A recognizer's pieces.", "MODEL", needs=["text"])

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in filter(self.is_given, () if self.text else ("device", "threads")):
            raise InputError(f"{option(name)} needs {option('text')}")


class _PrepareRequest(Request):
    inputs: Names = required(metavar="INPUT...")
    _: KW_ONLY
    output: Name = required("The corpus to write.", "OUT.h5", short="-o")


class TextRequest(_PrepareRequest, ThreadOptions):
    """Text, and the rules for its cleaning, its units and its vocabulary."""

    inputs: Names = setting((), metavar="INPUT...")
    _: KW_ONLY
    lines: Iterable[str] | None = setting(None)  # in place of files
    vocab_size: int | None = setting(None, "Keep N symbols: </s>, <unk> and the commonest words.", least=_ANY)
    min_count: int = setting(1, "Keep the words seen at least N times.", least=_ANY)
    vocab: Name | None = setting(None, "Keep these words: one a line, or 'word id' lines.")
    unk: str = setting("<unk>", "The word for all others.", "WORD")
    units: UnitName | None = setting(None, "By default, words.")
    sentencepiece: Name | None = setting(None, "Split words with this model.", "MODEL")
    case: Case = setting("keep", "The case of the letters.")
    punctuation: Punctuation = setting("keep", "Leave the marks, drop them, or make them words.")
    sentences: Sentences = setting("lines", "A sentence is a line, or is found by its marks.")
    numbers: Numbers = setting("keep", "Leave digits, or write them as they are spoken.", needs=["language"])
    unicode: UnicodeForm = setting("keep", "The normalization form.")
    language: str | None = setting(None, "For numbers, abbreviations and case, as in en or de.", "CODE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lines is not None and self.inputs:
            raise InputError(f"give either files or {option('lines')}, not both")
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


@final
class PrepareTextRequest(TextRequest):
    """Build a corpus from UTF-8 text: one sentence a line, or raw text with the options that clean it.

    INPUT may be plain, .gz or .xz, or - for standard input. All words are kept unless an option
    says otherwise; then the others become <unk>. `--units sentencepiece --vocab-size N` trains N pieces.
    `--units unspaced-chars` suits Chinese: characters, with no symbol between words.

    Example:
      nnlm prepare text news.txt books.txt.gz --vocab-size 50000 -o train.h5
    """


@final
class NgramRequest(TextRequest, kw_only=True):
    """Estimate an n-gram model with interpolated modified Kneser-Ney, and write it as an ARPA file.

    INPUT is text, as for `nnlm prepare text`, or a corpus. With --like, the n-gram's perplexity can be
    compared with that network's. `--prune 0 2 3` leaves out the bigrams seen twice or less, and the
    longer n-grams seen three times or less.

    Example:
      nnlm ngram news.txt books.txt.gz --order 3 --prune 0 0 1 -o lm.arpa.gz
    """

    output: Name = required("The model to write; .gz compresses it.", "OUT.arpa", short="-o")
    order: int = setting(4, "The longest n-grams.", most=16)
    prune: Sequence[int] = setting(
        (), "Drop n-grams seen N times or less; an N for each order.", "N...", least=0, most=2**62
    )
    like: Name | None = setting(None, "Take this network's cleaning, units and vocabulary.", "CHECKPOINT")
    memory: int = setting(512, "For sorting; what does not fit goes to TMPDIR.", "MB", least=16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.like and self.text_options:
            raise InputError(
                f"{option('like')} and {option(self.text_options[0])} cannot be combined; give one of them"
            )
        if len(self.prune) > self.order:
            raise InputError(
                f"{option('prune')} has {len(self.prune)} counts, but the order is {self.order}; "
                "give at most one for each order"
            )
        if list(self.prune) != sorted(self.prune):
            raise InputError(
                f"the counts of {option('prune')} fall, which would drop parts of n-grams that stay; "
                "give each order at least the count of the one before"
            )

    @property
    def text_options(self) -> list[str]:
        """Those that were given, of the options that a network or a corpus has settled already."""
        own = "inputs", "lines", "output", "threads"
        return [name for name in TextRequest.options() if name not in own and self.is_given(name)]

    @property
    def thresholds(self) -> list[int]:
        """The pruning count of each order."""
        given = list(self.prune) or [0]
        return given + given[-1:] * (self.order - len(given))


@final
class PrepareTableRequest(_PrepareRequest, kw_only=True):
    """Build a corpus from CSV or TSV tables with one frame a row.

    INPUT may be plain, .gz or .xz, or - for standard input. COLS is a comma-separated list of
    header names, or of column numbers and ranges such as 1,3-5.

    Example:
      nnlm prepare table plant.csv --features valve,pump --targets level -o train.h5
    """

    features: ColumnList | None = setting(None, "The inputs; by default, all columns not named.", "COLS")
    targets: ColumnList | None = setting(None, 'What to predict; an empty cell is "don\'t care".', "COLS")
    weights: ColumnList | None = setting(None, "What the targets' errors are multiplied by.", "COLS")
    streams: Mapping[str, ColumnList] | Sequence[str] = setting(
        (), "A further stream.", "NAME=COLS", flag="--stream"
    )
    sequence: str | int | None = setting(None, "Start a sequence where COL changes, not at each file.", "COL")
    split: str | int | None = setting(None, "Make masks from a column of train, valid, test.", "COL")
    labels: bool = setting(False, "Read the one target column as class names.")
    separator: str | None = setting(None, "Between cells; by default, detected.", "CHAR|tab|space")
    decimal: Literal[".", ","] | None = setting(None, "The decimal mark; by default, detected.")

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
            given += [(str(name), columns) for name, columns in self.streams.items()]
        else:
            parts = (each.partition("=") for each in self.streams)
            given += [(name.strip(), columns) for name, _, columns in parts]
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
    if isinstance(columns, Set):
        raise InputError("a set of columns has no order; give a list")
    return list(map(str, columns if isinstance(columns, Collection) else [columns]))


class PrepareSpeechRequest(_PrepareRequest, kw_only=True):
    """The targets that recordings and features can both have. Only one kind may be given."""

    labels: Names = setting(
        (), "A class an utterance: 'key label' lines.", excludes=["transcripts", "alignments"]
    )
    transcripts: Names = setting((), "For CTC: 'key words...' lines.", excludes=["alignments"])
    units: UnitName | None = setting(None, "Of transcripts; by default, words.")
    vocab: Name | None = setting(None, "Their symbols: a recognizer's tokens.txt.")
    sentencepiece: Name | None = setting(None, "Split transcripts with this model.", "MODEL")
    alignments: Names = setting((), "A class a frame: a Kaldi ark or scp, or RETURNN's HDF5.")
    classes: int | None = setting(None, "They count from 0 to N-1.", most=1 << 24, needs=["alignments"])
    subsampled: int | None = setting(None, "They may have every Kth frame.", "K", needs=["alignments"])

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.units and (self.units == "sentencepiece") != bool(self.sentencepiece):
            raise InputError(
                f"{option('units', 'sentencepiece')} takes {option('sentencepiece')}, and other units do not"
            )


@final
class PrepareKaldiRequest(PrepareSpeechRequest, TableOptions):
    """Build a corpus from Kaldi's, RETURNN's or other HDF5 features.

    INPUT is an ark (binary, compressed or text), an scp, a data folder with a feats.scp, an HDF5
    file, or - for an ark on standard input. The prefixes ark: and scp: override the suffix.

    Example:
      nnlm prepare kaldi data/train/feats.scp --alignments pdfs.ark --classes 3400 -o train.h5
    """


_TARGET_FILES = "labels", "transcripts", "alignments"
_FILTERBANK_OPTIONS = (
    "mel_bins", "frame_length", "frame_shift", "low_frequency", "high_frequency", "preemphasis", "window",
    "snip_edges",
)  # fmt: skip


@final
class PrepareAudioRequest(PrepareSpeechRequest, SpeechOptions, ThreadOptions, kw_only=True):
    """Build a corpus of Kaldi's log mel filterbanks from WAV, FLAC, MP3 and other audio.

    INPUT is a wav.scp, a Kaldi data folder, a folder to search, a recording, or a manifest of NeMo,
    wenet, lhotse or Common Voice, with its transcripts. A file's key is its name less the suffix.

    Example:
      nnlm prepare audio data/train --transcripts data/train/text --units chars -o train.h5
    """

    like: Name | None = setting(None, "Make this model's features, to fine-tune it.", "CHECKPOINT")
    sample_rate: int | None = setting(
        None, "Resample; by default, to the first recording's.", "HZ", least=_ANY
    )
    encoder: Literal["openwakeword"] | None = setting(
        None, "A pretrained encoder's features, in place of filterbanks.", excludes=_FILTERBANK_OPTIONS
    )
    mel_bins: int = setting(40, "Features a frame.", least=_ANY)
    frame_length: float = setting(25, "A frame's length.", "MS")
    frame_shift: float = setting(10, "From one frame to the next.", "MS")
    low_frequency: float = setting(20, "The filters' lower edge.", "HZ")
    high_frequency: float = setting(0, "The upper; 0 (default) or less is from half the rate.", "HZ")
    preemphasis: float = setting(0.97, "Its coefficient.")
    window: str = setting("povey", "povey, hamming, hanning, blackman or rectangular.", "NAME")
    snip_edges: bool = setting(True, "Only whole frames (default), or pad.")
    dither: float = setting(0, "Noise, in 16-bit steps; by default, none.")
    round_samples: bool = setting(True, "To 16-bit steps (default), or not.")
    keep_audio: bool = setting(False, "Store the samples too, for data.augment.")
    folder_labels: bool = setting(
        False, "A recording's class is its folder's name.", excludes=[*_TARGET_FILES, "regions"]
    )
    regions: Names = setting(
        (), "A class a frame: RTTM, CTM, STM, UEM, or 'key start end label'.", excludes=_TARGET_FILES
    )
    region_label: str | None = setting(
        None, "One label for all regions, which may overlap.", "WORD", needs=["regions"]
    )
    allow_unmarked: bool = setting(False, "A recording without regions holds nothing.", needs=["regions"])

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoder and self.sample_rate not in (None, 16_000):
            raise InputError(
                f"{option('encoder', self.encoder)} resamples all audio to 16000 Hz; "
                f"leave out {option('sample_rate', self.sample_rate)}"
            )
        if self.region_label is not None and not self.region_label.strip():
            raise InputError(f"{option('region_label')} is empty; give a word")
