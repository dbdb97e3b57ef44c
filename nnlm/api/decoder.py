"""Beam search over a CTC recognizer's scores, with language models. This is what `nnlm decode` calls."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import final

import numpy as np
from numpy.typing import ArrayLike

from nnlm.api.model import Model
from nnlm.backend.device import HostArray
from nnlm.data.speech.score_files import read_tokens
from nnlm.errors import InputError
from nnlm.formats.ctm import CtmWord
from nnlm.layers.ctc import BLANK
from nnlm.lm.ngram import Ngram
from nnlm.lm.word_steps import NetworkSteps, NgramSteps, WordModel
from nnlm.metrics.errors import ErrorRules
from nnlm.search.align import ctc_output
from nnlm.search.ctc.alphabet import WORD_START, Alphabet
from nnlm.search.ctc.batch import answered, search_all
from nnlm.search.ctc.beam import Beam, Search, Transcript
from nnlm.search.ctc.hotwords import Hotwords
from nnlm.search.ctc.language import Language
from nnlm.search.ctc.scores import as_frames, log_posteriors, padding_start
from nnlm.search.ctc.tally import References
from nnlm.search.ctc.tuning import tuned_weights
from nnlm.search.ctc.utterances import Utterance, replayable
from nnlm.search.weights import Weights

Recognizer = Model | Sequence[str] | Mapping[str, int] | str | PathLike[str]

_WIDEST_BEAM = 10_000
_LARGEST_WEIGHT = 1e6


def alphabet_of(
    recognizer: Recognizer, blank: str | None, word_boundary: str | None, target_lang: str | None
) -> Alphabet:
    if isinstance(recognizer, str | PathLike):
        tokens = read_tokens(Path(recognizer), target_lang)
        blank = tokens.blank if blank is None else blank
        word_boundary = tokens.word_boundary if word_boundary is None else word_boundary
        return Alphabet(tokens.symbols, str(recognizer), blank, word_boundary)
    if target_lang:
        raise InputError(f"the language {target_lang!r} needs a vocab.json that holds it; leave it out")
    if isinstance(recognizer, Model):
        graph = recognizer.graph
        target = graph.schema[graph.outputs[ctc_output(graph)].stream]
        symbols = [BLANK, *target.symbols]
        return Alphabet(symbols, str(recognizer.path), blank, word_boundary, target.transcript_units)
    listed = _in_order(recognizer) if isinstance(recognizer, Mapping) else recognizer
    return Alphabet(listed, "the list of symbols", blank, word_boundary)


def _in_order(columns: Mapping[str, int]) -> list[str]:
    """A tokenizer's vocabulary, whose keys may come in any order."""
    if set(columns.values()) != set(range(len(columns))):
        raise InputError(f"give each symbol its own column, from 0 to {len(columns) - 1}")
    return sorted(columns, key=columns.__getitem__)


def _check_kinds(lm: object, ngram: object, hotwords: object) -> None:
    for name, given, kind, mend in (
        ("lm", lm, Model, "nnlm.load(PATH)"),
        ("ngram", ngram, Ngram, "nnlm.Ngram(PATH)"),
        ("hotwords", hotwords, Mapping, "a dictionary of phrases and their boosts"),
    ):
        if given is not None and not isinstance(given, kind):
            raise InputError(f"{name} is a {type(given).__name__}; give {mend}")


def _word_models(
    alphabet: Alphabet, lm: Model | None, ngram: Ngram | None, normalized: bool
) -> list[tuple[WordModel, float]]:
    """Each with its share of the probability."""
    models: list[tuple[WordModel, float]] = []
    if lm:
        network = NetworkSteps(lm.runtime, normalized)
        alphabet.check_letters([each.lstrip(WORD_START) or each for each in network.symbols], lm.path)
        models.append((network, 1 - ngram.weight if ngram else 1.0))
    if ngram:
        if 10 * sum(word.startswith(WORD_START) for word in ngram.words) > len(ngram.words):
            raise InputError(f"{ngram.path} is an n-gram of pieces; give one of words")
        counted = NgramSteps(ngram)
        alphabet.check_letters(counted.symbols, ngram.path)
        models.append((counted, ngram.weight if lm else 1.0))
    return models


