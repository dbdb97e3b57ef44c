"""The tables by which the compiled beam search follows a word while it is spelled, and guesses its cost."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.data.text.units import tags_among
from nnlm.formats.text import STANDS_ALONE, UNSPACED_SCRIPT
from nnlm.lm.ngram_table import NgramTable
from nnlm.lm.open_vocabulary import OpenVocabulary
from nnlm.lm.spelling import Spelling, folded
from nnlm.search.ctc import kernels
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.hotwords import Hotwords
from nnlm.search.ctc.word_graph import word_graph

_LETTER = re.compile(rb"[A-Za-z\xc3-\xe1\xe3-\xf4]")  # \xc2 and \xe2 start punctuation and signs


class Expected(NamedTuple):
    """The words that the search expects. With `only`, no other may be spelled, apart from the hotwords."""

    models: Sequence[OpenVocabulary]  # of words
    table: NgramTable | None  # of the only model, if the kernel is to query it
    hotwords: Hotwords
    only: Collection[str] | None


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


def kernel_symbols(alphabet: Alphabet, expected: Expected) -> kernels.Symbols:
    """An open lexicon is spelled in folded letters, and a closed one in the recognizer's own."""
    spellings, doubts = alphabet.spellings, [kernels.ONLY_LETTERS] * len(alphabet.spellings)
    if expected.only is None:
        model, alone = next(iter(expected.models), None), (alphabet.opens & alphabet.closes).tolist()
        pairs = [_folded_symbol(*each, model) for each in zip(spellings, alone, strict=True)]
        spellings, doubts = [spelling for spelling, _ in pairs], [doubt for _, doubt in pairs]
    if expected.hotwords.shares:  # a word with a mark may hold one
        doubts = [doubt and kernels.ANYTHING for doubt in doubts]
    return kernels.Symbols(
        alphabet.blank,
        alphabet.opens,
        alphabet.closes,
        np.array(doubts, np.uint8),
        np.array(list(map(_count_letters, alphabet.spellings)), float),
        alphabet.letters,
        alphabet.ends,
        *_end_to_end(spellings),
    )


def kernel_lexicon(alphabet: Alphabet, expected: Expected) -> kernels.Lexicon:
    models, _, hotwords, only = expected
    if only and (STANDS_ALONE.search("".join([*only, *hotwords.shares])) or " " in "".join(alphabet.pieces)):
        tree = word_graph([*map(alphabet.units, only), *hotwords.words])
        outlook = np.zeros((len(tree), 2), np.float32)
    else:
        tree, outlook = _word_tree(expected)
    # Without a guess, putting off a word's end would put off its cost, and so win the beam.
    spelling, unknown = Spelling.even(), (0.0, 0.0, 0.0)
    if models:
        first = models[0]
        spelling, unknown = first.spelling, (first.unknown_guess, first.log_kept, first.log_added)
    return kernels.Lexicon(
        tree, outlook, only is not None, spelling.columns, spelling.costs, spelling.after, *unknown
    )


def _word_tree(expected: Expected) -> tuple[HostArray, HostArray]:
    models, table, hotwords, only = expected
    keys, costs, ids = list[str](), list[HostArray](), list[int]()

    # 1. An open lexicon has the models' words.
    for model in models if only is None else ():
        words = [each[0] for each in model.variants.values()]
        keys += model.variants
        costs.append(model.guesses(words))
        ids += _ids(table, words, list(map(model.is_sole_reading, model.variants)))

    # 2. The user's words come last, so that a hotword is asked about even if a model has it.
    listed = sorted({*(only or ()), *hotwords.shares})
    readings = [models[0].clean([word]) if table and word not in hotwords.shares else () for word in listed]
    is_known = [len(each) == 1 and each[0] in models[0].symbols for each in readings]
    keys += map(folded, listed) if only is None else listed
    costs.append(_least_costs(models, listed))
    ids += _ids(table, list(map("".join, readings)), is_known)

    # 3. The kernel puts them into a tree.
    values = np.zeros((len(keys), 2))
    values[:, kernels.UNIGRAM] = np.concatenate(costs)
    values[len(keys) - len(listed) :, kernels.PROMISE] = [hotwords.shares.get(word, 0.0) for word in listed]
    text, ends = _end_to_end([key.encode(errors="replace") for key in keys])
    tree, outlook = np.full((ends[-1] + 1, 4), -1, np.int32), np.zeros((ends[-1] + 1, 2), np.float32)
    reached, used = (
        np.column_stack([np.arange(len(keys)), np.full(len(keys), kernels.ROOT)]),
        np.ones(1, np.int64),
    )
    given = text, ends, np.array(ids, np.int32), values
    bind(kernels.__name__, "build_tree", *given, tree, outlook, reached, used)()
    return tree[: used[0]].copy(), outlook[: used[0]].copy()


def _ids(table: NgramTable | None, words: Sequence[str], is_certain: Sequence[bool]) -> list[int]:
    ids = table.ids(words) if table else [kernels.ASK] * len(words)
    return [each if certain else kernels.ASK for each, certain in zip(ids, is_certain, strict=True)]


def _least_costs(models: Sequence[OpenVocabulary], words: Sequence[str]) -> HostArray:
    """Of the recognizer's words without any context, by the model that likes each best."""
    costs = []
    for model in models if words else ():
        readings = [model.clean([word]) for word in words]
        owners = np.arange(len(words)).repeat(list(map(len, readings)))
        guesses = model.guesses([own for each in readings for own in each])
        costs.append(np.bincount(owners, guesses, len(words)))
    return np.min(costs, axis=0) if costs else np.zeros(len(words))
