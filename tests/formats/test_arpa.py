"""ARPA files as toolkits write them, against the backoff formula itself."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

from nnlm import InputError, Ngram

WORDS = ["a", "b", "é", "<unk>"]


def random_model(seed, order, share=0.4):
    """With n-grams whose context is not listed, and backoff weights that nothing can use."""
    random = np.random.default_rng(seed)
    longer = [
        words for n in range(2, order + 1) for words in itertools.product(["<s>", *WORDS, "</s>"], repeat=n)
    ]
    longer = [words for words in longer if "<s>" not in words[1:] and "</s>" not in words[:-1]]
    listed = [(word,) for word in ["<s>", "</s>", *WORDS]] + [
        words for words in longer if random.random() < share
    ]
    return {words: tuple(np.round(-random.random(2), 3).tolist()) for words in listed}


def arpa(model):
    orders = [[words for words in model if len(words) == n] for n in range(1, max(map(len, model)) + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(entries)}" for n, entries in enumerate(orders, 1))]
    for n, entries in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:", *(f"{model[w][0]}\t{' '.join(w)}\t{model[w][1]}" for w in entries)]
    return "\n".join([*lines, "", "\\end\\", ""])


def by_formula(model, order, sentence):
    def log_prob(words):
        return model[words][0] if words in model else model.get(words[:-1], (0, 0))[1] + log_prob(words[1:])

    words = "<s>", *sentence, "</s>"
    return [np.log(10) * log_prob(words[max(0, end - order) : end]) for end in range(2, len(words) + 1)]


VARIANTS = {
    "plain": lambda text: text,
    "spaces": lambda text: text.replace("\t", "  ").replace("\n", " \n"),
    "header": lambda text: f"Made by a toolkit\n\nngram 1=7 is no count here\n{text}",
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "capitals": lambda text: text.replace("data", "DATA").replace("grams", "GRAMS").replace("<unk>", "<UNK>"),
    "blank-rows": lambda text: text.replace("\n", "\n\n"),
    "no-blank-rows": lambda text: text.replace("\n\n", "\n").rstrip(),
    "wrong-counts": lambda text: text.replace("ngram 1=6", "ngram  1 = 5"),
}


def log_probs(ngram, sentences):
    return ngram.score_sentences([ngram.start()] * len(sentences), sentences).log_probs


def check(tmp_path, text, model, order):
    (tmp_path / "lm.arpa").write_bytes(text.encode())
    ngram, sentences = Ngram(tmp_path / "lm.arpa"), list(itertools.product(WORDS, repeat=3))
    expected = np.concatenate([by_formula(model, order, sentence) for sentence in sentences])
    assert log_probs(ngram, sentences) == pytest.approx(expected, abs=1e-5)
    assert ngram.symbols == {"a", "b", "é", "</s>"}


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_form_gives_the_formulas_probabilities(tmp_path, variant, order):
    model = random_model(order, order)
    check(tmp_path, VARIANTS[variant](arpa(model)), model, order)


@pytest.mark.parametrize("seed", range(5))
def test_a_heavily_pruned_model_is_read(tmp_path, seed):
    model = random_model(seed, 4, share=0.03)
    check(tmp_path, arpa(model), model, 4)


def test_unigrams_alone_and_a_model_without_a_start_are_read(tmp_path):
    unigrams = random_model(0, 1)
    check(tmp_path, arpa(unigrams), {words: (numbers[0], 0) for words, numbers in unigrams.items()}, 1)
    model = {words: numbers for words, numbers in random_model(0, 3).items() if "<s>" not in words}
    check(tmp_path, arpa(model), model, 3)


def test_a_kenlm_binary_gives_its_words():
    """KenLM's build_binary made it from `arpa` of the unigrams and bigrams of language_rig.py."""
    ngram = Ngram(Path(__file__).with_name("bigram.klm"))
    assert ngram.symbols == {"</s>", "a", "b", "c", "d", "é", "zebra", "UNK"} and not ngram.is_closed
    assert log_probs(ngram, [["a", "b"]]) == pytest.approx(np.log(10) * np.array([-0.2, -0.3, -0.4]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "truncated|is not a 2-gram"),
        (lambda text: text.replace("\\data\\", ""), r"no line \\data"),
        (lambda text: text.replace("\ta\t", "\tc\t"), "line \\d+: 'a' is not among the 1-grams"),
        (lambda text: text.replace("</s>", "end"), "no 1-gram </s>"),
        (lambda text: text.replace("\n-0.", "\n-0,", 1), "line 6: .* is not a 1-gram"),
        (lambda text: text.replace("\n-0.", "\n0.", 1), "line 6: .* is not a 1-gram"),
        (lambda text: text.replace("\tb\t", "\tb c\t"), "is not a 1-gram"),
        (lambda text: text.replace("2-grams", "1-grams"), "shorter ones first"),
        (lambda text: re.sub(r".*\t<s> \S+\t.*\n", "", text, count=1), r"has \d+ of its \d+ 2-grams"),
        (lambda text: text.replace("ngram 2=", "ngram 2=10000000"), "line 3: the file is too small"),
        (lambda text: text.replace("\tb\t", "\ta\t"), "'a' is listed twice"),
        (lambda text: text.replace("2-grams", "900-grams"), "over 16 words"),
        (lambda text: f"iARPA\n\n{text}", "IRSTLM's iARPA"),
        (lambda text: text + text, r"more follows \\end"),
    ],
)
def test_an_invalid_file_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "lm.arpa").write_text(damage(arpa(random_model(0, 2))), "utf-8")
    with pytest.raises(InputError, match=message):
        Ngram(tmp_path / "lm.arpa")
