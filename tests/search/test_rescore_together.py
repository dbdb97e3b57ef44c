"""Rescoring with several models, and with the context of a recording."""

import math
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from language_rig import Opened
from runs import ONE_CORE, nnlm, refusal, report, train

from nnlm.api.model import load
from nnlm.formats.nbest_files import read_nbest
from nnlm.search import nbest

pytestmark = pytest.mark.usefixtures("project")

RESCORE = ["rescore", "run", "lists", *ONE_CORE]
RECORDINGS = [[f"{name}-{n}" for n in range(count)] for name, count in {"x-1": 12, "y": 1, "z": 7}.items()]


def write_lists(lists, folder="lists", **files):
    Path(folder).mkdir(exist_ok=True)
    rows = [(f"{key}-{k}", *each) for key in lists for k, each in enumerate(lists[key], 1)]
    files["text"] = "".join(f"{key} {' '.join(words)}\n" for key, words, _ in rows)
    files["ac_cost"] = "".join(f"{key} {cost}\n" for key, _, cost in rows)
    for name, text in files.items():
        Path(folder, name).write_text(text, "utf-8")


def random_lists(seed):
    random = np.random.default_rng(seed)

    def sentence():
        return random.choice(["a", "b", "c", "é", "yy", "zz"], random.integers(5)).tolist()

    keys = [key for recording in RECORDINGS for key in recording]
    lists = {key: [(sentence(), random.uniform(0, 9)) for _ in range(random.integers(1, 9))] for key in keys}
    write_lists(lists, ref="".join(f"{key} {' '.join(sentence())}\n" for key in keys))
    return lists


def chosen(*options):
    nnlm(*RESCORE, "-o", "best", *options)
    return {key: words for key, *words in map(str.split, Path("best").read_text("utf-8").splitlines())}


def test_each_model_counts_with_its_weight(trained):
    train("output=back", "data.reverse=true", epochs=1)
    train("output=chars", "data.units=chars", epochs=1)
    lists, weights = random_lists(0), {"run": 0.2, "back": 0.9, "chars": 0.1}
    models = {name: load(name, device="cpu", threads=1) for name in weights}

    opened = Opened.network()

    def total(hypothesis):
        words, cost = hypothesis
        scores = {name: opened.total(models[name], words) for name in ("run", "back")}
        scores["chars"] = models["chars"].score([" ".join(words)])[0]
        return cost - sum(weights[name] * scores[name] for name in weights)

    found = chosen("--lm-weight=0.2", "--also=back", "--also=chars", "--also-weight=0.9", "--also-weight=0.1")
    assert found == {key: min(each, key=total)[0] for key, each in lists.items()}
    assert found != chosen("--lm-weight=0.2")


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "at_once"), [("streamed", 2000), ("streamed", 16), ("unordered", 2000)])
def test_context_is_the_hypotheses_chosen_so_far(project, monkeypatch, mode, at_once):
    """Against a model that reads the whole history anew for each hypothesis."""
    monkeypatch.setattr(nbest, "_HYPOTHESES_AT_ONCE", at_once)
    train(mode=mode, epochs=1)
    model = load("run", device="cpu", threads=1)
    model.parameters = np.random.default_rng(0).normal(0, 0.7, len(model.parameters))  # so history matters
    model.save("run/best.h5")
    lines = Path("train.txt").read_text("utf-8").splitlines()
    counts = Counter(word for line in lines if line for word in [*line.split(), "</s>"])
    lists, expected, alone, opened = random_lists(1), {}, {}, Opened.network()

    def lm_cost(history, words):
        ids = [model.vocabulary.index(w if w in counts else "<unk>") for w in [*history, *words, "</s>"]]
        state, costs = None, []
        for symbol, target in pairwise(ids):
            log_probs, (state,) = model.step_many([symbol], [state])
            costs.append(-log_probs[0, target])
        return -opened(words, -np.array(costs[len(history) - 1 :])).sum()

    def total(said, words, cost, carried):
        history = ["</s>", *(word for each in said for word in [*each, "</s>"] if carried)]
        for before, word in pairwise([None, *words]):
            hits = any(word in each for each in said) + any((before, word) in pairwise(each) for each in said)
            cost -= 2 * math.log(1 + hits * counts.total() / 1000 / (counts[word] + 0.5))
        return cost + 0.8 * lm_cost(history, words) - 3 * len(words)

    for found, carried in (expected, mode == "streamed"), (alone, False):
        for recording in RECORDINGS:
            said = []
            for key in recording:
                found[key] = min(lists[key], key=lambda each: total(said, *each, carried))[0]
                said.append(found[key])
    options = ["--context", "--lm-weight=0.8", "--word-penalty=-3", "--oov-penalty=0"]
    assert chosen(*options, "--cache-weight=2") == expected != chosen(*options, "--cache-weight=0")
    assert (expected != alone) == (mode == "streamed")
    Path("lists/ref").unlink()
    assert chosen(*options, "--cache-weight=2") == expected


