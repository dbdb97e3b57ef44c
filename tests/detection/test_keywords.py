"""Clips whose keyword is somewhere inside: `maxpool`."""

import numpy as np
import pytest
from language_rig import CPU
from pytest import approx
from runs import evaluate, refusal, train, train_arguments
from series import integers, noise, write_corpus
from speech import predict, predict_text, write_config

import nnlm

pytestmark = pytest.mark.usefixtures("project")

NAMES = ["up", "<none>", "down"]
LENGTHS = [9 + number % 14 for number in range(24)]
LABELS = np.arange(24) % 3
KEYS = [f"clip{number}" for number in range(24)]
BODY = "{type: fsmn, size: 8, order: 1}"


def write_clips(names=NAMES, **streams):
    """A keyword is one frame that stands out, in the column of its label. Returns where they are."""
    features, places = noise(0, 3, LENGTHS), [7 * number % length for number, length in enumerate(LENGTHS)]
    for frames, label, place in zip(features, LABELS, places, strict=True):
        frames[place, label] += 12 * (NAMES[label] != "<none>")
    write_corpus(
        "train.h5", KEYS, {"targets": names}, **{"features": features, "targets": LABELS[:, None]} | streams
    )
    return places


def test_a_model_learns_where_the_keywords_are_from_labels_of_clips():
    """So few clips can also be learned by heart, which some other seeds do."""
    places = write_clips()
    write_config(
        "maxpool, earliest: 0",
        "{type: memory, order: 3, init_decay: 1}, {type: linear, size: 16, activation: relu}",
    )
    train(
        "model.layers.2.init_std=0.02",
        "data.test=train.h5",
        batch_size=12,
        epochs=100,
        validate_epochs=100,
        optimizer="{learning_rate: 0.02}",
    )
    assert predict_text("train.h5") == {key: [NAMES[label]] for key, label in zip(KEYS, LABELS, strict=True)}
    for log_probs, label, place in zip(predict("train.h5"), LABELS, places, strict=True):
        fired = set(np.flatnonzero(log_probs.argmax(axis=1) != 1))
        assert fired <= set(range(place, place + 4)) and bool(fired) == (label != 1)


@pytest.mark.parametrize("negatives", ["worst", "all"])
def test_evaluation_is_by_clip_however_the_clips_are_cut(negatives):
    weights = [np.abs(each) for each in noise(1, 1, LENGTHS)]
    write_clips(weights=weights)
    write_config(f"maxpool, earliest: 11, weight: 0.5, negatives: {negatives}", BODY)
    train("data.normalize={features: mean-variance}", "model.layers.1.init_std=0.4", max_steps=1)
    losses, heard = [], []
    for log_probs, label, weight in zip(predict("train.h5"), LABELS, weights, strict=True):
        worst = log_probs[:, [other for other in (0, 2) if other != label]].max(axis=1).argmax()
        chosen = {worst: label if log_probs[worst, label] > log_probs[worst, 1] else 1}
        if label != 1:
            first = min(11, len(log_probs) - 1)
            chosen[first + log_probs[first:, label].argmax()] = label
        elif negatives == "all":
            chosen = dict.fromkeys(range(len(log_probs)), 1)
        losses += [-0.5 * weight[frame, 0] * log_probs[frame, target] for frame, target in chosen.items()]
        up, _, down = np.exp(log_probs).max(axis=0)
        heard.append(1 if max(up, down) <= 0.5 else 0 if up > down else 2)
    wrong = np.array(heard) != LABELS
    expected = {
        "targets": 24,
        "loss": np.mean(losses),
        "error_rate": 100 * wrong.mean(),
        "miss_rate": 100 * wrong[LABELS != 1].mean(),
        "false_alarm_rate": 100 * wrong[LABELS == 1].mean(),
    }
    assert 0 < expected["miss_rate"] < 100 and 0 < expected["false_alarm_rate"] < 100
    for options in [], ["--chunk-size=4", "--batch-size=3"]:
        report = evaluate("run", "train.h5", *options)
        assert {name: report[name] for name in expected} == approx(expected, rel=1e-5)
    assert nnlm.load("run", **CPU).loss_and_gradient("train.h5").loss == approx(expected["loss"], rel=1e-5)


def write_rises(path, seed, margin):
    """A keyword rises through four columns, and the other clips are long and have no order."""
    random, keywords, others = np.random.default_rng(seed), [], []
    for _ in range(48):
        keywords.append(np.pad(4 * np.eye(4), ((margin, margin), (0, 0))))
        others.append(4 * np.eye(4)[random.integers(4, size=12) // 2 * 2 + random.integers(2)])
    features = [each + random.normal(0, 0.3, each.shape) for each in keywords + others]
    write_corpus(
        path, None, {"targets": ["<none>", "rise"]}, features=features, targets=[[1]] * 48 + [[0]] * 48
    )


def test_clips_shorter_than_earliest_train_a_spotter_that_works_in_streams(monkeypatch):
    write_rises("train.h5", 0, margin=0), write_rises("streams.h5", 1, margin=30)
    write_config("maxpool, earliest: 8", "{type: dfsmn, size: 16, projection: 8, order: 4, lookahead: 2}")
    settings = {"batch_size": 48, "epochs": 25, "validate_epochs": 25, "optimizer": "{learning_rate: 0.02}"}
    train("model.layers.1.init_std=0.02", **settings)
    for data in "train.h5", "streams.h5":
        assert evaluate("run", data)["error_rate"] < 10
    # A spotter that has heard only the bare clips misses the others, and its own figures say so.
    monkeypatch.setattr("nnlm.training.step.short_clips", lambda graph, parts: None)
    train("model.layers.1.init_std=0.02", "output=bare", check_learning="false", **settings)
    on_bare_clips = nnlm.load("bare", **CPU).predict("train.h5")[:48]
    assert min(each[:, 1].max() for each in on_bare_clips) > np.log(0.5)
    for data in "train.h5", "streams.h5":
        assert evaluate("bare", data)["miss_rate"] > 50


def test_it_needs_a_label_a_clip_and_clips_without_a_keyword():
    write_config("maxpool", BODY)
    write_clips(["up", "other", "down"])
    assert "clips labelled <none>" in refusal(*train_arguments())
    write_clips(targets=integers(0, 0, 3, LENGTHS))
    assert "needs one label a clip" in refusal(*train_arguments())
