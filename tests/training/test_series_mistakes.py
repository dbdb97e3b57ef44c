import numpy as np
import pytest
from runs import ONE_CORE, evaluate, metrics, refusal, train, train_arguments
from series import ELMAN, LINEAR, NARX, integers, noise, write_corpus, write_series

pytestmark = pytest.mark.usefixtures("project")


def spoiled(value, width=2):
    sequences = [np.abs(each) for each in noise(0, width)]
    sequences[2][3] = value
    return sequences


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": noise(0, 3)}, "stream 'features': it has 3 columns, but the model takes 2"),
        ({"features": None}, "stream 'features': the model needs it"),
        ({"features": spoiled(np.nan)}, "sequence 2, frame 3 holds [nan nan]; an input must be finite"),
        ({"targets": spoiled(np.inf)}, "sequence 2, frame 3 holds [inf inf]; a target must be finite"),
        ({"targets": noise(0, 2, (13, 4, 22, 9))}, "sequence 1 has 4 entries, for 5 frames"),
        ({"valid": integers(0, 0, 3)}, "a mask holds only 0 and 1"),
        ({"weights": spoiled(-1, 1)}, "a weight must be 0 or more"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_training(changes, message):
    streams = write_series(LINEAR, weights=spoiled(1, 1)) | changes
    write_corpus("bad.h5", **{name: value for name, value in streams.items() if value is not None})
    found = refusal(*train_arguments("data.test=bad.h5"))
    assert "bad.h5" in found and message in found


def test_unseen_labels_are_refused():
    streams = write_series("[{type: softmax}]", targets=integers(0, 0, 2))
    train(epochs=1)
    write_corpus("ids.h5", **streams | {"targets": integers(0, 0, 3)})
    assert "holds 2; the training data had ids from 0 to 1" in refusal("eval", "run", "ids.h5", *ONE_CORE)
    write_corpus("words.h5", vocabularies={"targets": ["0", "yak"]}, **streams)
    assert "holds yak; the training data had no such symbol" in refusal("eval", "run", "words.h5", *ONE_CORE)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.normalize=minmax", "did you mean 'min-max'?"),
        ("data.normalize={features: zscore}", "data.normalize.features: 'zscore' is not a choice"),
        ("data.normalize={feature: min-max}", "did you mean 'features'?"),
        ("training.accumulate=epochs", "should be a valid integer or 'epoch' (found 'epochs')"),
        ("training.accumulate=0", "greater than or equal to 1"),
        ("model.initial.h=true", "should be a valid number or a valid list or a valid string"),
        ("model.initial.h=[1, x, 2]", "model.initial.h.1: should be a valid number"),
        ("model.initial.h=[]", "at least 1 item"),
        ("model.initial.h=[1, 2]", "give one number, a list of 3"),
        ("model.initial.h=begin", "there is no stream 'begin'"),
        ("model.initial.g=0", "nothing reads 'g' with a delay"),
        ("model.layers=[{type: mse}, {name: loss, type: mae}]", "layer 'loss': reports use this name"),
    ],
)
def test_a_bad_setting_is_explained(setting, message):
    write_series(ELMAN)
    assert message in refusal(*train_arguments(setting))


def test_the_targets_cannot_be_their_own_initial_state():
    write_series(NARX)
    assert "model.warmup" in refusal(*train_arguments("model.initial.targets=targets"))


def test_rtrl_refuses_what_will_not_fit():
    write_series(ELMAN)
    message = refusal(*train_arguments("model.layers.0.size=500", gradient="rtrl", batch_size=100_000))
    assert "GB for 100,000 lanes x 1,000 state values x 252,502 weights" in message


def test_an_output_may_have_the_name_of_a_figure_that_the_first_output_lacks():
    layers = "[{type: softmax, target: labels}, {name: rmse, type: mse, from: input}]"
    write_series(layers, labels=integers(0, 0, 3))
    given = "data.valid=train.h5", "data.test=train.h5"
    printed = train(*given).stdout
    figures = evaluate("run")
    assert f"rmse (RMSE {figures['rmse']['rmse']:.5g}" in printed and "accuracy" in figures
    assert metrics()[-1]["valid_rmse"] == pytest.approx(figures["rmse"])
    assert train(*given).stdout == printed
    assert "layer 'accuracy': reports use" in refusal(*train_arguments("model.layers.1.name=accuracy"))


@pytest.mark.parametrize("name", ["oov", "words", "cache_size", "ngram_weight"])
def test_an_output_cannot_have_the_name_of_a_language_models_figure(name):
    layers = (
        f"[{{name: e, type: embedding, size: 4}}, {{type: softmax}}, {{name: {name}, type: nce, from: e}}]"
    )
    message = refusal(*train_arguments(f"model.layers={layers}", "data.units=chars"))
    assert f"layer '{name}': reports use" in message
