"""What words cost in the beam search: by the language and the hotwords, and before they end by a guess."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import Packed, bind
from nnlm.data.text.units import tags_among
from nnlm.errors import InputError
from nnlm.formats.text import STANDS_ALONE, UNSPACED_SCRIPT, split_units
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.ngram import Ngram
from nnlm.lm.ngram_table import Arrays, NgramTable
from nnlm.lm.open_vocabulary import OpenVocabulary, parts_of
from nnlm.lm.spelling import Spelling, folded
from nnlm.search.ctc import kernels
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.hotwords import Hotwords, Words
from nnlm.search.ctc.word_graph import word_graph
from nnlm.search.terms import LETTERS, LM, OOVS, WORDS, Context, Language, Weights

BOOST = "boost"  # the hotwords' own term, which is taken off the cost

# What is remembered of some words: the last that begin a hotword (None before any word), and their context.
WordHistory: TypeAlias = tuple[Words | None, Context]
Question: TypeAlias = tuple[WordHistory, str]  # a next word, or `</s>`
# For each question: its floats from PROVISIONAL on, and the history that follows.
Answers: TypeAlias = tuple[HostArray, list[WordHistory]]

NO_WORDS: Words = ()
_SLACK = 1.0  # on LibriSpeech, neither 0 nor infinity changes the errors
_LETTER = re.compile(rb"[A-Za-z\xc3-\xe1\xe3-\xf4]")  # \xc2 and \xe2 start punctuation and signs
_NO_ROWS = np.zeros((0, 4), np.int32)
_NO_NGRAM = Arrays(_NO_ROWS, _NO_ROWS.view(np.float32), _NO_ROWS, _NO_ROWS.view(np.float32), words=0)


def _end_to_end(spellings: Sequence[bytes]) -> tuple[HostArray, HostArray]:
    return np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])


def _count_letters(spelling: bytes) -> int:
    """By their first bytes, so that it does not matter how symbols cut a character. A tag has none."""
    return 0 if tags_among([spelling.decode(errors="replace")]) else len(_LETTER.findall(spelling))


def _folded_symbol(spelling: bytes, stands_alone: bool, model: OpenVocabulary | None) -> tuple[bytes, int]:
    """Return a symbol's letters as the lexicon has them, and how far the model may change a word with it."""
    try:
        text = spelling.decode()
    except UnicodeDecodeError:
        return spelling, kernels.WHOLE_IF_KNOWN
    own = folded(text)
    if model is None or not text:
        return own.encode(), kernels.ONLY_LETTERS
    if not model.clean([text]) and not model.letters.issuperset(own):  # a mark that no word has
        return b"", kernels.ANYTHING
    cleaned = folded("".join(model.model.clean([text])))
    if text.isalpha() and cleaned != own:
        return cleaned.encode(), kernels.ANYTHING
    may_split = UNSPACED_SCRIPT.search(text) and not (len(text) == 1 and stands_alone)
    is_whole = text.isalpha() and not may_split and unicodedata.is_normalized("NFKC", text)
    return own.encode(), kernels.ONLY_LETTERS if is_whole else kernels.WHOLE_IF_KNOWN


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
        first = self._guessers[0] if self._guessers else None
        self._table = self._compiled_ngram()

        if only is None:
            alone = (alphabet.opens & alphabet.closes).tolist()
            spellings, doubts = zip(
                *(_folded_symbol(*each, first) for each in zip(alphabet.spellings, alone, strict=True)),
                strict=True,
            )
        else:
            spellings, doubts = tuple(alphabet.spellings), (kernels.ONLY_LETTERS,) * len(alphabet.spellings)
        if hotwords.shares:  # a word with a mark may hold one
            doubts = tuple(doubt and kernels.ANYTHING for doubt in doubts)
        symbols = kernels.Symbols(
            alphabet.blank,
            alphabet.opens,
            alphabet.closes,
            np.array(doubts, np.uint8),
            np.array(list(map(_count_letters, alphabet.spellings)), float),
            alphabet.letters,
            alphabet.ends,
            *_end_to_end(spellings),
        )
        # Without a guess, putting off a word's end would put off its cost, and so win the beam.
        spelling = first.spelling if first else Spelling.even()
        self.lexicon = kernels.Lexicon(
            *self._tree(only),
            self.is_closed,
            spelling.columns,
            spelling.costs,
            spelling.after,
            first.unknown_guess if first else 0.0,
            first.log_kept if first else 0.0,
            first.log_added if first else 0.0,
        )
        self.packed = Packed(symbols, self.lexicon, self._table.arrays if self._table else _NO_NGRAM)
        self.slack = _SLACK + hotwords.largest_boost

    def _compiled_ngram(self) -> NgramTable | None:
        """The kernel scores words itself if the whole language is one ARPA model of words."""
        model = self.language.models.get(LM)
        if len(self.language.start()) == 1 and self._guessers == [model] and self._hotwords.exact_words:
            inner = self._guessers[0].model
            return inner.table if isinstance(inner, Ngram) else None
        return None

    def _tree(self, only: Collection[str] | None) -> tuple[HostArray, HostArray]:
        """An open lexicon has the models' words, folded. A closed one has its own as they are spelled."""
        shares, alphabet = self._hotwords.shares, self.alphabet
        if only and (STANDS_ALONE.search("".join([*only, *shares])) or " " in "".join(alphabet.pieces)):
            graph = word_graph([*map(alphabet.units, only), *self._hotwords.words])
            return graph, np.zeros((len(graph), 2), np.float32)
        keys, costs, ids = list[str](), [np.zeros(0)], list[int]()
        if only is None:
            for model in self._guessers:
                keys += model.variants
                words = [each[0] for each in model.variants.values()]
                costs.append(model.guesses(words))
                ids += self._ids(words, [model.is_sole_reading(key) for key in model.variants])
        listed = sorted({*(only or ()), *shares})
        readings = [self._guessers[0].clean([word]) for word in listed] if self._table else [[]] * len(listed)
        is_own = [
            len(each) == 1 and word not in shares and each[0] in self._guessers[0].symbols
            for word, each in zip(listed, readings, strict=True)
        ]
        keys += listed if self.is_closed else map(folded, listed)
        costs.append(self._guesses(listed))
        ids += self._ids(["".join(each) for each in readings], is_own)

        values = np.zeros((len(keys), 2))
        values[:, kernels.UNIGRAM] = np.concatenate(costs)
        values[len(keys) - len(listed) :, kernels.PROMISE] = [shares.get(word, 0.0) for word in listed]
        text, ends = _end_to_end([key.encode(errors="replace") for key in keys])
        tree, outlook = np.full((ends[-1] + 1, 4), -1, np.int32), np.zeros((ends[-1] + 1, 2), np.float32)
        used = np.ones(1, np.int64)
        bind(
            kernels.__name__, "build_tree", text, ends, np.array(ids, np.int32), values, tree, outlook, used
        )()
        return tree[: used[0]].copy(), outlook[: used[0]].copy()

    def _ids(self, words: Sequence[str], is_certain: Sequence[bool]) -> list[int]:
        ids = self._table.ids(words) if self._table else [kernels.ASK] * len(words)
        return [each if certain else kernels.ASK for each, certain in zip(ids, is_certain, strict=True)]

    def _guesses(self, words: Sequence[str]) -> HostArray:
        """Of the recognizer's words, by the model that likes each best."""
        costs = []
        for model in self._guessers if words else ():
            readings = [model.clean([word]) for word in words]
            owners = np.arange(len(words)).repeat(list(map(len, readings)))
            costs.append(
                np.bincount(owners, model.guesses([w for each in readings for w in each]), len(words))
            )
        return np.min(costs, axis=0) if costs else np.zeros(len(words))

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
