"""What whole words cost: by the language models, and by the hotwords."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias, final

from nnlm.decoding.ctc.hotwords import Hotwords, Words
from nnlm.decoding.ctc.lexicon import Lexicon
from nnlm.decoding.weights import Weights
from nnlm.formats.text import UNKNOWN
from nnlm.lm.word_steps import WordModel

_Said: TypeAlias = "tuple[_Said, str] | None"


@final
class History:
    """Some words. It holds the histories that follow it and not those before, so that the past is freed."""

    __slots__ = "begun", "boost", "count", "lm_cost", "loan", "next", "oovs", "said", "states"

    def __init__(self, states: Sequence[Any]) -> None:
        self.states = states  # one for each model
        self.next: dict[str | None, History] = {}
        self.said: _Said = None
        self.begun: Words = ()  # of a hotword
        self.lm_cost = self.boost = self.loan = 0.0
        self.count = self.oovs = 0

    def words(self) -> list[str]:
        words, said = [], self.said
        while said:
            said, word = said
            words.append(word)
        return words[::-1]

    def score(self, weights: Weights) -> float:
        penalties = weights.word_penalty * self.count + weights.oov_penalty * self.oovs
        return self.boost + self.loan - weights.lm_weight * self.lm_cost - penalties


Question: TypeAlias = tuple[History, str | None]  # None is the sentence's end


@final
class Language:
    """Each model has a share of every word's probability.

    A word that a model lacks gets that model's unknown word, and must then be spelled out at `letter_cost`.
    Without that cost, one long unknown word would be cheaper than the known words that it runs together.
    """

    def __init__(
        self, models: Sequence[tuple[WordModel, float]], hotwords: Hotwords, letter_cost: float
    ) -> None:
        self._models = [model for model, share in models if share]
        self._log_shares = [math.log(share) for _, share in models if share]
        self._hotwords, self._letter_cost = hotwords, letter_cost
        vocabularies = [model.symbols for model in self._models if model.has_words]
        self._known = set(hotwords.shares).union(*vocabularies)
        self.has_oovs = bool(vocabularies)
        # Guesses for a word that has left the lexicon: the cost of starting it, and of each byte.
        self.letter_guess = letter_cost if self.has_oovs else 0.0
        self.unknown_guess = self._unigram_costs([UNKNOWN])[0] - self.letter_guess * len(UNKNOWN)

    def start(self) -> History:
        return History([model.start() for model in self._models])

    def lexicon(self, only: Collection[str] | None) -> Lexicon:
        words = sorted(self._known if only is None else {*only, *self._hotwords.shares})
        return Lexicon(words, self._unigram_costs(words), self._hotwords.shares, only is not None)

    def _unigram_costs(self, words: Sequence[str]) -> list[float]:
        """By the models of whole words, since the others know nothing of a word before they run."""
        guesses = [
            self._with_spelling(model, words, model.unigrams(words))
            for model in self._models
            if model.has_words
        ]
        return [-max(each) for each in zip(*guesses, strict=True)] or [0.0] * len(words)

    def _with_spelling(
        self, model: WordModel, words: Sequence[str | None], log_probs: list[float]
    ) -> list[float]:
        if model.has_words:
            for at, word in enumerate(words):
                if word and word not in model.symbols and word not in self._hotwords.shares:
                    log_probs[at] -= self._letter_cost * (len(word.encode()) + 1)
        return log_probs

    def _mixed(self, log_probs: Sequence[float]) -> float:
        terms = [each + share for each, share in zip(log_probs, self._log_shares, strict=True)]
        top = max(terms)
        return top + math.log(sum(math.exp(term - top) for term in terms))

    def answer(self, questions: Iterable[Question]) -> None:
        """Put each word into its history's `next`. All are scored in one batch."""
        new = [(before, word) for before, word in dict.fromkeys(questions) if word not in before.next]
        if not new:
            return
        words, log_probs, states = [word for _, word in new], [], []
        for index, model in enumerate(self._models):
            found, after = model.follow([before.states[index] for before, _ in new], words)
            log_probs.append(self._with_spelling(model, words, found))
            states.append(after)
        if len(log_probs) > 1:
            log_probs = [list(map(self._mixed, zip(*log_probs, strict=True)))]
        for at, (before, word) in enumerate(new):
            before.next[word] = history = History([each[at] for each in states])
            history.lm_cost = before.lm_cost - log_probs[0][at] if log_probs else 0.0
            history.said, history.boost = before.said, before.boost
            history.count, history.oovs = before.count, before.oovs
            if word is not None:
                history.said = before.said, word
                history.count += 1
                history.oovs += self.has_oovs and word not in self._known
                history.begun, earned, history.loan = self._hotwords.follow(before.begun, word)
                history.boost += earned
