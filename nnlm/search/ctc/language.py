"""What whole words cost: by the language models, and by the hotwords."""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias, final

from nnlm.formats.text import UNKNOWN
from nnlm.lm.word_steps import WordModel
from nnlm.search.ctc.alphabet import Spelling
from nnlm.search.ctc.hotwords import Hotwords
from nnlm.search.ctc.lexicon import Lexicon

# What is remembered of some words: the last of them that begin a hotword, and then each model's state.
Context: TypeAlias = tuple[Any, ...]
Question: TypeAlias = tuple[Context, str | None]  # a next word, or None for the sentence's end
Terms: TypeAlias = tuple[float, bool, bool, float, float]  # the kernels' LM_COST to LOAN
Answer: TypeAlias = tuple[Terms, Context]


@final
class Language:
    """Each model has a share of every word's probability, or else of `<unk>` and the word's spelling."""

    def __init__(
        self, models: Sequence[tuple[WordModel, float]], hotwords: Hotwords, spelling: Spelling
    ) -> None:
        self._models = [model for model, share in models if share]
        self._log_shares = [math.log(share) for _, share in models if share]
        self._hotwords, self._spelling = hotwords, spelling
        vocabularies = [model.symbols for model in self._models if model.has_words]
        self._known = set(hotwords.shares).union(*vocabularies)
        self.has_models, self.has_oovs = bool(self._models), bool(vocabularies)
        # For a word that has left the lexicon, before it ends.
        self.unknown_guess = (
            spelling._replace(usual_cost=self._unigram_costs([UNKNOWN])[0]) if self.has_oovs else Spelling()
        )

    def start(self) -> Context:
        return (), *(model.start() for model in self._models)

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
                    log_probs[at] -= self._spelling.cost(word)
        return log_probs

    def _mixed(self, log_probs: Sequence[float]) -> float:
        terms = [each + share for each, share in zip(log_probs, self._log_shares, strict=True)]
        top = max(terms)
        return top + math.log(sum(math.exp(term - top) for term in terms))

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """All are scored in one batch."""
        if not questions:
            return []
        contexts, words = zip(*questions, strict=True)
        begun, *states = zip(*contexts, strict=True)
        log_probs, after = [], []
        for model, before in zip(self._models, states, strict=True):
            found, reached = model.follow(before, words)
            after.append(reached)
            log_probs.append(self._with_spelling(model, words, found))
        if len(log_probs) > 1:
            log_probs = [list(map(self._mixed, zip(*log_probs, strict=True)))]
        costs = [-each for each in log_probs[0]] if log_probs else [0.0] * len(words)
        counted = [word is not None for word in words]
        oovs = [self.has_oovs and word is not None and word not in self._known for word in words]
        begun, boosts, loans = zip(*map(self._hotwords.follow, begun, words), strict=True)
        terms = zip(costs, counted, oovs, boosts, loans, strict=True)
        return list(zip(terms, zip(begun, *after, strict=True), strict=True))
