"""What words cost in the beam search: by the language and the hotwords."""

from collections.abc import Collection, Sequence
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import Packed
from nnlm.data.text.units import tags_among
from nnlm.errors import InputError
from nnlm.formats.text import split_units
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.ngram import Ngram
from nnlm.lm.ngram_table import Arrays, NgramTable
from nnlm.lm.open_vocabulary import parts_of
from nnlm.search.ctc import kernels
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.hotwords import Hotwords, Words
from nnlm.search.ctc.lexicon import Expected, kernel_lexicon, kernel_symbols
from nnlm.search.terms import LETTERS, LM, OOVS, WORDS, Context, Language, Weights

BOOST = "boost"  # the hotwords' own term, which is taken off the cost

# What is remembered of some words: the last that begin a hotword (None before any word), and their context.
WordHistory: TypeAlias = tuple[Words | None, Context]
Question: TypeAlias = tuple[WordHistory, str]  # a next word, or `</s>`
# For each question: its floats from PROVISIONAL on, and the history that follows.
Answers: TypeAlias = tuple[HostArray, list[WordHistory]]

NO_WORDS: Words = ()
_SLACK = 1.0  # on LibriSpeech, neither 0 nor infinity changes the errors
_NO_ROWS = np.zeros((0, 4), np.int32)
_NO_NGRAM = Arrays(_NO_ROWS, _NO_ROWS.view(np.float32), _NO_ROWS, _NO_ROWS.view(np.float32), words=0)


def _refuse_other_letters(model: LanguageModel, alphabet: Alphabet) -> None:
    for part in parts_of(model):
        listed = part.symbols - tags_among(part.symbols) if part.lists_words else part.letters
        if not any(alphabet.can_spell(alphabet.respelled(each)) for each in listed):
            raise InputError(f"the symbols of {alphabet.source} spell no word of {part.name}; check both")


@final
class WordCosts:
    """With `only`, no other word may be spelled, apart from the hotwords."""

    def __init__(
        self, language: Language, alphabet: Alphabet, hotwords: Hotwords, only: Collection[str] | None
    ) -> None:
        self.language, self.alphabet, self._hotwords = language, alphabet, hotwords
        self.terms, self.is_closed = [*language.terms, BOOST], only is not None
        for model in language.models.values():
            _refuse_other_letters(model, alphabet)
        # The main model guesses a word's cost before it ends, as far as it lists whole words.
        self._guessers = [each for each in parts_of(language.models.get(LM)) if each.lists_words]
        self._table = self._compiled_ngram()
        expected = Expected(self._guessers, self._table, hotwords, only)
        self.lexicon, ngram = (
            kernel_lexicon(alphabet, expected),
            self._table.arrays if self._table else _NO_NGRAM,
        )
        self.packed = Packed(kernel_symbols(alphabet, expected), self.lexicon, ngram)
        self.slack = _SLACK + hotwords.largest_boost

    def _compiled_ngram(self) -> NgramTable | None:
        """The kernel scores words itself if the whole language is one ARPA model of words."""
        model = self.language.models.get(LM)
        if len(self.language.start()) == 1 and self._guessers == [model] and self._hotwords.exact_words:
            inner = self._guessers[0].model
            return inner.table if isinstance(inner, Ngram) else None
        return None

    def kernel_weights(self, weights: Weights) -> kernels.Weights:
        guess, oov = self.language.models_weight(weights), weights[OOVS] if self._guessers else 0.0
        return kernels.Weights(weights[LM], float(guess), weights[WORDS], weights[LETTERS], oov)

    def ngram_state(self, history: WordHistory) -> int | None:
        """The kernel's own CONTEXT for this history, if it has one."""
        begun, context = history
        return context[0] if self._table and not begun else None

    def answer(self, questions: Sequence[Question], weights: Weights) -> Answers:
        """All are scored in one batch."""
        if not questions:
            return np.empty((0, 2 + len(self.terms))), []
        histories, words = zip(*questions, strict=True)
        roots = {id(history): history for history in histories}
        places = dict(zip(roots, range(len(roots)), strict=True))
        begun, contexts = zip(*roots.values(), strict=True)
        tree = Tree(contexts, [places[id(history)] for history in histories], words)
        leaves = range(len(roots), len(roots) + len(words))
        costs, after = self.language.word_costs(tree, [each is None for each in begun], leaves)
        if not (text := "".join(words)).isascii() or " " in text:  # a penalty must not depend on the cuts
            costs[WORDS] = costs[WORDS] * [len(split_units(word)) for word in words]

        phrases, floats = [NO_WORDS] * len(words), np.zeros((2 + len(self.terms), len(words)))
        if self._hotwords.shares:
            steps = (self._hotwords.follow(history[0] or NO_WORDS, word) for history, word in questions)
            phrases[:], floats[-1], floats[0] = zip(*steps, strict=True)
        floats[2:-1] = [costs[name] for name in self.language.terms]
        floats[1] = np.einsum("t,tq->q", [weights.get(name, -1.0) for name in self.terms], floats[2:])
        return floats.T, list(zip(phrases, after, strict=True))
