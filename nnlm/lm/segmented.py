"""Finding from a language model's vocabulary how its text was segmented: in words, letters or pieces."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.text.markings import BYTE_SPACE, common_marks, find_marking, is_marked
from nnlm.data.text.units import SPACE, UNSPACED, WORD_START, tags_among
from nnlm.data.text.vocabulary import BLANKS
from nnlm.errors import InputError
from nnlm.formats.text import END, STANDS_ALONE, START, UNSPACED_SCRIPT
from nnlm.lm.base import LanguageModel, Tree, sentence_tree
from nnlm.lm.cuts import Cuts, Edges, Gap, Letters, Names, units_of

log = logging.getLogger(__name__)

_BOUNDARIES = SPACE, WORD_START, "|", "_"
_NEMO_OFFSET = 100  # NeMo's n-grams spell piece i as chr(100 + i)
_NEARLY_ALL, _SOME, _STRAY = 0.9, 0.01, 1e-4
_MOST_SMALL_UNITS = 100_000  # characters in all the letters, phones or codes of a model
_FEWEST_LETTERS = 11  # of an alphabet, and more than the digits
_LONGEST_SPELLING = 15  # letters in the mean sentence of a model of spelled names or codes


def in_own_units(model: LanguageModel, words: Collection[str], symbols: Sequence[str] = ()) -> LanguageModel:
    """Return the model as one of words or of characters, or itself if it takes these words as they are.

    `words` is a sample of the recognizer's words, and `symbols` is its list of tokens. Either may be empty.
    """
    if model.units.kind == UNSPACED or _has_plain_words(model):
        return model
    names = {symbol: symbol for symbol in sorted(model.symbols - {START, END})}
    is_heard = bool(UNSPACED_SCRIPT.search("".join([*words, *symbols])))
    if not model.lists_words:
        if not _has_unspaced(model, names, is_heard):
            return model
        if model.units.kind == "chars":
            return _of_letters(model, names, SPACE if SPACE in names else None, has_unspaced=True)
        return _of_pieces(model, names, WORD_START)

    if names and _share(words, names) < 0.5:
        names = _recognizers_names(model, list(names), symbols) or names
    has_unspaced, spelled = _has_unspaced(model, names, is_heard), names.keys() - tags_among(names)
    marks = list(common_marks(list(spelled)))
    if len(marks) > 1:
        raise InputError(
            f"{model.name} marks its pieces in more than one way, with {' and '.join(marks)}; "
            "give a model of one tokenizer's pieces"
        )
    if has_unspaced and not _are_single(spelled) and _marks_sentences(model, names):
        marks = [WORD_START]
    if marks:
        are_pieces = sum(is_marked(word, marks[0]) for word in words) > _SOME * len(words)
        return model if are_pieces else _of_pieces(model, names, marks[0])

    may_spell = _are_single(spelled) or _share(spelled, symbols) > _NEARLY_ALL  # as phones do
    if may_spell and (boundary := _find_boundary(model, names, has_unspaced)):
        are_letters = _share(words, [boundary]) > _SOME or (not has_unspaced and _share(words, names) == 1)
        return model if are_letters else _of_letters(model, names, boundary, has_unspaced)
    if has_unspaced and any(len(units_of(name)) > 1 for name in names):
        return _of_words(model, names)
    if _share(_spaced(words), names) < _NEARLY_ALL and _runs_words_together(model, names, has_unspaced):
        return _of_letters(model, names, None, has_unspaced)
    return model if all(name == symbol for name, symbol in names.items()) else _of_words(model, names)


def _has_plain_words(model: LanguageModel) -> bool:
    """A quick look, which settles most large vocabularies."""
    text = "".join(model.symbols)
    is_large = len(text) > _MOST_SMALL_UNITS and not all(map(str.isdigit, model.symbols - {END}))
    return is_large and not UNSPACED_SCRIPT.search(text) and not common_marks(model.symbols)


def _share(words: Collection[str], listed: Iterable[str]) -> float:
    """That of the words which are listed, in any letter case."""
    known = set(map(str.lower, listed)) if words else set()
    return sum(word.lower() in known for word in words) / max(1, len(words))


def _are_single(names: Collection[str]) -> bool:
    return sum(len(name) == 1 for name in names) > _NEARLY_ALL * len(names)


def _spaced(words: Iterable[str]) -> list[str]:
    """Their parts that are in scripts with spaces, without tags."""
    units = [unit for word in words for unit in units_of(word) if not STANDS_ALONE.match(unit)]
    return [unit for unit in units if not tags_among([unit])]


def _has_unspaced(model: LanguageModel, names: Names, is_heard: bool) -> bool:
    """A few stray characters do not count, and fewer do if the recognizer has such a script too."""
    found = [symbol for name, symbol in names.items() if not name.isascii() and UNSPACED_SCRIPT.search(name)]
    return bool(found) and bool(model.frequencies(found).sum() > (_STRAY if is_heard else _SOME))


def _marks_sentences(model: LanguageModel, names: Names) -> bool:
    """In text without spaces, few pieces have SentencePiece's mark, but each sentence starts with one."""
    if WORD_START not in names:
        return False
    marked = [symbol for name, symbol in names.items() if name.startswith(WORD_START)]
    first = np.exp(model.score(Tree([model.start()], [0] * len(marked), marked))[0])
    return bool(first.sum() > 0.5 or model.frequencies(marked).sum() > _SOME)


