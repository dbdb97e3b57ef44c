"""What a field's declaration gives a Python call: its checks and its signature."""

import importlib
import inspect
import pydoc
import re
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest

import nnlm
from nnlm.errors import InputError
from nnlm.requests.inference import EvaluateRequest, EventOptions
from nnlm.requests.searching import BeamOptions, RescoreRequest, TuneRequest


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"beam": None}, "`beam` is None; give a whole number from 1 to 10,000"),
        ({"beam": 32.0}, "`beam` is 32.0; give a whole number"),
        ({"beam": True}, "`beam` is True; give a whole number"),
        ({"margin": np.True_}, "`margin` is True; give a finite number"),
        ({"margin": float("inf")}, "`margin` is inf; give a finite number of 1e-09 or more"),
        ({"threads": 0}, "`threads` is 0; give a whole number of 1 or more"),
        ({"context": None}, "`context` is None; give True or False"),
        ({"context": "no"}, "`context` is 'no'; give True or False"),
        ({"blank": 0}, "`blank` is 0; give text"),
        ({"also": "run"}, "`also` is 'run'; give a list"),
        ({"also": [None]}, "`also` is None; give a path"),
        ({"also_weight": 0}, "`also_weight` is 0; give a list"),
        ({"also_weight": [1, "2"]}, "`also_weight` is '2'; give a finite number"),
        ({"words": 3}, "`words` is 3; give a path or a list"),
        ({"cache_weight": 0}, "`cache_weight` needs `context`"),
    ],
)
def test_a_wrong_value_is_refused(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        BeamOptions(**given)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnlm.plot([]), "`runs` is an empty list; give at least one"),
        (lambda: nnlm.prepare_table([], output="a.h5"), "`inputs` is an empty list; give at least one"),
        (lambda: RescoreRequest(None), "`lists` is None; give a path"),
        (lambda: RescoreRequest("lists", merge=0), "`merge` is 0; give a whole number"),
        (lambda: EvaluateRequest(mode=""), "`mode` is ''; give one of: unordered, streamed"),
        (lambda: EvaluateRequest(cache=True), "`cache` is True; give a whole number"),
        (lambda: EventOptions(threshold=True), "`threshold` is True; give a number from 0 to 1"),
        (lambda: TuneRequest({}, {}, hold=["beam"]), "`hold` is 'beam'; give one of: lm_weight"),
    ],
)
def test_an_empty_value_or_one_of_another_kind_is_checked_too(make, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make()


def test_numpys_scalars_become_pythons():
    options = BeamOptions(beam=np.uint8(200), margin=np.float32(0.5), probabilities=np.True_)
    values = options.beam, options.margin, options.probabilities
    assert [(type(value), value) for value in values] == [(int, 200), (float, 0.5), (bool, True)]


def test_a_request_cannot_be_changed_once_it_is_checked():
    with pytest.raises(FrozenInstanceError):
        BeamOptions().beam = 0


def test_a_call_shows_its_keywords():
    parameters = inspect.signature(nnlm.prepare_audio).parameters
    assert [name for name, each in parameters.items() if each.default is each.empty] == ["inputs", "output"]
    assert [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY] == ["inputs"]
    assert "mel_bins: int = 40" in pydoc.plain(pydoc.render_doc(nnlm.prepare_audio))
    assert "max_histories: int = 30" in pydoc.plain(pydoc.render_doc(nnlm.Model.rescore))


def test_none_stands_for_an_empty_list():
    assert RescoreRequest("lists", also=None, ignore=None) == RescoreRequest("lists")


def test_a_program_finds_the_names_that_an_editor_does():
    imported = re.findall(r"from (nnlm\S+) import (\w+) as", Path(nnlm.__file__).read_text("utf-8"))
    assert sorted(name for _, name in imported) == sorted(nnlm.__all__)
    for module, name in imported:
        assert getattr(nnlm, name) is getattr(importlib.import_module(module), name)


def test_help_describes_the_keywords():
    assert "beam: Hypotheses kept." in nnlm.decode.__doc__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nnlm.load("run", threads="1"), "`threads` is '1'"),
        (lambda: nnlm.load("run").score([["a", "b"]]), "each sentence as one string"),
        (lambda: nnlm.prepare_table("t.csv", output="t.h5", features={"x", "y"}), "has no order"),
    ],
)
def test_other_wrong_arguments_are_named(trained, call, message):
    with pytest.raises(nnlm.InputError, match=message):
        call()
