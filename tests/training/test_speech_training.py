"""Acoustic models from the command line: framing, latency, figures and resuming."""

import itertools

import numpy as np
import pytest
import torch
from edit_distance import distance
from pytest import approx
from runs import ONE_CORE, bits, evaluate, nnlm, refusal, report, train, train_arguments
from scipy.special import log_softmax
from series import integers, write_corpus
from speech import (
    BLSTM,
    DFSMN,
    FRAMING,
    KEYS,
    LENGTHS,
    SUBSAMPLE,
    assert_same,
    predict,
    predict_text,
    simulate_dfsmn,
    write_config,
    write_utterances,
)

from nnlm import build

pytestmark = pytest.mark.usefixtures("project")

SUBSAMPLED = [-(-length // SUBSAMPLE) for length in LENGTHS]
CUTS = (), ("--batch-size", 1, "--chunk-size", 1), ("--batch-size", 4, "--chunk-size", 3)
LETTERS = ["<space>", "a", "b"]
TRANSCRIPTS = ["abb a", "aa", "b ab a", "", "a", "ab"]  # the second is too long for its two frames


def spelled(transcripts, letters=LETTERS):
    return [np.int32([letters.index(c.strip() or "<space>") for c in text]) for text in transcripts]


def ctc_losses(log_probs, transcripts):
    return np.array(
        [
            torch.nn.functional.ctc_loss(
                torch.tensor(own), torch.tensor(labels + 1), [len(own)], [len(labels)], reduction="sum"
            )
            for own, labels in zip(log_probs, spelled(transcripts), strict=True)
        ]
    )


def save_identity_model(output, features):
    """Its logits are its four features. Returns the log-posteriors."""
    write_config(output, "{type: dropout}")
    model = build("config.yaml", ["data.normalize=none"], device="cpu", threads=1)
    model.parameters = np.r_[np.eye(4).ravel(), np.zeros(4)]
    model.save("run")
    return [log_softmax(frames, axis=1) for frames in features]


@pytest.mark.parametrize("given", ["every frame", "subsampled"])
def test_frame_labels_follow_splicing_and_subsampling(given):
    targets = integers(1, -1, 4, LENGTHS)
    kept = [labels[::SUBSAMPLE] for labels in targets]
    features = write_utterances(kept if given == "subsampled" else targets)
    write_config()
    train(*FRAMING)
    expected = simulate_dfsmn(features)
    assert_same(predict("train.h5"), expected)
    assert predict_text("train.h5", "--chunk-size", 2) == {
        key: list(map(str, own.argmax(1))) for key, own in zip(KEYS, expected, strict=True)
    }
    labels = np.concatenate(kept)
    log_probs, labels = np.concatenate(expected)[labels >= 0], labels[labels >= 0]
    accuracy, loss = 100 * np.mean(log_probs.argmax(1) == labels), -np.choose(labels, log_probs.T).mean()
    for cut in CUTS:
        found = evaluate("run", "train.h5", *cut)
        assert [found[key] for key in ("targets", "accuracy", "error_rate", "loss")] == approx(
            [len(labels), accuracy, 100 - accuracy, loss], rel=1e-5
        )


def test_an_utterance_gets_the_label_of_highest_mean_log_posterior():
    names = list("wxyz")
    expected = save_identity_model("softmax", write_utterances(np.arange(6)[:, None] % 4, names, width=4))
    best = np.array([own.mean(0).argmax() for own in expected])
    assert (best != [np.exp(own).mean(0).argmax() for own in expected]).any()
    assert predict_text("train.h5", "--chunk-size", 2) == {
        key: [names[label]] for key, label in zip(KEYS, best, strict=True)
    }
    write_utterances(np.r_[best[:3], (best[3:5] + 1) % 4, -1][:, None], names, "test.h5", 4)
    for cut in CUTS:
        found = evaluate("run", "test.h5", *cut)
        assert (found["targets"], found["accuracy"], found["error_rate"]) == (5, 60, 40)


def test_ctc_error_rates_count_every_utterance_and_its_loss_only_those_it_can():
    expected = save_identity_model("ctc", write_utterances(spelled(TRANSCRIPTS), LETTERS, width=4))
    paths = [itertools.groupby(own.argmax(1)) for own in expected]
    guesses = ["".join("_ ab"[best] for best, _ in path if best) for path in paths]
    assert any(len(guess.split()) > 1 for guess in guesses)

    references, letters = ["abc a", "aaaa", "b ab a", "", guesses[4], "ab"], ["c", *LETTERS[::-1]]
    write_utterances(spelled(references, letters), letters, "test.h5", 4)
    pairs, losses = list(zip(references, guesses, strict=True)), ctc_losses(expected[2:], references[2:])
    errors, word_errors = (sum(distance(cut(a), cut(b)) for a, b in pairs) for cut in (list, str.split))
    figures = {
        "targets": len("".join(references)),
        "errors": errors,
        "error_rate": 100 * errors / len("".join(references)),
        "word_error_rate": 100 * word_errors / len(" ".join(references).split()),
        "accuracy": 100 * np.mean([a == b for a, b in pairs]),
        "without_loss": 2,
        "loss": losses.sum() / sum(LENGTHS[2:]),
    }
    for cut in CUTS:
        found = evaluate("run", "test.h5", *cut)
        assert {key: found[key] for key in figures} == approx(figures, rel=1e-5)
        assert predict_text("test.h5", *cut) == dict(zip(KEYS, map(str.split, guesses), strict=True))
    assert "word error rate" in nnlm("eval", "run", "test.h5", *ONE_CORE).stdout


def test_ctc_trains_on_the_mean_over_the_frames_of_utterances_that_fit():
    features = write_utterances(spelled([*TRANSCRIPTS[:3], "ab", "", "ab"]), LETTERS)
    write_config("ctc")
    model = build("config.yaml", FRAMING, device="cpu", threads=1, dtype="float64")
    losses = ctc_losses(model.predict("train.h5"), [*TRANSCRIPTS[:3], "ab", "", "ab"])
    fits, found = np.isfinite(losses), model.loss_and_gradient("train.h5")
    assert list(fits) == [True, False, True, False, True, True]
    assert found.loss == approx(losses[fits].sum() / np.dot(fits, SUBSAMPLED))
    errors = np.split(found.inputs["features"], np.cumsum(list(map(len, features)))[:-1])
    assert [each.any() for each in errors] == list(fits)
    assert "such as sequence 'utt1', are too short" in train(*FRAMING).stderr
    assert_same(predict("train.h5"), simulate_dfsmn(features))


@pytest.mark.parametrize(("framing", "step", "latency"), [((), 1, 4), (FRAMING, SUBSAMPLE, 13)])
def test_the_latency_is_that_of_the_last_input_frame_that_matters(framing, step, latency):
    features = write_utterances(integers(1, 0, 4, LENGTHS))[2]
    write_config()
    train(*framing)
    assert report("info", "run")["latency_frames"] == latency
    write_corpus("bumped.h5", features=[features, *(features + bump[:, None] for bump in np.eye(40))])
    plain, *bumped = predict("bumped.h5", "--chunk-size", 64)
    inputs, moved = np.nonzero([(np.abs(each - plain) > 1e-5).any(1) for each in bumped])
    assert (inputs - step * moved).max() == latency


def test_a_bidirectional_model_waits_for_the_whole_sequence():
    write_utterances(integers(1, 0, 4, LENGTHS))
    write_config(body=BLSTM)
    assert report("info", "config.yaml")["latency_frames"] == "whole sequence"
    assert "whole sequences" in refusal(*train_arguments(mode="streamed"))
    train()
    assert "whole sequences" in refusal("eval", "run", "train.h5", "--mode", "streamed", *ONE_CORE)


@pytest.mark.slow
@pytest.mark.parametrize("body", [DFSMN, BLSTM], ids=["dfsmn", "blstm"])
def test_whole_utterance_training_resumes_to_the_same_bits(body):
    write_utterances(spelled(TRANSCRIPTS), LETTERS)
    write_config("ctc", body)
    train("output=whole", *FRAMING, epochs=3)
    for steps in 2, 3, 7, "null":
        train(*FRAMING, epochs=3, max_steps=steps)
    assert bits("run/last.h5") == bits("whole/last.h5")
    assert "data.subsample was 3" in refusal(*train_arguments(FRAMING[0], epochs=4))
