"""The requests of the jobs that score sentences or search for words."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal, final

from nnlm.errors import InputError, option
from nnlm.requests.base import Choice, Count, File, Name, Names, Number, Option, Request, Switch
from nnlm.requests.shared import DeviceOptions, ErrorOptions, NgramOptions, Normalized, SpeechOptions

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from nnlm.api.model import Model
    from nnlm.lm.ngram import Ngram

_MOST = 1e6  # for a weight, so that no sum overflows


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(NgramOptions):
    oov_penalty: Annotated[
        float, Number("Take this natural log off each OOV; ln N spreads <unk> over N words.")
    ] = 0.0
    normalized: Normalized = True
    batch_size: Annotated[int | None, Count("Lanes; no score depends on it.")] = None


@final
@dataclass(frozen=True)
class LinesRequest(ScoreOptions):
    """Sentences that are given as strings."""

    lines: Annotated[Iterable[str], Option(objects=True)]

    def __post_init__(self) -> None:
        if isinstance(self.lines, str):
            raise InputError("give a list of lines, not one string")
        super().__post_init__()


@final
@dataclass(frozen=True)
class ScoreRequest(ScoreOptions):
    """Print each line's log-probability, </s> included: one answer a line, in order, each line taken alone.

    Example:
      nnlm score exp/lm nbest/text --keys --costs > costs.txt
    """

    text: Annotated[Name, File(metavar="[TEXT|-]")] = "-"
    _: KW_ONLY
    keys: Annotated[bool, Switch("Each line starts with a key, which is printed before its score.")] = False
    log_base: Annotated[Literal["e", "10"], Choice("Of the scores.", of=("e", "10"))] = "e"
    costs: Annotated[bool, Switch("Negate the scores, as Kaldi's lm_cost files do.")] = False
    per_token: Annotated[bool, Switch("Give a score for each token, </s> last, in place of their sum.")] = (
        False
    )


@dataclass(frozen=True, kw_only=True)
class TermOptions(Request):
    """The terms that every search has. A weight that is not given is tuned, or gets the search's default."""

    lm_weight: Annotated[float | None, Number("The language model's weight.", least=0, most=_MOST)] = None
    word_penalty: Annotated[float | None, Number("The cost of each word.", least=-_MOST, most=_MOST)] = None
    oov_penalty: Annotated[
        float | None, Number("The further cost of each OOV.", least=-_MOST, most=_MOST)
    ] = None
    also: Annotated[
        "Sequence[Name | Model]", File("A further language model.", "CHECKPOINT", many=True, objects=True)
    ] = ()
    also_weight: Annotated[
        Sequence[float], Number("Its weight, once for each.", least=-_MOST, most=_MOST, many=True)
    ] = ()
    context: Annotated[bool, Switch("Carry the models' state and a cache through each recording.")] = False
    cache_weight: Annotated[
        float | None, Number("That cache's weight.", least=0, most=_MOST, needs=["context"])
    ] = None
    normalized: Normalized = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.also, str) or not isinstance(self.also, Sequence):
            raise InputError(f"give {option('also')} as a list of models or their paths")
        if len(self.also_weight) not in (0, len(self.also)):
            raise InputError(
                f"{len(self.also)} {option('also')}, but {len(self.also_weight)} {option('also_weight')}; "
                "give one weight for each, or none"
            )


@dataclass(frozen=True, kw_only=True)
class SetOptions(ErrorOptions):
    """The references of the set to search, the set to tune on, and where the best hypotheses go."""

    ref: Annotated[Name | None, File("References, as lines of 'key words', for the error rate.")] = None
    tune: Annotated[Name | None, File("Tune the weights not given on this set.", "DEV")] = None
    tune_ref: Annotated[Name | None, File("Its references.", needs=["tune"])] = None
    output: Annotated[
        Name | None, File("Write the best hypotheses, 'key words'.", "FILE|-", flags=["-o", "--output"])
    ] = None


@final
@dataclass(frozen=True)
class RescoreRequest(SetOptions, TermOptions, NgramOptions):
    """Rescore n-best lists or lattices, and report the word error rate where there are references.

    NBEST is a folder with 'text' (utt-K words), 'ac_cost' and optionally 'lm_cost' (utt-K cost) and 'ref'; or
    an SRILM n-best file, or a folder of them. LATTICES is a Kaldi archive with --words, or a folder of HTK
    .slf or .lat files; for these, --ngram is the first pass's model, which is taken out.
    The lowest weighted sum of costs, in natural logs, wins. Without references and --output, the best
    hypotheses go to standard output.

    Examples:
      nnlm rescore exp/lm nbest/test --tune nbest/dev -o best.txt
      nnlm rescore exp/lm nbest/test --tune nbest/dev --also exp/backward --context
      nnlm rescore exp/lm lat.1.gz --words words.txt --acoustic-scale 0.1 --write-lattices new.gz
    """

    lists: Annotated[Name, File(metavar="NBEST|LATTICES")]
    _: KW_ONLY
    lm_cost_weight: Annotated[
        float | None, Number("The weight of the first pass's LM cost.", least=-_MOST, most=_MOST)
    ] = None
    words: Annotated[Name | None, File("Lattices: Kaldi's words.txt.")] = None
    acoustic_scale: Annotated[
        float | None, Number("Lattices: the first pass's; by default an SLF file's own, or 0.1.", least=0)
    ] = None
    write_lattices: Annotated[Name | None, File("Lattices: write them rescored, for Kaldi.", "OUT")] = None
    merge: Annotated[
        int | None, Count("Lattices: merge histories by their last N words; 3 where needed.")
    ] = None
    max_histories: Annotated[int, Count("Lattices: histories to score for each word.")] = 30
    lattice_beam: Annotated[
        float | None, Number("Lattices: drop paths this far behind the first pass's best.", least=0)
    ] = None


