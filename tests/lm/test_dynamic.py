import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, arpa
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal, snapshot, train
from series import LINEAR, STILL, write_series

from nnlm import Dynamic, InputError, load

pytestmark = pytest.mark.usefixtures("project")

# The chain that the model was trained on never takes these steps.
TEXT = "d c b a\nd c zebra b a\n" * 20
FIELDS = {"dynamic_rate", "dynamic_decay", "dynamic_segment", "log_prob_dynamic", "perplexity_dynamic"}


@pytest.fixture(autouse=True)
def held(trained):
    Path("held.txt").write_text(TEXT)


def test_it_is_reported_beside_the_other_figures_and_changes_no_file():
    options, before = ["run", "held.txt", "--cache=8"], snapshot()
    plain, both = evaluate(*options), evaluate(*options, "--dynamic")
    assert both.keys() - plain.keys() == FIELDS and both.items() >= plain.items()
    assert both["perplexity_dynamic"] == approx(math.exp(-both["log_prob_dynamic"] / both["tokens"]))
    assert both["perplexity_dynamic"] < both["perplexity"]
    other = evaluate("run", "held.txt", "--dynamic", "--batch-size=3", "--chunk-size=2")
    assert other["log_prob_dynamic"] == both["log_prob_dynamic"]
    line = nnlm("eval", *options, "--dynamic", *ONE_CORE).stdout
    assert f"; {both['perplexity_dynamic']:.2f} with dynamic evaluation" in line
    assert snapshot() == before


def test_a_loaded_model_keeps_its_weights():
    model = load("run", **CPU)
    weights, first = model.parameters, model.evaluate("held.txt", dynamic=Dynamic(0.01))
    model.fit_dynamic(Dynamic(), "held.txt")
    assert np.array_equal(model.parameters, weights)
    assert model.evaluate("held.txt", dynamic=Dynamic(0.01)) == first


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
@pytest.mark.parametrize("still", ["--dynamic-rate=0", "--dynamic-segment=1000"])
def test_without_a_step_it_is_the_plain_figure(mode, still):
    found = evaluate("run", "held.txt", "--dynamic", still, f"--mode={mode}", "--oov-penalty=2")
    assert found["oov"] and found["log_prob_dynamic"] == approx(found["log_prob"], rel=1e-5)


@pytest.mark.parametrize("setting", ["data.units=chars", "data.reverse=true"])
def test_the_text_is_read_as_the_model_reads_it(setting):
    train(setting, "output=other", max_steps=10)
    still, moved = (evaluate("other", "held.txt", "--dynamic", f"--dynamic-rate={x}") for x in (0, 0.001))
    assert still["perplexity_dynamic"] == approx(still["perplexity"], rel=1e-5)
    assert moved["perplexity_dynamic"] < still["perplexity"]
    if "chars" in setting:
        assert moved["perplexity_per_word_dynamic"] == approx(
            math.exp(-moved["log_prob_dynamic"] / moved["words"])
        )


def test_the_fitted_options_can_be_reused_and_are_about_the_best_of_a_grid():
    fitting = nnlm("eval", "run", "held.txt", "--dynamic-fit=held.txt", "--json", *ONE_CORE)
    fitted, model = json.loads(fitting.stdout), load("run", **CPU)
    assert evaluate("run", "held.txt", *re.search("fitted: (.*)", fitting.stderr)[1].split()) == fitted
    grid = [
        model.evaluate("held.txt", dynamic=Dynamic(*point))["perplexity_dynamic"]
        for point in itertools.product([1e-4, 1e-3, 1e-2], [0, 1e-2])
    ]
    assert fitted["perplexity_dynamic"] <= 1.01 * min(grid) < 0.5 * fitted["perplexity"]


def test_fitting_reads_only_the_start_of_a_long_text(monkeypatch):
    monkeypatch.setattr("nnlm.lm.dynamic.FIT_TOKENS", 200)
    Path("long.txt").write_text(TEXT + Path("valid.txt").read_text("utf-8"), "utf-8")
    first, second = (evaluate("run", "held.txt", f"--dynamic-fit={name}.txt") for name in ("held", "long"))
    assert first == second


@pytest.mark.parametrize("options", [["--dynamic-fit=held.txt"], ["--cache=5", "--cache-fit=held.txt"]])
def test_a_missing_text_is_named_before_anything_is_fitted(options):
    logged = nnlm("eval", "run", "missing.txt", *options, *ONE_CORE, code=2).stderr
    assert logged.splitlines() == [
        "device: cpu, 1 thread",
        "nnlm: error: missing.txt does not exist; check the path",
    ]


def test_divergence_is_reported():
    model = load("run", **CPU)
    model.parameters = 1e15 * model.parameters
    model.save("huge.h5")
    result = nnlm("eval", "huge.h5", "held.txt", "--dynamic", "--json", *ONE_CORE, code=1)
    assert not result.stdout and "lower --dynamic-rate" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dynamic-rate=0.1"], "--dynamic-rate needs --dynamic"),
        (["--dynamic", "--dynamic-rate=2"], "from 0 to 1"),
        (["--dynamic", "--dynamic-decay=1.5"], "from 0 to 1"),
        (["--dynamic", "--dynamic-segment=0"], "1 or more"),
        (["--dynamic", "--dynamic-segment=1001"], "from 1 to"),
        (
            ["--dynamic-decay=0", "--dynamic-fit=held.txt"],
            "--dynamic-fit and --dynamic-decay cannot be combined",
        ),
        (["--dynamic-fit=held.txt", "--ngram=lm.arpa"], "give one of them"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    assert message in refusal("eval", "run", "held.txt", *options)


@pytest.mark.parametrize("settings", [{"rate": math.nan}, {"segment": 2.0}])
def test_python_refuses_bad_settings(settings):
    with pytest.raises(InputError, match="the dynamic"):
        Dynamic(**settings)


def test_only_a_language_model_is_taken():
    write_series(LINEAR)
    train("output=series", **STILL)
    assert "needs a language model" in refusal("eval", "series", "train.h5", "--dynamic")
