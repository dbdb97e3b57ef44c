import gzip
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from language_rig import BIGRAMS, CPU, UNIGRAMS, Reference, arpa, score, scores
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal, train

from nnlm import InputError, Ngram, load

pytestmark = pytest.mark.usefixtures("project")

LINES = ["a b", "zebra a yak", "d <unk> é", "a b c d é", "b c d é", "a a"]
TEXT = "".join(f"{line}\n" for line in LINES)
WORDS = [word for line in LINES for word in [*line.split(), "</s>"]]
# The network's <unk> stands for "zebra", "UNK" and all words that neither model knows.
SHARES = np.where(np.isin(WORDS, ["zebra", "yak", "<unk>"]), 1 / 3, 1)


def counted(lines):
    found = []
    for line in lines:
        words = ["<s>", *(word if word in UNIGRAMS else "<unk>" for word in line.split()), "</s>"]
        for before, word in pairwise(words):
            found.append(10 ** BIGRAMS.get(f"{before} {word}", UNIGRAMS[before][1] + UNIGRAMS[word][0]))
    return np.array(found)


@pytest.fixture
def neural(trained):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("held.txt").write_text(TEXT + "\n", "utf-8")
    reference = Reference()
    return np.exp(np.concatenate([reference.log_probs(line.split()) for line in LINES])) * SHARES


@pytest.mark.parametrize("weight", [None, 0, 0.2, 1])
def test_probabilities_are_mixed_token_by_token(neural, weight):
    options, share = ([], 0.5) if weight is None else ([f"--ngram-weight={weight}"], weight)
    expected = np.log(share * counted(LINES) + (1 - share) * neural)
    assert scores(TEXT, "--ngram=lm.arpa", "--per-token", *options) == approx(expected, abs=1e-5)


def test_an_empty_line_and_the_penalty_are_mixed_too(neural):
    ngram = Ngram("lm.arpa", weight=1)
    expected = [np.log(counted([""]).prod()), np.log(counted(["zebra"]).prod()) - 2]
    assert load("run", **CPU).score(["", "zebra"], ngram=ngram, oov_penalty=2) == approx(expected)


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_eval_mixes_in_either_mode(neural, mode):
    words = WORDS
    if mode == "streamed":
        neural = np.exp(Reference().log_probs(words[:-1])) * SHARES
    mixed, known = np.log(0.3 * counted(LINES) + 0.7 * neural), ~np.isin(words, ["zebra", "yak"])
    options = ["held.txt", "--ngram=lm.arpa", "--ngram-weight=0.3", f"--mode={mode}", "--chunk-size=3"]
    expected = {
        "sequences": len(LINES),
        "tokens": len(words),
        "oov": 2,
        "log_prob": mixed.sum(),
        "perplexity": np.exp(-mixed.mean()),
        "perplexity_without_oov": np.exp(-mixed[known].mean()),
        "ngram_weight": 0.3,
        "perplexity_neural": np.exp(-np.log(neural).mean()),
        "perplexity_ngram": np.exp(-np.log(counted(LINES)).mean()),
        "ngram_left_out": 0,
    }
    found = evaluate("run", *options)
    assert (found.pop("data"), found.pop("mode")) == ("held.txt", mode)
    assert found == approx(expected, rel=1e-5)
    assert f"n-gram {expected['perplexity_ngram']:.2f}" in nnlm("eval", "run", *options, *ONE_CORE).stdout


def test_the_fitted_weight_is_the_best_on_a_grid(neural):
    grid = np.linspace(0, 1, 1001)[:, None]
    best = grid[np.log(grid * counted(LINES) + (1 - grid) * neural).sum(1).argmax(), 0]
    assert 0.1 < best < 0.9
    options = ["--ngram=lm.arpa", "--ngram-fit=held.txt"]
    assert evaluate("run", *options)["ngram_weight"] == approx(best, abs=1e-3)
    assert scores(TEXT, *options) == approx(scores(TEXT, options[0], f"--ngram-weight={best}"), abs=1e-2)


def test_only_a_literal_unk_is_respelled(neural):
    found = scores("<unk> yak\n", "--ngram=lm.arpa", "--ngram-weight=1", "--ngram-unk=UNK", "--per-token")
    assert found == approx(np.log(counted(["UNK yak"])), abs=1e-5)


def test_an_impossible_word_gets_a_finite_score(neural):
    Path("lm.arpa").write_text(arpa(UNIGRAMS | {"d": (-np.inf, 0)}), "utf-8")
    assert scores("d\n", "--ngram=lm.arpa", "--ngram-weight=1") == approx([-99.7 * np.log(10)])


def test_a_compressed_arpa_file_from_windows_is_read(neural):
    Path("lm.arpa.gz").write_bytes(gzip.compress(arpa().replace("\n", "\r\n").encode()))
    assert score(TEXT, "--ngram=lm.arpa.gz").stdout == score(TEXT, "--ngram=lm.arpa").stdout