@dataclass(frozen=True, kw_only=True)
class BeamOptions(TermOptions, DeviceOptions):
    """How a CTC recognizer's scores are read and searched. The device is for models given by their paths."""

    lm: Annotated[
        "Name | Model | None",
        File("An nnlm model of words, pieces or characters.", "CHECKPOINT", objects=True),
    ] = None
    ngram: Annotated["Name | Ngram | None", File("An ARPA or KenLM model of words.", objects=True)] = None
    ngram_weight: Annotated[
        float | None,
        Number("Its share beside the network; by default 0.5.", least=0, most=1, needs=["lm", "ngram"]),
    ] = None
    words: Annotated[Name | Collection[str] | None, File("Spell only these, one a line.", objects=True)] = (
        None
    )
    hotwords: Annotated[
        Name | Mapping[str, float] | None, File("Favor these: 'words [:boost]' lines.", objects=True)
    ] = None
    hotword_boost: Annotated[float, Number("For lines without one.", needs=["hotwords"])] = 5
    beam: Annotated[int, Count("Hypotheses kept.", most=10_000)] = 32
    margin: Annotated[float, Number("Drop those that cost this much more than the best.", least=1e-9)] = 10
    blank: Annotated[str | None, Option("If it is not <blank>, <blk> or <pad>.", "SYMBOL")] = None
    word_boundary: Annotated[
        str | None, Option("If it is not <space>, | or SentencePiece's mark.", "SYMBOL")
    ] = None
    target_lang: Annotated[str | None, Option("Of a vocab.json that holds several languages.", "CODE")] = None
    probabilities: Annotated[bool, Switch("The scores are posteriors, not logs.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in filter(self.is_given, ("also", "context")):
            if self.lm is None and self.ngram is None:
                raise InputError(f"{option(name)} needs {option('lm')} or {option('ngram')}")


@final
@dataclass(frozen=True)
class DecoderRequest(BeamOptions):
    """The recognizer is an nnlm CTC model, or another's symbols: a list, their columns, or a file."""

    recognizer: Annotated["Model | Sequence[str] | Mapping[str, int] | Name", File(objects=True)]


@final
@dataclass(frozen=True)
class TuneRequest(ErrorOptions):
    """Utterances' scores and references by their keys. The weights named in `hold` stay as they are."""

    scores: Annotated["Mapping[str, ArrayLike]", Option(objects=True)]
    references: Annotated[Mapping[str, str], Option(objects=True)]
    _: KW_ONLY
    hold: Annotated[
        Sequence[str],
        Choice(of=("lm_weight", "word_penalty", "oov_penalty", "also_weight", "cache_weight"), many=True),
    ] = ()


@final
@dataclass(frozen=True)
class DecodeRequest(SetOptions, BeamOptions, SpeechOptions):
    """Transcribe by CTC beam search with language models, and report the word error rate.

    DATA is as for `predict`. SCORES are another recognizer's logits or log-posteriors, [frames, symbols]
    for each utterance, in .npz, ark, scp or HDF5. Without --ref and --output, the hypotheses are printed.

    Examples:
      nnlm decode exp/ctc recordings/ --ngram lm.arpa.gz --ctm words.ctm
      nnlm decode --tokens tokens.txt test.npz --ref test.ref --lm exp/lm --tune dev.npz --tune-ref dev.ref
    """

    checkpoint: Annotated["Name | Model", File(metavar="CHECKPOINT|SCORES", objects=True)]
    data: Annotated[Names, File(metavar="[DATA]...", many=True)] = ()
    _: KW_ONLY
    tokens: Annotated[Name | None, File("The symbols of SCORES: 'symbol [id]' lines, or a vocab.json.")] = (
        None
    )
    nbest: Annotated[Name | None, File("Write n-best lists, as `rescore` reads them.", "FOLDER")] = None
    nbest_size: Annotated[int, Count("For those, and for the oracle.")] = 10
    ctm: Annotated[Name | None, File("Write each word's time and confidence.")] = None
    frame_shift: Annotated[
        float | None,
        Number(
            "Of SCORES (20 for wav2vec2's), or of features that nnlm did not make (10).",
            "MS",
            least=0.001,
            most=1000,
            needs=["ctm"],
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tokens and not self.data:
            raise InputError(
                f"give a CTC model and its data or, if this file holds scores, {option('tokens', 'FILE')}"
            )
        for name, needed in (("tune", "tune_ref"), ("probabilities", "tokens"), ("normalized", "lm")):
            if self.is_given(name) and not self.is_given(needed) and not (needed == "lm" and self.also):
                raise InputError(f"{option(name)} needs {option(needed)}")
        if self.tokens and (self.channel is not None or (self.segments and not self.context)):
            raise InputError(
                f"{option('segments')} and {option('channel')} go only with recordings; leave them out"
            )


@dataclass(frozen=True)
class WordTimesRequest(SpeechOptions):
    data: Annotated[Names, File(metavar="DATA...", many=True)]
    _: KW_ONLY
    references: Annotated[Names, File("'key words' lines, unless DATA has them.", many=True)] = ()
    frame_shift: Annotated[
        float | None,
        Number("Of features that nnlm did not make; by default 10.", "MS", least=0.001, most=1000),
    ] = None


@final
@dataclass(frozen=True, kw_only=True)
class AlignRequest(WordTimesRequest):
    """Find when each word of the transcripts is said, with a CTC model, and write that as CTM.

    DATA is as for `predict`. A line is `key channel start duration word confidence`, in seconds.

    Example:
      nnlm align exp/ctc data/test/wav.scp --references data/test/text -o test.ctm
    """

    output: Annotated[Name, File("The CTM file.", "OUT", flags=["-o", "--output"])] = "-"