def _recognizers_names(model: LanguageModel, listed: list[str], symbols: Sequence[str]) -> dict[str, str]:
    """If the model's symbols stand for places in the recognizer's list, each by its name there."""
    if all(len(each) == 1 for each in listed):
        ids, kind = [ord(each) - _NEMO_OFFSET for each in listed], "NeMo's codes of pieces"
        may_be_text = not any("\x7f" <= each < "\xa0" for each in listed)  # those are control characters
        is_plausible = bool(common_marks(symbols)) and 2 * len(ids) > len(symbols)
    elif len(listed) >= _FEWEST_LETTERS and all(re.fullmatch("[0-9]{1,9}", each) for each in listed):
        ids, kind = list(map(int, listed)), "numbers, which seem to be token ids"
        may_be_text = set("".join(symbols)) >= set("".join(listed))
        is_plausible = len(ids) > 100 and 2 * len(ids) > len(symbols)
    else:
        return {}
    if (
        min(ids) < 0
        or 10 * len(ids) < max(ids)
        or (may_be_text and not (is_plausible and max(ids) < len(symbols)))
    ):
        return {}
    if not symbols:
        raise InputError(
            f"{model.name} lists {kind}, and these hypotheses come without the recognizer's list of tokens; "
            "use it in `nnlm decode`, or give a model of words, letters or pieces"
        )
    fix = "give a model that was made for this recognizer, or one of words, letters or pieces"
    if max(ids) >= len(symbols) or 2 * max(ids) < len(symbols):
        raise InputError(
            f"{model.name} lists {kind}, up to {max(ids)}, but the recognizer has {len(symbols)}; {fix}"
        )
    names = {symbols[at]: symbol for at, symbol in zip(ids, listed, strict=True)}
    if blank := next((name for name in names if name.lower() in BLANKS), None):
        raise InputError(f"{model.name} lists {kind}, of which one is the recognizer's {blank}; {fix}")
    return {SPACE if name == " " else name: symbol for name, symbol in names.items()}


def _find_boundary(model: LanguageModel, names: Names, has_unspaced: bool) -> str | None:
    """`|` and `_` may also be rare characters of the text. Any other sign must be very common."""
    frequency = dict(zip(names, model.frequencies(list(names.values())).tolist(), strict=True))
    highest = max(frequency.values(), default=0.0)
    found = [
        each for each in _BOUNDARIES if each in names and (each == SPACE or 10 * frequency[each] > highest)
    ]
    if not found and not has_unspaced and sum(map(str.isalpha, names)) >= _FEWEST_LETTERS:
        found = [name for name in names if not name.isalnum() and 2 * frequency[name] > highest]
    return max(found, key=lambda each: (each == SPACE, frequency[each]), default=None)


