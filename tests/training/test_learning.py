"""A run knows whether it has learned, and recovers from a divergence or a collapse."""

import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from runs import (
    CHAIN_PERPLEXITY,
    ONE_CORE,
    bits,
    evaluate,
    metrics,
    nnlm,
    refusal,
    signal_in_step,
    spoiling,
    train,
    train_arguments,
)
from series import LINEAR, integers, noise, write_corpus, write_series

from nnlm.data.batching.mixture import Excerpts
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

LONG = {"chunk_size": 4, "epochs": 2}  # 158 steps
TOO_FAST = {"optimizer": "{type: sgd, learning_rate: 60}", **LONG}


def progress(path="run/last.h5"):
    return load_checkpoint(Path(path)).progress


@pytest.mark.slow
def test_a_rate_that_is_too_high_is_lowered_until_the_model_learns():
    log = train(**TOO_FAST).stderr
    assert "going back to step 0, at 1/4 of the rate" in log and "finished" in log
    assert evaluate("run")["perplexity"] < 1.3 * CHAIN_PERPLEXITY
    rate = 60 / 4 ** progress()["recoveries"]
    train("output=direct", **TOO_FAST | {"optimizer": f"{{type: sgd, learning_rate: {rate}}}"})
    assert bits("run") == bits("direct")
    assert [line["step"] for line in metrics()] == [line["step"] for line in metrics("direct")]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["constant", "newbob"])
@pytest.mark.parametrize("value, cause", [(0, "collapsed"), (np.nan, "diverged")])
def test_a_run_goes_back_to_its_best_model_and_still_resumes_to_the_bit(value, cause, schedule):
    settings = {"epochs": 4, "schedule": schedule, "checkpoint_every": 13}
    with spoiling(50, value):
        log = train("output=whole", **settings).stderr
        for step in 45, 51, 70:  # before the setback, while it is unnoticed, and after it
            with signal_in_step(step, signal.SIGTERM):
                train(code=143, **settings)
        train(**settings)
    best = metrics("whole")[1]["step"]
    assert f"training {cause}" in log and f"going back to step {best}, at 1/4" in log
    assert [line["learning_rate"] for line in metrics("whole")[:3]] == [0.02, 0.02, 0.005]
    assert bits("run/last.h5") == bits("whole/last.h5") and bits("run") == bits("whole")
    assert [line["train_loss"] for line in metrics()] == [line["train_loss"] for line in metrics("whole")]


@pytest.mark.slow
def test_a_long_epoch_goes_back_only_to_its_last_scheduled_save():
    settings = {"chunk_size": 4, "epochs": 1, "checkpoint_every": 20, "log_every": 30}
    with spoiling(50, np.nan):
        assert "going back to step 40" in train("output=whole", **settings).stderr
        with signal_in_step(45, signal.SIGTERM):
            train(code=143, **settings)
        assert "going back to step 40" in train(**settings).stderr
    assert bits("run") == bits("whole") and not Path("run/.interim.h5").exists()


def write_noise(classes, name="train.h5", **more):
    write_corpus(name, features=noise(1, 2, [len(each) for each in classes]), targets=classes, **more)


def test_a_run_that_max_steps_stops_unlearned_fails_but_keeps_its_rate():
    write_series("[{type: softmax}]")
    write_noise(integers(0, 0, 2, [8] * 200))
    assert "Raise training.max_steps" in train(max_steps=100, code=1).stderr
    train(max_steps=110, check_learning=False)
    assert [line["learning_rate"] for line in metrics()] == [0.003, 0.003]


def test_a_retry_that_does_worse_ends_the_run_and_leaves_the_better_model():
    lengths = [8] * 100
    write_series(LINEAR, "none", features=noise(0, 2, lengths), targets=[x + 3 for x in noise(1, 1, lengths)])
    log = train("data.valid=train.h5", optimizer="{learning_rate: 0.03, weight_decay: 0}", code=1).stderr
    assert "A lower rate did worse" in log and log.count("going back") == 1
    assert evaluate("run")["rmse"] < 1.05 < evaluate("run/last.h5")["rmse"]


