"""The requests of the jobs that score sentences or search for words."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, final

from nnlm.errors import InputError, option, suggest
from nnlm.requests.base import Name, Names, Request, Rules, required, setting
from nnlm.requests.shared import DeviceOptions, ErrorOptions, NgramOptions, SpeechOptions, frame_shift_setting

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from nnlm.api.model import Model
    from nnlm.lm.ngram import Ngram

TunedWeight: TypeAlias = Literal[
    "lm_weight",
    "word_penalty",
    "letter_penalty",
    "oov_penalty",
    "also_weight",
    "cache_weight",
    "subtract_weight",
]
Missing: TypeAlias = Literal["refuse", "deletions", "skip"]

_MOST = 1e12  # for a weight, so that no sum overflows
_SIGNED = Rules(least=-_MOST, most=_MOST)
_OTHER_NAMES = {
    "also_weight": "also_weight_1",
    "lm_cost": "lm_cost_weight",
    "first_pass_lm": "lm_cost_weight",
}


class NceOptions(Request, kw_only=True):
    normalized: bool = setting(
        True, "Trust an NCE model to normalize itself; far faster.", flag="--unnormalized"
    )


class ScoreOptions(NceOptions, NgramOptions, kw_only=True):
    oov_penalty: float = setting(0.0, "Take this natural log off each OOV; ln N spreads <unk> over N words.")
    batch_size: int | None = setting(None, "Lanes; no score depends on it.")


class PerWordOptions(Request, kw_only=True):
    per_word: bool = setting(False, "Give the mean per word, with one score for OOVs in all models.")


class LinesRequest(ScoreOptions):
    """Sentences that are given as strings."""

    lines: Iterable[str] = required()


@final
class LineScoresRequest(LinesRequest, PerWordOptions):
    """Sentences that each get one score."""


@final
class ScoreRequest(ScoreOptions, PerWordOptions):
    """Print each line's log-probability, </s> included: one answer a line, in order, each line taken alone.

    Example:
      nnlm score exp/lm nbest/text --keys --costs > costs.txt
    """

    text: Name = setting("-", metavar="[TEXT|-]")
    _: KW_ONLY
    keys: bool = setting(False, "Each line starts with a key, which is printed before its score.")
    log_base: Literal["e", "10"] = setting("e", "Of the scores.")
    costs: bool = setting(False, "Negate the scores, as Kaldi's lm_cost files do.")
    per_token: bool = setting(
        False, "Give a score for each token, </s> last, in place of their sum.", excludes=["per_word"]
    )


class TermOptions(NceOptions, kw_only=True):
    """The terms that every search has. A weight that is not given is tuned, or gets the search's default."""

    lm_weight: float | None = setting(None, "The language model's weight.", least=0, most=_MOST)
    word_penalty: float | None = setting(None, "The cost of each word.", **_SIGNED)
    oov_penalty: float | None = setting(None, "The further cost of each OOV.", **_SIGNED)
    also: "Sequence[Name | Model]" = setting((), "A further language model.", "CHECKPOINT")
    also_weight: Sequence[float] = setting((), "Its weight, once for each.", **_SIGNED)
    subtract: "Name | Ngram | None" = setting(None, "An n-gram of the recognizer's own transcripts (LODR).")
    subtract_weight: float | None = setting(
        None, "How much of it is taken off.", least=0, most=_MOST, needs=["subtract"]
    )
    context: bool = setting(False, "Carry the models' state and a cache through each recording.")
    cache_weight: float | None = setting(None, "That cache's weight.", least=0, most=_MOST, needs=["context"])
    weight: Mapping[str, float] | Sequence[str] = setting(
        (), "Fix a term's weight: one of these, or a further score of the lists.", "NAME=X", checked=False
    )

    def __post_init__(self) -> None:
        self._sort_weights()
        super().__post_init__()
        if len(self.also_weight) not in (0, len(self.also)):
            raise InputError(
                f"{len(self.also)} {option('also')}, but {len(self.also_weight)} {option('also_weight')}; "
                "give one weight for each, or none"
            )

    def _also_terms(self) -> list[str]:
        count = len(self.also) if isinstance(self.also, Sequence) else 0  # it may not have been checked yet
        return [f"also_weight_{number + 1}" for number in range(count)]

    def _sort_weights(self) -> None:
        """Hand each of `weight` that has a field to that field. A dictionary of the others stays."""
        others, also = {}, self._also_terms()
        for name, value in _named_numbers(self.weight).items():
            own = name.replace("-", "_")
            own = _OTHER_NAMES.get(own, own)
            is_field = own.endswith(("_weight", "_penalty")) and own in self.options()
            if (is_field and self.is_given(own)) or (own in also and self.is_given("also_weight")):
                raise InputError(f"the weight {name} is given twice; leave it out of {option('weight')}")
            if is_field:
                object.__setattr__(self, own, value)
            else:
                others[own if own in also else name] = value
        object.__setattr__(self, "weight", others)

    @property
    def named_weights(self) -> dict[str, float]:
        """Those of `weight` that have no field: the further models', and the `outside_weights`."""
        return _named_numbers(self.weight)

    @property
    def outside_weights(self) -> dict[str, float]:
        return {name: value for name, value in self.named_weights.items() if name not in self._also_terms()}

    def refuse_outside_weights(self) -> None:
        """Only lists have further scores."""
        for name in self.outside_weights:
            terms = [each for each in self.options() if each.endswith(("_weight", "_penalty"))]
            raise InputError(f"{option('weight')}: there is no term {name!r:.60}; {suggest(name, terms)}")


