import itertools
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, Reference, arpa
from pytest import approx
from runs import ONE_CORE, WORDS, evaluate, nnlm, refusal

from nnlm import Cache, load

pytestmark = pytest.mark.usefixtures("project")

LINES = ["a b", "d d d d a d d", "zebra a yak", "a a d d é d d", "b c d é", "d d"]


@pytest.fixture(autouse=True)
def held(trained):
    Path("held.txt").write_text("".join(f"{line}\n" for line in LINES), "utf-8")


def word_by_word(words, size, weight, sharpness):
    reference, total = Reference(), 0
    states, ids = reference.hidden(words), reference.ids([*words, "</s>"])
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    for now, neural in enumerate(np.exp(reference.log_probs(words))):
        votes = np.zeros(len(reference.words))
        for then in range(max(0, now - size), now):
            votes[ids[then]] += np.exp(sharpness * states[now] @ states[then])
        total += np.log((1 - weight) * neural + weight * votes[ids[now]] / votes.sum() if now else neural)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [3, 512])
@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_the_cache_is_reported_beside_the_plain_figures(mode, size, chunk):
    texts = LINES if mode == "unordered" else [" </s> ".join(LINES)]
    expected = sum(word_by_word(text.split(), size, 0.3, 5) for text in texts)
    options = "run", "held.txt", f"--mode={mode}", f"--chunk-size={chunk}"
    plain = evaluate(*options)
    assert evaluate(*options, f"--cache={size}", "--cache-weight=0.3", "--cache-sharpness=5") == plain | {
        "cache_size": size,
        "cache_weight": 0.3,
        "cache_sharpness": 5,
        "log_prob_with_cache": approx(expected, rel=1e-5),
        "perplexity_with_cache": approx(np.exp(-expected / plain["tokens"]), rel=1e-5),
    }


def test_the_fitted_cache_is_no_worse_than_a_grid():
    model, options = load("run", **CPU), ["run", "held.txt", "--mode=streamed", "--cache=8"]
    grid = [
        model.evaluate("held.txt", mode="streamed", cache=Cache(8, *point))["perplexity_with_cache"]
        for point in itertools.product([0, 0.1, 0.3, 0.5, 0.7], [0, 4, 10, 32])
    ]
    fitted = evaluate(*options, "--cache-fit=held.txt")
    assert fitted["perplexity_with_cache"] <= min(grid) < 0.9 * fitted["perplexity"]
    line = nnlm("eval", *options, "--cache-fit=held.txt", *ONE_CORE).stdout
    assert f"{fitted['perplexity_with_cache']:.2f} with a cache of 8" in line


def test_a_very_sharp_cache_stays_finite():
    Path("held.txt").write_text(" ".join(WORDS[1:] * 3), "utf-8")
    assert np.isfinite(
        evaluate("run", "held.txt", "--cache=9", "--cache-sharpness=1e6")["log_prob_with_cache"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cache-weight=0.5"], "--cache-weight needs --cache"),
        (["--cache=0"], "1 or more"),
        (["--cache=100001"], "from 1 to"),
        (["--cache=9", "--cache-weight=1"], "below 1"),
        (["--cache=9", "--cache-sharpness=-1"], "from 0 to"),
        (
            ["--cache=9", "--cache-weight=0.5", "--cache-fit=held.txt"],
            "--cache-fit and --cache-weight cannot be combined",
        ),
        (["--cache=9", "--ngram=lm.arpa"], "give one of them"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    assert message in refusal("eval", "run", "held.txt", *options)