@pytest.mark.parametrize("kind", ["corpora", "rare", "masked"])
def test_noise_fails_however_its_targets_are_spread(kind):
    write_series("[{type: softmax}]")
    labels, settings = np.zeros(200_000, int), []
    if kind == "corpora":
        write_noise([labels[:3000]]), write_noise([labels[:1000] + 1], "other.h5")
        settings = ["data.train=[train.h5, other.h5]", "training.mode=streamed", "training.chunk_size=32"]
    elif kind == "rare":
        labels[100_000:100_040] = 1
        write_noise([labels])
    else:
        labels[::2] = 1
        write_noise([labels], train=[np.int8(np.arange(len(labels)) > 199_000)])
    sizes = {} if settings else {"chunk_size": 1000, "mode": "streamed", "epochs": 1}
    assert "its priors" in train(*settings, recoveries=0, code=1, **sizes).stderr


def test_priors_go_by_the_weights_of_the_classes():
    write_series("[{type: softmax}]")
    for seed, name in enumerate(["train.h5", "valid.h5"]):
        labels = np.int64(np.random.default_rng(seed).random(4000) < 0.03)
        weights = {"weights": [1 + 29.0 * labels]} if name == "train.h5" else {}
        write_corpus(
            name, features=[noise(seed, 1, [4000])[0] + 2.5 * labels[:, None]], targets=[labels], **weights
        )
    settings = {"mode": "streamed", "chunk_size": 32, "optimizer": "{learning_rate: 0.05}"}
    assert "finished" in train("data.valid=valid.h5", **settings).stderr


def test_online_learning_may_follow_a_drift():
    [x] = noise(0, 1, [600])
    write_series(LINEAR, features=[x], targets=[x * np.linspace(-1, 1, 600)[:, None]])
    log = train(batch_size=1, chunk_size=1, epochs=1, optimizer="{type: sgd, learning_rate: 0.05}").stderr
    assert "finished" in log and "going back" not in log


def test_without_validation_data_a_collapse_does_not_replace_the_model():
    with spoiling(50, 0):
        log = train("data.valid=null", epochs=3, recoveries=0, code=1).stderr
    assert "collapsed" in log and "has the last good weights" in log
    assert evaluate("run", "valid.txt")["perplexity"] < 1.3 * CHAIN_PERPLEXITY


def test_a_run_that_learns_nothing_fails_and_names_the_priors_figure():
    still = {"optimizer": "{learning_rate: 0}", "recoveries": 1, **LONG}
    for _ in range(2):
        result = train(code=1, **still)
        assert not result.stdout and "finished" not in result.stderr
        assert "raise the learning rate" in result.stderr and "going back" not in result.stderr
    counts = Counter(Path("train.txt").read_text("utf-8").replace("\n", " </s> ").split())
    shares = np.array(list(counts.values())) / counts.total()
    named = float(result.stderr.rpartition("against ")[2].partition(")")[0])
    assert named == approx(np.exp(-shares @ np.log(shares)), rel=0.01)
    assert "finished" in train(check_learning=False, **still).stderr


def test_what_a_failed_run_leaves_behind_says_so():
    train(optimizer="{type: sgd, learning_rate: 1e30}", recoveries=1, code=1)
    assert "has not learned" in nnlm("eval", "run/last.h5", *ONE_CORE).stderr


def test_a_trial_is_not_failed_but_is_not_called_finished():
    log = train(optimizer="{learning_rate: 0}", max_steps=3).stderr
    assert "too soon to learn" in log and "finished" not in log


def test_a_model_that_beats_its_priors_without_its_input_fails():
    """The label tells the frame's place, which a delayed constant gives away."""
    lengths = [2] * 200
    layers = (
        "[{name: h, type: linear, size: 2, activation: sigmoid, init_std: 0, frozen: true}, "
        "{type: linear, size: 2, from: [h@-1]}, {type: softmax}]"
    )
    write_series(layers, features=noise(0, 2, lengths), targets=[np.array([0, 1])] * 200)
    log = train(optimizer="{learning_rate: 0.1}", recoveries=0, code=1).stderr
    assert "does not use its input" in log


