"""`Model.evaluate` as Python callers see it: its options, its report, and sentences in memory."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, Reference, arpa
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, train

from nnlm import Cache, Dynamic, InputError, Ngram, load

pytestmark = pytest.mark.usefixtures("project")

LINES = ["a b", "", "<s> d  d\td a d </s>", "zebra a yak\n", "   ", "\ufeffa a d d é d d\r\n", "b c d é"]
SENTENCES = {"tokens": LINES}


@pytest.fixture
def model(trained):
    Path("held.txt").write_bytes("\n".join(LINES).encode())
    Path("lm.arpa").write_text(arpa(), "utf-8")
    return load("run", **CPU)


def test_sentences_get_the_probabilities_of_a_reference(model):
    sentences = ["a b", "d zebra a"]
    expected = sum(Reference().log_probs(each.split()).sum() for each in sentences)
    report = model.evaluate({"tokens": sentences})
    assert (report.log_prob, report.tokens, report.oov) == (approx(expected, rel=1e-5), 7, 1)
    assert model.evaluate({"tokens": "a b\nd zebra a"}) == model.evaluate({"tokens": np.array(sentences)})


@pytest.mark.parametrize("setting", ["data.units=words", "data.units=chars", "data.reverse=true"])
def test_sentences_are_read_as_the_lines_of_a_file(model, setting):
    train(setting, "output=other", max_steps=2)
    model = load("other", **CPU)
    assert model.evaluate(SENTENCES) == evaluate("other", "held.txt") | {"data": None}
    for found, expected in zip(model.predict(SENTENCES), model.predict("held.txt"), strict=True):
        assert np.array_equal(found, expected)
    found, expected = model.loss_and_gradient(SENTENCES), model.loss_and_gradient("held.txt")
    assert np.array_equal(found.parameters, expected.parameters)


@pytest.mark.parametrize(
    ("options", "flags", "fit"),
    [
        ({"ngram": "lm.arpa"}, ["--ngram=lm.arpa"], "ngram_fit"),
        ({"cache": 8}, ["--cache=8"], "cache_fit"),
        ({"dynamic_segment": 4}, ["--dynamic-segment=4"], "dynamic_fit"),
    ],
)
def test_python_fits_on_sentences_as_the_command_does_on_a_file(model, options, flags, fit):
    expected = evaluate("run", "test.txt", *flags, f"--{fit.replace('_', '-')}=held.txt")
    assert model.evaluate("test.txt", **options, **{fit: SENTENCES}) == expected


def test_options_override_those_of_an_object_and_leave_it_as_it_was(model):
    cache, dynamic, ngram = Cache(8, 0.3, 5), Dynamic(0.01, 0.1), Ngram("lm.arpa", 0.25)
    found = model.evaluate("held.txt", cache=cache, cache_weight=0.2, dynamic=dynamic, dynamic_decay=0)
    assert found == model.evaluate("held.txt", cache=Cache(8, 0.2, 5), dynamic=Dynamic(0.01, 0))
    assert (found["cache_weight"], found["dynamic_decay"]) == (0.2, 0)
    assert model.evaluate("held.txt", ngram=ngram, ngram_fit="held.txt")["ngram_weight"] != 0.25
    assert (cache.weight, dynamic.decay, ngram.weight) == (0.3, 0.1, 0.25)


@pytest.mark.parametrize("off", [None, False])
def test_dynamic_evaluation_can_be_switched_off_by_value(model, off):
    assert model.evaluate(ngram="lm.arpa", dynamic=off) == evaluate("run", "--ngram=lm.arpa")


def test_the_report_is_the_commands_dictionary_and_line(model):
    report, printed = model.evaluate("held.txt", cache=4), evaluate("run", "held.txt", "--cache=4")
    assert json.loads(json.dumps(report)) == printed == pickle.loads(pickle.dumps(report))
    assert f"{report.summary()}\n" == nnlm("eval", "run", "held.txt", "--cache=4", *ONE_CORE).stdout
    assert (report.perplexity, report.cache.cache_size) == (printed["perplexity"], 4)
    with pytest.raises(AttributeError, match="has no 'rmse'"):
        _ = report.rmse


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["a b", "c d"], {}, 'a b does not exist; .* give sentences as {"tokens"'),
        ("a " * 300, {}, "give sentences as"),
        ("held.txt", {"cache": 4, "cache_fit": ["a b"]}, "give sentences as"),
        ([], {}, "the list of data is empty"),
        ([["a", "b"]], {}, "give paths, or a dictionary"),
        (np.arange(3), {}, "give paths, or a dictionary"),
        ({"tokens": ["", "<s> </s>"]}, {}, "sentences is empty: it has no words"),
        ({"tokens": ["a b", "a \0"]}, {}, "sentences, line 2"),
        ({"tokens": iter(["a b"])}, {}, "give a list of sentences"),
        ({"tokens": ["a b"], "weights": np.ones(2)}, {}, "give 'tokens' alone"),
        (SENTENCES, {"cache": True}, "`cache` is True; give a whole number"),
        (SENTENCES, {"dynamic_rate": 0.1}, "`dynamic_rate` needs `dynamic=True`"),
        (SENTENCES, {"fold_case": True}, "`fold_case` are for transcripts"),
        (None, {"channel": 0}, "`channel=0` goes only with recordings"),
    ],
)
def test_a_mistake_is_explained_in_pythons_terms(model, data, options, message):
    with pytest.raises(InputError, match=message):
        model.evaluate(data, **options)


def test_a_line_break_within_a_sentence_separates_words_as_in_score(trained):
    model = load("run", device="cpu", threads=1)
    assert model.evaluate({"tokens": ["a b\nc"]})["log_prob"] == approx(model.score(["a b\nc"])[0])