def _named_numbers(given: Mapping[str, float] | Sequence[str] | None) -> dict[str, float]:
    """A dictionary, or the command line's NAME=X."""
    if isinstance(given, Mapping):
        pairs: list[tuple[Any, Any]] = list(given.items())
    else:
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        pairs = [str(each).rpartition("=")[::2] for each in listed]
    numbers: dict[str, float] = {}
    for name, value in pairs:
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not (name and isinstance(name, str) and abs(number) <= _MOST) or isinstance(value, bool):
            shown = f"{name}={value}" if name else value
            raise InputError(
                f"{option('weight')} has {shown!r:.60}; give a name and a finite number, as in gpt2=0.3"
            )
        if name in numbers:
            raise InputError(f"the weight {name} is given twice; keep one")
        numbers[name] = number
    return numbers


class MatchOptions(ErrorOptions, kw_only=True):
    strict: bool = setting(False, "Count letter case and punctuation even if only one side has them.")


class SetOptions(MatchOptions, kw_only=True):
    """The references of the set to search, the set to tune on, and where the best hypotheses go."""

    ref: Name | None = setting(None, "References: lines of 'key words', or a JSON manifest.")
    missing: Missing = setting("refuse", "What to do about references that have no utterance.")
    tune: Name | None = setting(None, "Tune the weights not given on this set.", "DEV")
    tune_ref: Name | None = setting(None, "Its references.", needs=["tune"])
    output: Name | None = setting(None, "Write the best hypotheses, 'key words'.", "FILE|-", short="-o")


