"""What words cost in the beam search: by the language and the hotwords, and before they end by a guess."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.compiler.library import bind
from nnlm.data.text.units import Units, tags_among
from nnlm.errors import InputError
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.lm.base import LanguageModel, Tree
from nnlm.lm.mixture import Component, Mixture
from nnlm.search.ctc import kernels
from nnlm.search.ctc.alphabet import WORD_START, Alphabet
from nnlm.search.ctc.hotwords import Hotwords, Words
from nnlm.search.terms import LM, OOVS, WORDS, Context, Language, Weights

BOOST = "boost"  # the hotwords' own term, which is taken off the cost

# What is remembered of some words: the last that begin a hotword (None before any word), and their context.
WordHistory: TypeAlias = tuple[Words | None, Context]
Question: TypeAlias = tuple[WordHistory, str]  # a next word, or `</s>`
# For each question: its floats from PROVISIONAL on, and the history that follows.
Answers: TypeAlias = tuple[HostArray, list[WordHistory]]

NO_WORDS: Words = ()


def _written_forms(model: LanguageModel, alphabet: Alphabet) -> dict[str, str]:
    """How the recognizer may write the words of a model that cleans them, with the model's word for each.

    Scores need none of this. It lets the search guess a word's cost, and so keep `Word,` in the beam.
    """
    if not model.units.cleans or not model.lists_words:
        return {}
    text, forms = model.units.text, {word: word for word in model.symbols}
    if text.case != "keep":
        listed = sorted(model.symbols - tags_among(model.symbols))
        for spell in alphabet.respelled, str.capitalize, str.lower:
            forms |= {
                form: word
                for word in listed
                if (form := spell(word)) not in forms and alphabet.can_spell(form)
            }
    marks = [mark for mark in ",.?!" if text.punctuation == "remove" and alphabet.can_spell(mark)]
    spellable = {form: word for form, word in forms.items() if word == END or alphabet.can_spell(form)}
    return spellable | {form + mark: word for mark in marks for form, word in spellable.items()}


def open_vocabulary(
    shares: Mapping[LanguageModel, float], alphabet: Alphabet, hotwords: Hotwords
) -> LanguageModel:
    """The models mixed word by word. To one that lists words, any other is `<unk>` and then its spelling."""
    for model in shares:
        listed = model.symbols - {START, END}
        if model.lists_words and 10 * sum(word.startswith(WORD_START) for word in listed) > len(listed):
            raise InputError(f"{model.name} lists pieces as if they were words; give a model of words")
        letters = [each.lstrip(WORD_START) or each for each in listed]
        is_folded = model.units.text.case != "keep"
        alphabet.check_letters(list(map(alphabet.respelled, letters)) if is_folded else letters, model.name)

    def spelling_cost(word: str) -> float:
        return 0.0 if word in hotwords.shares else alphabet.spelling.cost(word)

    components = [
        Component(model, share, spelling_cost, _written_forms(model, alphabet), model.units.cleans)
        for model, share in shares.items()
        if share
    ]
    if not any(each.model.lists_words for each in components):
        return components[0].model
    return Mixture(components, Units(), also_known=hotwords.shares.keys())


@final
class WordCosts:
    """With `only`, no other word may be spelled, apart from the hotwords."""

    def __init__(
        self, language: Language, alphabet: Alphabet, hotwords: Hotwords, only: Collection[str] | None
    ) -> None:
        self.language, self.alphabet, self._hotwords = language, alphabet, hotwords
        self.terms, self.is_closed = [*language.terms, BOOST], only is not None
        # The main model guesses a word's cost before it ends, if it lists whole words.
        self._guesser = main if isinstance(main := language.models.get(LM), Mixture) else None
        if only is None:
            only = self._guesser.symbols - {START, END} if self._guesser else ()
        words = sorted({*only, *hotwords.shares})

        spellings = [word.encode() for word in words]
        text, ends = np.frombuffer(b"".join(spellings), np.uint8), np.cumsum([0, *map(len, spellings)])
        values = np.column_stack([self._guesses(words), [hotwords.shares.get(word, 0.0) for word in words]])
        tree, outlook = np.full((ends[-1] + 1, 4), -1, np.int32), np.zeros((ends[-1] + 1, 2), np.float32)
        used = np.ones(1, np.int64)
        bind(kernels.__name__, "build_tree", text, ends, values, tree, outlook, used)()
        self._tree, self._outlook = tree[: used[0]].copy(), outlook[: used[0]].copy()
        # The word that ends at each node, if any. The last entry is that of NOWHERE.
        self.word_at = np.array([*words, None], object)[np.append(self._tree[:, kernels.WORD], -1)].tolist()
        self._unknown_guess = self._guesses([UNKNOWN]).item()

    def _guesses(self, words: Sequence[str]) -> HostArray:
        return self._guesser.least_costs(words) if self._guesser else np.zeros(len(words))

    def lexicon(self, weights: Weights) -> kernels.Lexicon:
        lm_weight = self.language.models_weight(weights) if self._guesser else 0.0
        return kernels.Lexicon(
            self._tree,
            self._outlook,
            self.is_closed,
            lm_weight,
            weights[WORDS],
            unknown_cost=lm_weight * self._unknown_guess + (weights[OOVS] if self._guesser else 0.0),
            byte_cost=lm_weight * self.alphabet.spelling.byte_cost,
            usual_bytes=float(self.alphabet.spelling.usual_bytes),
        )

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

        phrases, floats = [NO_WORDS] * len(words), np.zeros((2 + len(self.terms), len(words)))
        if self._hotwords.shares:
            steps = (self._hotwords.follow(history[0] or NO_WORDS, word) for history, word in questions)
            phrases[:], floats[-1], floats[0] = zip(*steps, strict=True)
        floats[2:-1] = [costs[name] for name in self.language.terms]
        floats[1] = np.einsum("t,tq->q", [weights.get(name, -1.0) for name in self.terms], floats[2:])
        return floats.T, list(zip(phrases, after, strict=True))
