"""The model of unknown words' spelling, and how a recognizer's words become a model's."""

import math
from pathlib import Path

import numpy as np
import pytest
from language_rig import UNIGRAMS, arpa

import nnlm
from nnlm.lm.base import Tree
from nnlm.lm.open_vocabulary import OpenVocabulary, Recognizer
from nnlm.lm.spelling import Spelling, folded

pytestmark = pytest.mark.usefixtures("project")


def made_up_words(count, seed):
    """Of syllables, each one of four consonants and one of two vowels. After each, half of the words end."""
    random = np.random.default_rng(seed)
    return [
        "".join(random.choice(list("ktжф")) + random.choice(list("aя")) for _ in range(random.geometric(0.5)))
        for _ in range(count)
    ]


def test_spellings_sum_to_one_and_come_near_a_known_entropy():
    spelling, unseen = Spelling(made_up_words(4000, 0)), made_up_words(1000, 1)
    np.testing.assert_allclose(np.exp(-spelling.costs).sum(axis=1), 1, rtol=1e-5)
    true_cost = math.log(4 * 2 * 2) * np.mean(list(map(len, unseen))) / 2
    assert true_cost < np.mean(list(map(spelling.cost, unseen))) < 1.1 * true_cost
    assert spelling.cost("kkaa") > spelling.cost("kaka") + 5


@pytest.mark.parametrize("words", [[], ["a"], ["x" * 500], made_up_words(50, 2)])
def test_no_spelling_is_hopeless(words):
    assert 0 < Spelling(words).cost("今日é") < 10 * 7


def test_a_word_folds_as_its_letters_do():
    random, letters = np.random.default_rng(0), list("aZİ\u0131IΣ\u03c3ςßÉe\u0301한ᄒ\u2019'が")
    for _ in range(300):
        word = "".join(random.choice(letters, 4))
        assert folded(word) == "".join(map(folded, word))
    assert folded("ΟΔΟΣ") == folded("οδος") != folded("οδοι")


def opened(listed, **recognizer):
    Path("lm.arpa").write_text(arpa(UNIGRAMS | {word: (p, 0) for word, p in listed.items()}), "utf-8")
    return OpenVocabulary(nnlm.Ngram("lm.arpa"), Recognizer(**recognizer))


@pytest.mark.parametrize(
    ("heard", "scored"),
    [
        ("See him.", "see him"),
        ("“Him”—SEE… ?", "him see"),
        ("See-saw, Hymn!", "see saw hymn"),
        ("Don\u2019t U.S. u.s.", "don't u.s. u.s."),
        ("E\u0301 [noise] <unk> 3.5", "é [noise] <unk> 3.5"),
        ("打开See。", "打 开 see"),
    ],
)
def test_a_plain_model_takes_cased_and_punctuated_words(heard, scored):
    model = opened(dict.fromkeys(["see", "him", "don't", "u.s."], -2))
    assert model.clean(heard.split()) == scored.split()


def test_a_model_with_case_and_marks_keeps_them_and_lends_them():
    words = {"I": -1, "i": -4, "London": -2, "Bill": -3, "bill": -2, ",": -1}
    assert opened(words, words=["Bill", "a"]).clean(["Bill,", "i", "london."]) == ["Bill", ",", "i", "London"]
    assert opened(words, words=["a"]).clean(["bill", "i", "london"]) == ["bill", "I", "London"]
    assert opened(words, symbols="AB").clean(["BILL", "I", "LONDON"]) == ["bill", "I", "London"]


@pytest.mark.parametrize(("own", "share"), [(-99, 0.03), (-6, 0.03), (-1, 0.1)])
def test_unknown_words_together_get_at_least_their_usual_share(own, share):
    model = opened({"<unk>": own})
    (_, log_prob), _ = model.score(Tree([model.start()], [0, 1], ["c", "yak"]))
    assert math.exp(log_prob + model.spelling.cost("yak")) == pytest.approx(share, rel=1e-3)


def test_stray_capitals_in_a_model_do_not_capture_an_upper_case_recognizer():
    words = {f"w{number}": -6 for number in range(100)} | {"the": -1, "THE": -7}
    assert opened(words, symbols="THE").clean(["THE"]) == ["the"]


def test_sentencepieces_unknown_word_is_no_punctuation():
    assert opened({}).clean(["a", "\u2047", "?"]) == ["a", "<unk>"]