@final
class RescoreRequest(SetOptions, TermOptions, NgramOptions):
    """Rescore n-best lists or lattices, and report the word error rate where there are references.

    NBEST is a file of JSON lines like {"id": "utt7", "hypotheses": [{"text": "a b", "score": -1.5}]}; a
    folder with 'text' (utt-K words), 'ac_cost' (utt-K cost) and optionally 'ref'; ESPnet's decoding folder;
    NeMo's TSV, with its manifest as --ref; or SRILM's files. Further numbers and NAME_cost files are terms
    too, and need no CHECKPOINT. LATTICES is a Kaldi archive with --words, or a folder of HTK
    .slf or .lat files; for these, --ngram is the first pass's model, which is taken out.
    The lowest weighted sum of costs, in natural logs, wins. Without references and --output, the best
    hypotheses go to standard output.

    Examples:
      nnlm rescore exp/lm nbest/test --tune nbest/dev -o best.txt
      nnlm rescore exp/lm nbest/test --tune nbest/dev --also exp/backward --context
      nnlm rescore test.jsonl --weight gpt2=0.3 --nbest reranked.jsonl
      nnlm rescore exp/lm lat.1.gz --words words.txt --acoustic-scale 0.1 --write-lattices new.gz
    """

    lists: Name = required(metavar="NBEST|LATTICES")
    _: KW_ONLY
    nbest: Name | None = setting(None, "Write the reranked lists as JSON, with each term's score.", "FILE|-")
    lm_cost_weight: float | None = setting(None, "The weight of the first pass's LM cost.", **_SIGNED)
    words: Name | None = setting(None, "Lattices: Kaldi's words.txt.")
    acoustic_scale: float | None = setting(
        None, "Lattices: the first pass's; by default an SLF file's own, or 0.1.", least=0
    )
    write_lattices: Name | None = setting(None, "Lattices: write them rescored, for Kaldi.", "OUT")
    merge: int | None = setting(None, "Lattices: merge histories by their last N words; 3 where needed.")
    max_histories: int = setting(30, "Lattices: histories to score for each word.")
    lattice_beam: float | None = setting(
        None, "Lattices: drop paths this far behind the first pass's best.", least=0
    )


class RecognizerOptions(DeviceOptions, kw_only=True):
    """How a CTC recognizer's scores are read. The device is for models given by their paths."""

    blank: str | None = setting(None, "If it is not <blank>, <blk> or <pad>; or after-last.", "SYMBOL")
    word_boundary: str | None = setting(None, "If it is not <space>, | or a usual mark of pieces.", "SYMBOL")
    target_lang: str | None = setting(None, "Of a vocab.json that holds several languages.", "CODE")
    probabilities: bool = setting(False, "The scores are posteriors, not logs.")


class BeamOptions(TermOptions, RecognizerOptions, kw_only=True):
    """How a CTC recognizer's scores are searched."""

    lm: "Name | Model | None" = setting(
        None, "A language model of words, pieces or characters.", "CHECKPOINT"
    )
    ngram: "Name | Ngram | None" = setting(None, "An ARPA or KenLM model, alone or mixed with that.")
    ngram_weight: float | None = setting(
        None, "Its share beside the network; by default 0.5.", least=0, most=1, needs=["lm", "ngram"]
    )
    folder_ngram: bool = setting(
        True, "Leave out the n-gram of the recognizer's folder.", flag="--no-folder-ngram"
    )
    words: Name | Collection[str] | None = setting(None, "Spell only these, one a line.")
    hotwords: Name | Mapping[str, float] | None = setting(
        None, "Favor these: 'words [:boost]' lines.", checked=False
    )
    hotword_boost: float = setting(5, "For lines without one.", needs=["hotwords"])
    letter_penalty: float | None = setting(None, "The cost of each letter.", **_SIGNED)
    beam: int = setting(32, "Hypotheses kept.", most=10_000)
    margin: float = setting(10, "Drop those that cost this much more than the best.", least=1e-9)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_outside_weights()


@final
class DecoderRequest(BeamOptions):
    """The recognizer is an nnlm CTC model, or another's symbols: a list, their columns, or their path."""

    recognizer: "Model | Sequence[str] | Mapping[str, int] | Name" = required()


@final
class TuneRequest(MatchOptions):
    """Utterances' scores and references by their keys. The weights named in `hold` stay as they are."""

    scores: "Mapping[str, ArrayLike]" = required()
    references: Mapping[str, str] = required()
    _: KW_ONLY
    hold: Sequence[TunedWeight] = setting(())