def _runs_words_together(model: LanguageModel, names: Names, has_unspaced: bool) -> bool:
    """Whether a model of letters without a boundary is of running text, and not of letters that were spoken.

    Nothing but the length of its sentences tells them apart, so it is asked to write some.
    """
    spaced = [name for name in _spaced(names) if name.isalpha()]
    if len(spaced) < _FEWEST_LETTERS or not _are_single(spaced):
        return False
    if has_unspaced:
        return True
    letters = [names[name] for name in spaced]
    random, count, width = np.random.default_rng(0), 32, len(letters) + 1
    states, parents, unfinished = [model.start()] * count, np.arange(count).repeat(width).tolist(), 1.0
    for _ in range(_LONGEST_SPELLING):
        scores = model.score(Tree(states, parents, [*letters, END] * count))[0].reshape(count, width)
        unfinished *= 1 - np.exp(scores[:, -1] - np.logaddexp.reduce(scores, axis=1))
        drawn = (scores[:, :-1] + random.gumbel(size=(count, width - 1))).argmax(axis=1)
        tree = Tree(states, range(count), [letters[at] for at in drawn])
        states = model.score(tree, range(count, 2 * count))[1]
    return bool(np.mean(unfinished) > 1 / math.e)


def _edges(model: LanguageModel, letters: Iterable[str], boundary: str) -> Edges:
    """Whether the model reads a boundary before a sentence's first word, and after its last."""

    def log_probs(sentences: Sequence[Sequence[str]]) -> HostArray:
        tree, path = sentence_tree([model.start()] * len(sentences), sentences)
        lasts = np.array(path)[np.cumsum(list(map(len, sentences))) - 1]
        return np.asarray(model.score(tree)[0][lasts - 1])

    start = [boundary] if np.exp(log_probs([[boundary]])) > 0.5 else []
    words = [[*start, letter] for letter in letters if letter != boundary] or [start]
    closed, unclosed = (log_probs([[*each, *last, END] for each in words]) for last in ([boundary], []))
    closes = (closed > unclosed).mean() > 0.5 and np.exp(closed).sum() > np.exp(unclosed).sum()
    return Edges(Gap.SPACE if start else Gap.NONE, Gap.SPACE if closes else Gap.NONE)


def _of_letters(
    model: LanguageModel, names: Names, boundary: str | None, has_unspaced: bool
) -> LanguageModel:
    names = {SPACE if name == boundary else name: symbol for name, symbol in names.items()}
    log.info("%s is read as letters, with %s between words", model.name, boundary or "nothing")
    if boundary is None:
        return Letters(model, names, closes=False)
    edges = _edges(model, names.values(), names[SPACE]) if model.lists_words else Edges()
    are_single = all(len(name) == 1 for name in names.keys() - tags_among(names))
    if edges.first is Gap.NONE and are_single and not has_unspaced:
        return Letters(model, names, closes=edges.last is Gap.SPACE)
    spellings = {name: b" " if name == SPACE else name.encode() for name in names}
    return Cuts(model, names, spellings, edges, are_words=False)


def _of_pieces(model: LanguageModel, names: Names, mark: str) -> LanguageModel:
    log.info("%s is read as pieces that are marked with %s", model.name, mark)
    marking = find_marking(list(names), mark, model.name)
    spellings = {name: marking.spelling(name) for name in names}
    opens = sum(each.startswith(b" ") - each.endswith(b" ") for each in spellings.values()) >= 0
    space = Gap.OPTIONAL if mark == BYTE_SPACE else Gap.SPACE  # GPT-2's first word has none
    edges = Edges(first=space) if opens != model.backward else Edges(last=space)
    return Cuts(model, names, spellings, edges, are_words=False)


def _of_words(model: LanguageModel, names: Names) -> LanguageModel:
    log.info("%s is read as words, in every way that they can make up a text", model.name)
    spellings = {name: (f"{name} " if model.backward else f" {name}").encode() for name in names}
    return Cuts(model, names, spellings, Edges(first=Gap.SPACE), are_words=True)