def test_an_ngram_of_other_words_is_warned_of(neural, capfd):
    assert "warning" not in score("a\n", "--ngram=lm.arpa").stderr
    Path("lm.arpa").write_text(arpa({word: UNIGRAMS[word] for word in ("<s>", "</s>", "a", "b", "zebra")}))
    log = score("a\n", "--ngram=lm.arpa").stderr
    assert "warning: lm.arpa has no <unk>" in log
    assert "of the network's training text" in log
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("respelled", [r"\1\1", "\u2581\\1", lambda word: word[0].upper()])
def test_an_ngram_in_other_units_or_case_is_refused(neural, respelled):
    Path("lm.arpa").write_text(re.sub(r"(?<=\s)([abcdé])(?=\s)", respelled, arpa()), "utf-8")
    assert "another letter case or other units" in refusal("score", "run", "--ngram=lm.arpa", *ONE_CORE)
    with pytest.raises(InputError, match="another letter case"):
        load("run", **CPU).score(["a"], ngram=Ngram("lm.arpa"))


def test_an_ngram_of_letters_is_not_mixed_with_a_network_of_words(neural):
    Path("train.txt").write_text("a bad cab dab ad\n" * 50)
    train("output=words", max_steps=1)
    Path("lm.arpa").write_text(arpa().replace("zebra", "z").replace("UNK", "u"), "utf-8")
    assert "whose units are words" in refusal("score", "words", "--ngram=lm.arpa", *ONE_CORE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ngram-weight=0.5"], "needs --ngram"),
        (["--ngram=lm.arpa", "--ngram-weight=0.5", "--ngram-fit=held.txt"], "cannot be combined"),
        (["--ngram=lm.arpa", "--ngram-weight=1.5"], "from 0 to 1"),
    ],
)
def test_options_that_make_no_sense_are_refused(neural, options, message):
    assert message in refusal("score", "run", "test.txt", *options)


def unigram_arpa(probabilities):
    lines = [f"{np.log10(p)}\t{word}" for word, p in probabilities.items()]
    return "\n".join(["\\data\\", f"ngram 1={len(lines)}", "", "\\1-grams:", *lines, "", "\\end\\", ""])


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture_sums_to_one_whatever_the_vocabularies(trained, seed):
    random, pool = np.random.default_rng(seed), ["a", "b", "c", "d", "é", "yak", "zebra", "gnu"]
    words = ["</s>", *random.choice(pool, random.integers(len(pool)), replace=False), *["<unk>"][: seed % 3]]
    Path("lm.arpa").write_text(
        unigram_arpa(dict(zip(words, random.dirichlet([1] * len(words)), strict=True))), "utf-8"
    )
    everything = {"a", "b", "c", "d", "é", "neither-knows-this", *words} - {"<unk>"}
    lines = "".join(f"a yak {word}\n" for word in everything)
    for weight in 0, 0.4, 1:
        printed = score(lines, "--ngram=lm.arpa", f"--ngram-weight={weight}", "--per-token").stdout
        assert sum(np.exp(float(line.split()[2])) for line in printed.splitlines()) == approx(1, abs=1e-5)


def test_an_ngram_that_knows_none_of_the_words_does_no_better_than_guessing(trained):
    Path("lm.arpa").write_text(unigram_arpa({"</s>": 0.1, "the": 0.1, "<unk>": 0.8}))
    Path("held.txt").write_text("a c b é d\n", "utf-8")
    found = evaluate("run", "held.txt", "--ngram=lm.arpa", "--ngram-fit=held.txt")
    assert found["perplexity_ngram"] == approx(((0.8 / 6) ** 5 * 0.1) ** (-1 / 6), rel=1e-5)
    assert found["perplexity"] > 5


def test_an_ngram_without_unk_is_measured_on_the_words_that_it_has(trained):
    Path("lm.arpa").write_text(unigram_arpa({"</s>": 0.2, "a": 0.8}))
    Path("held.txt").write_text("a b yak\n")
    options = ["eval", "run", "held.txt", "--ngram=lm.arpa", *ONE_CORE]
    neural = np.exp(Reference().log_probs(["a", "b", "yak"]))
    found = evaluate(*options[1:4])
    assert found["log_prob"] == approx(np.log((neural + np.array([0.8, 0, 0, 0.2])) / 2).sum(), rel=1e-5)
    assert (found["perplexity_ngram"], found["ngram_left_out"]) == (approx(2.5), 2)
    result = nnlm(*options)
    assert "without 2 tokens that it cannot score" in result.stdout and "has no <unk>" in result.stderr
    assert "give a weight below 1" in nnlm(*options, "--ngram-weight=1", code=2).stderr


@pytest.mark.parametrize("partner", [[], ["--ngram=lm.arpa"], ["--cache=5"]])
def test_eval_takes_the_penalty_off_oovs_as_score_does(neural, partner):
    plain, found = (evaluate("run", "held.txt", f"--oov-penalty={x}", *partner) for x in (0, 7))
    assert found["log_prob"] == approx(plain["log_prob"] - 2 * 7)
    assert found["perplexity"] == approx(np.exp(-found["log_prob"] / len(WORDS)))
    assert found["perplexity_without_oov"] == plain["perplexity_without_oov"]
    if "log_prob_with_cache" in found:
        assert found["log_prob_with_cache"] == approx(plain["log_prob_with_cache"] - 2 * 7)
    else:
        assert found["log_prob"] == approx(scores(TEXT, "--oov-penalty=7", *partner).sum(), rel=1e-5)