_TOKENS_HELP = "The symbols of SCORES: a list, a tokenizer or a model's folder."
_FRAME_SHIFT_HELP = "Of SCORES (unless their folder says), or of features that nnlm did not make (10)."


def _check_recognizer(request: "DecodeRequest | AlignRequest") -> None:
    if not request.tokens and not request.data:
        raise InputError(
            f"give a CTC model and its data or, if this file holds scores, {option('tokens', 'FILE')}"
        )


@final
class DecodeRequest(SetOptions, BeamOptions, SpeechOptions):
    """Transcribe by CTC beam search with language models, and report the word error rate.

    DATA is as for `predict`. SCORES are another recognizer's logits or log-posteriors, [frames, symbols]
    for each utterance, in .npz, ark, scp or HDF5. Without --ref and --output, the hypotheses are printed.

    Examples:
      nnlm decode exp/ctc recordings/ --ngram lm.arpa.gz --ctm words.ctm
      nnlm decode --tokens tokens.txt test.npz --ref test.ref --lm exp/lm --tune dev.npz --tune-ref dev.ref
    """

    checkpoint: "Name | Model" = required(metavar="CHECKPOINT|SCORES")
    data: Names = setting((), metavar="[DATA]...")
    _: KW_ONLY
    tokens: Name | None = setting(None, _TOKENS_HELP)
    nbest: Name | None = setting(None, "Write n-best lists: a .jsonl file, or a Kaldi-style folder.", "OUT")
    nbest_size: int = setting(10, "For those, and for the oracle.")
    ctm: Name | None = setting(None, "Write each word's time and confidence.")
    frame_shift: float | None = frame_shift_setting(_FRAME_SHIFT_HELP, needs=["ctm"])

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_recognizer(self)
        for name, needed in (("tune", "tune_ref"), ("probabilities", "tokens"), ("normalized", "lm")):
            if self.is_given(name) and not self.is_given(needed) and not (needed == "lm" and self.also):
                raise InputError(f"{option(name)} needs {option(needed)}")
        if self.tokens and (self.channel is not None or (self.segments and not self.context)):
            raise InputError(
                f"{option('segments')} and {option('channel')} go only with recordings; leave them out"
            )


@final
class WordTimesRequest(SpeechOptions):
    data: Names = required(metavar="DATA...")
    _: KW_ONLY
    references: Names = setting((), "'key words' lines, unless DATA has them.")
    frame_shift: float | None = frame_shift_setting()


@final
class AlignRequest(RecognizerOptions, SpeechOptions):
    """Find when each word of the transcripts is said, with a CTC recognizer, and write that as CTM.

    DATA is as for `predict`, and SCORES as for `decode`. A line is `key channel start duration word
    confidence`, in seconds. Speech that a transcript lacks is passed over.

    Examples:
      nnlm align exp/ctc data/test/wav.scp --references data/test/text -o test.ctm
      nnlm align --tokens tokens.txt test.npz --references test.ref -o test.ctm
    """

    checkpoint: "Name | Model" = required(metavar="CHECKPOINT|SCORES")
    data: Names = setting((), metavar="[DATA]...")
    _: KW_ONLY
    references: Names = setting((), "'key words' lines, unless DATA has them.")
    tokens: Name | None = setting(None, _TOKENS_HELP, needs=["references"])
    frame_shift: float | None = frame_shift_setting(_FRAME_SHIFT_HELP)
    output: Name = setting("-", "The CTM file.", "OUT", short="-o")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_recognizer(self)
        for name in filter(self.is_given, ("blank", "word_boundary", "target_lang", "probabilities")):
            if not self.tokens:
                raise InputError(f"{option(name, getattr(self, name))} needs {option('tokens')}")
        for name in filter(self.is_given, ("segments", "channel") if self.tokens else ()):
            raise InputError(f"{option(name)} goes only with recordings; leave it out")