def test_a_name_is_taken_from_earlier_in_its_own_recording_only(trained):
    doubtful = [(["yy"], 0), (["zz"], 0.1)]
    write_lists({"r-9": [(["zz"], 0)], "r-10": doubtful, "r-8": [(["a"], 0), (["yy"], 99)], "s-11": doubtful})
    assert chosen("--context") == {"r-8": ["a"], "r-9": ["zz"], "r-10": ["zz"], "s-11": ["yy"]}
    Path("lists/segments").write_bytes(
        b"\xef\xbb\xbfr-10 one 0 1\r\n\r\nr-9\tone\t9.5\t10\r\n"
        b"s-11 two 0 1\r\nr-8 two 10 -1\r\nmore two 3 4\r\n"
    )
    assert chosen("--context")["r-10"] == ["yy"]
    assert report(*RESCORE, "--context", "-o", "best")["recordings"] == 2


@pytest.mark.parametrize(
    "recordings",
    [
        [["116-288045-0009", "116-288045-0010"], ["116-288046-0000", "116-288046-0001"]],
        [["sw02001-A_000098-001156", "sw02001-A_001980-002131"], ["sw02001-B_000500-000700", "sw02001-B_9"]],
        [["AlGore_2009-0001304-0002346", "AlGore_2009-0002346-0003107"]],
        [["talk.2", "talk.10", "talk.11", "talk.12"], ["talk"]],
    ],
)
def test_ids_tell_the_recording_and_the_order(recordings):
    write_lists({key: [([], 0)] for each in recordings for key in each[::-1]})
    found = read_nbest(Path("lists"), in_context=True).recordings
    assert sorted(map(sorted, found)) == sorted(map(sorted, recordings))
    assert recordings[0] in found


@pytest.mark.parametrize(("subtracted", "cache"), [(0.25, 0.75), (2, 0)])
def test_the_untuned_cache_has_the_models_weight_but_no_negative_one(trained, subtracted, cache):
    write_lists({"r-1": [(["a"], 0)]})
    options = "--context", "--lm-weight=1", "--also=run", f"--also-weight={-subtracted}"
    assert report(*RESCORE, *options)["cache_weight"] == cache


def test_ids_that_tell_nothing_get_a_warning(trained):
    write_lists({key: [(["a"], 0)] for key in ("u1", "u2", "u3")})
    assert "'segments'" in nnlm(*RESCORE, "--context").stderr


@pytest.mark.parametrize("options", [["--also=back"], ["--context"], ["--also=back", "--context"]])
def test_tuned_weights_are_printed_as_options_that_repeat_the_result(trained, options):
    train("output=back", "data.reverse=true", mode="streamed", epochs=1)
    random_lists(2)
    weights, *lines = nnlm(*RESCORE, *options, "--tune=lists", "--oov-penalty=0.123").stdout.splitlines()
    assert "--oov-penalty 0.123" in weights
    assert lines[1] == lines[3]
    assert nnlm(*RESCORE, *options, *weights.split()[1:]).stdout.splitlines() == [weights, *lines[2:]]


@pytest.mark.parametrize(
    ("segments", "options", "message"),
    [
        ("", ["--also=run", "--also-weight=1", "--also-weight=1"], "1 --also, but 2 --also-weight"),
        ("", ["--cache-weight=1"], "--cache-weight needs --context"),
        ("", ["--also=absent"], "absent"),
        ("v r 0 1\n", ["--context"], "'u' is not in lists/segments"),
        ("u r 0,5 1\n", ["--context"], "segments, line 1: the key has 'r 0,5 1'"),
        ("u r nan 1\n", ["--context"], "segments, line 1"),
        ("u r\n", ["--context"], "segments, line 1"),
    ],
)
def test_bad_input_is_named(trained, segments, options, message):
    write_lists({"u": [(["a"], 0)]}, segments=segments)
    assert message in refusal(*RESCORE, "--lm-weight=1", "-o", "best", *options)