def test_a_model_that_only_memorizes_fails_without_a_retry():
    lengths = [8] * 4
    write_series("[{type: softmax}]", features=noise(0, 60, lengths), targets=integers(1, 0, 2, lengths))
    write_corpus("valid.h5", features=noise(2, 60, [400]), targets=integers(3, 0, 2, [400]))
    for _ in range(2):
        log = train("data.valid=valid.h5", epochs=30, validate_epochs=10, code=1).stderr
        assert "on the validation data, the model is not clearly better" in log and "going back" not in log


@pytest.mark.parametrize("output", ["mse", "mae", "softmax", "ctc"])
def test_each_kind_of_output_is_judged(output):
    lengths, random = [6] * 120, np.random.default_rng(0)
    labels = [random.permutation(3) for _ in lengths]
    features = [np.eye(3)[each.repeat(2)] + 0.1 * random.normal(size=(6, 3)) for each in labels]
    targets = {"softmax": [each.repeat(2) for each in labels], "ctc": labels}.get(output, features)
    settings = {"optimizer": "{learning_rate: 0.03}", "recoveries": 0, "chunk_size": 6}
    write_series(f"[{{type: {output}}}]", features=features, targets=targets)
    assert "finished" in train(**settings).stderr
    write_series(f"[{{type: {output}}}]", features=noise(0, 3, lengths), targets=targets)
    assert "learned nothing" in train("output=noise", code=1, **settings).stderr


def test_a_model_of_its_own_past_needs_no_other_input():
    wave = [np.sin(np.arange(500) / 5)[:, None]]
    write_series("[{type: mse, from: [input, targets@-1]}]", features=noise(0, 1, [500]), targets=wave)
    assert "finished" in train(optimizer="{learning_rate: 0.05}").stderr


@pytest.mark.parametrize("seed", range(20))
def test_excerpts_are_distinct_frames_in_their_order(seed):
    class Numbered:
        random = np.random.default_rng(seed)
        lengths = random.integers(0, random.choice([3, 50, 20_000]), random.integers(1, 300))
        offsets = np.cumsum([0, 1, *lengths])

        def fetch(self, sequence, frame):
            assert (frame < np.diff(self.offsets)[sequence]).all()
            return {"own": self.offsets[sequence] + frame, "other": self.offsets[sequence] + frame}

    sample = Excerpts([Numbered()], [1], frames=2048, places=16, may_cut=True)
    lengths = np.diff(sample.offsets)
    piece = np.repeat(np.arange(len(lengths)), lengths)
    sample.mismatched = ["other"]
    found = sample.fetch(piece, np.arange(len(piece)) - sample.offsets[piece])
    assert (np.diff(found["own"]) > 0).all() and set(found["other"]) <= set(found["own"])
    assert min(1024, Numbered.offsets[-1]) <= len(piece) <= 8192


def test_a_missing_best_model_is_named_or_chosen_again():
    train()
    Path("run/best.h5").unlink()
    assert "best.h5, the model of step" in refusal(*train_arguments())
    train(epochs=3, code=0)
    assert progress("run")["step"] == progress()["step"]


def test_test_figures_are_those_of_the_file_that_is_there():
    train("output=early", epochs=1)
    final = train().stdout
    shutil.copy("early/best.h5", "run/best.h5")
    assert train().stdout == train("output=early", epochs=1).stdout != final


def test_no_model_is_called_the_best_without_validation_data():
    log = train("data.valid=null").stderr
    assert "the last model" in log and "the best model" not in log


def test_rprop_takes_a_step_an_epoch():
    write_series(LINEAR)
    train(optimizer="rprop")
    assert [line["step"] for line in metrics()] == [1, 2]


def test_an_empty_section_has_its_defaults():
    train("data.vocabulary=null", "data.splice=null", "data.units=null", "output=empty", max_steps=2)
    train(max_steps=2)
    assert bits("empty") == bits("run")


def test_weights_that_make_an_endless_epoch_are_refused():
    Path("train.txt").write_text("a b\n" * 2000)
    assert "20,000,000 sequences" in refusal(
        *train_arguments("data.train=[{path: train.txt, weight: 10000}]")
    )


def test_ctc_does_not_leave_out_much_of_its_data():
    write_series("[{type: ctc}]", features=noise(0, 2, [6] * 20), targets=[np.arange(3)] * 20)
    assert "20 of 20 utterances" in refusal(*train_arguments("data.subsample=3"))