@final
class Decoder:
    """`recognizer` is an nnlm CTC model, or another's symbols: in order, with their columns, or in a file.

    Scores are [frames, symbols] of logits or log-posteriors. The other arguments are `nnlm decode`'s options.
    """

    def __init__(
        self,
        recognizer: Recognizer | Alphabet,
        *,
        lm: Model | None = None,
        ngram: Ngram | None = None,
        normalized: bool = True,
        beam: int = 32,
        margin: float = 10.0,
        lm_weight: float = Weights().lm_weight,
        word_penalty: float = 0.0,
        oov_penalty: float = 0.0,
        hotwords: Mapping[str, float] | None = None,
        words: Collection[str] | None = None,
        blank: str | None = None,
        word_boundary: str | None = None,
        target_lang: str | None = None,
        probabilities: bool = False,
    ) -> None:
        _check_kinds(lm, ngram, hotwords)
        if beam % 1 or not 1 <= beam <= _WIDEST_BEAM or not margin > 0:
            raise InputError(
                f"give a beam from 1 to {_WIDEST_BEAM:,} and a margin above 0, not {beam} and {margin}"
            )
        weights = Weights(lm_weight, 0.0, word_penalty, oov_penalty)
        if lm_weight < 0:
            raise InputError(f"the LM weight is {lm_weight:g}; give 0 or more")
        if not (largest := np.abs(weights).max()) <= _LARGEST_WEIGHT:
            raise InputError(f"a weight or penalty is {largest:g}; give one within a million")
        alphabet = (
            recognizer
            if isinstance(recognizer, Alphabet)
            else alphabet_of(recognizer, blank, word_boundary, target_lang)
        )
        if words is not None:
            if isinstance(words, str) or not len(words) or any(word.split() != [word] for word in words):
                raise InputError("give the words as a list, each by itself")
            words = [alphabet.respelled(word) for word in words]
            alphabet.check_letters(words, "the word list")
        models = _word_models(alphabet, lm, ngram, normalized)
        language = Language(models, Hotwords(hotwords or {}, alphabet), alphabet.spelling)
        self.search = Search(alphabet, language, language.lexicon(words), weights, beam, margin)
        self._probabilities = probabilities

    @property
    def weights(self) -> dict[str, float]:
        """The keyword arguments that would repeat them."""
        return {
            name: value for name, value in self.search.weights._asdict().items() if name != "lm_cost_weight"
        }

    def _checked(self, keyed: Iterable[tuple[object, ArrayLike]]) -> Iterator[Utterance]:
        for key, scores in keyed:
            where = f"utterance {key}"
            yield Utterance(
                str(key), log_posteriors(scores, self.search.alphabet, where, self._probabilities)
            )

    def decode(self, scores: ArrayLike) -> Transcript:
        """One utterance's best transcript."""
        return next(self.decode_many([scores]))[0]

    def decode_many(self, utterances: Iterable[ArrayLike], nbest: int = 1) -> Iterator[list[Transcript]]:
        """Each one's best transcripts, in order. This is far faster than one at a time."""
        results = search_all(self.search, self._checked(enumerate(utterances)), _count(nbest))
        return (result.transcripts for _, result in results)

    def timed_words(self, scores: ArrayLike, frame_seconds: float) -> list[CtmWord]:
        """The best transcript's words, with their times and confidences."""
        utterance, result = next(search_all(self.search, self._checked([(0, scores)]), 1))
        return self.search.alphabet.timed_words(utterance.scores, result.symbols, frame_seconds)

    def tune(self, scores: Mapping[str, ArrayLike], references: Mapping[str, str]) -> dict[str, float]:
        """Take the weights that make the fewest word errors on these utterances, and return them."""
        with replayable(self._checked(scores.items())) as replay:
            weights = tuned_weights(
                self.search, replay, References(references, "the references", ErrorRules()), {}
            )
        self.search = self.search._replace(weights=weights)
        return self.weights

    def stream(self) -> "DecoderStream":
        """For one utterance whose scores arrive a few frames at a time."""
        return DecoderStream(self.search, self._probabilities)


def _count(nbest: int) -> int:
    if nbest < 1:
        raise InputError(f"nbest is {nbest}; give 1 or more")
    return nbest


@final
class DecoderStream:
    """How the frames are cut does not change the result."""

    def __init__(self, search: Search, probabilities: bool) -> None:
        self._search, self._probabilities, self._beam = search, probabilities, Beam(search)
        self._held: list[HostArray] = []  # rows that are padding, unless frames follow

    def feed(self, scores: ArrayLike) -> str:
        """Take the next frames, and return the best text so far. Later frames may change it."""
        rows = as_frames(scores, self._search.alphabet, "the chunk")
        if stop := padding_start(rows):
            heard = np.concatenate([*self._held, rows[:stop]])
            frames = log_posteriors(heard, self._search.alphabet, "the chunk", self._probabilities)
            answered(self._beam.feed(frames), self._search.language)
            self._held = []
        if stop < len(rows):
            self._held.append(rows[stop:].copy())
        return self._beam.partial()

    def finish(self, nbest: int = 1) -> list[Transcript]:
        """The best transcripts if the utterance ends here. The stream can still be fed afterwards."""
        return answered(self._beam.finish(_count(nbest)), self._search.language).transcripts
