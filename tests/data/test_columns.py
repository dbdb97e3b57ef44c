"""A corpus's columns reach the model by name."""

import h5py
import numpy as np
import pytest
from runs import ONE_CORE, evaluate, nnlm, refusal, train
from series import ELMAN, write_series

from nnlm import load

pytestmark = pytest.mark.usefixtures("project")

NAMES = ["valve", "pump", "level", "heat", "trust_level", "trust_heat"]
ROWS = np.random.default_rng(0).uniform(size=(30, 6)) * [1, 50, 3, 9, 1, 4]


def prepare(output, order=range(6), names=NAMES):
    header = ",".join(names[column] for column in order)
    np.savetxt("plant.csv", ROWS[:, order], delimiter=",", header=header, comments="")
    nnlm("prepare", "table", "plant.csv", "--targets", "3-4", "--weights", "5-6", "-o", output)


@pytest.fixture(autouse=True)
def _trained(project):
    write_series(ELMAN)
    prepare("train.h5")
    train(epochs=1)


def figures(corpus):
    return {key: value for key, value in evaluate("run", corpus).items() if key in ("loss", "rmse")}


@pytest.mark.parametrize("order", [[1, 0, 2, 3, 4, 5], [0, 1, 3, 2, 5, 4], [1, 0, 3, 2, 4, 5]])
def test_order_and_letter_case_do_not_matter(order):
    prepare("other.h5", order, [name.title() for name in NAMES])
    assert figures("other.h5") == figures("train.h5") != {}


def test_a_known_name_in_the_place_of_another_is_refused():
    prepare("other.h5", names=["pump", "temp", *NAMES[2:]])
    assert "column 1 is 'pump', where the model has 'valve'" in refusal("eval", "run", "other.h5", *ONE_CORE)


def test_other_names_are_taken_by_position_and_named():
    prepare("other.h5", names=["valve", "temp", *NAMES[2:]])
    assert (
        "column 2 is 'temp', where the model has 'pump'" in nnlm("eval", "run", "other.h5", *ONE_CORE).stderr
    )
    assert figures("other.h5") == figures("train.h5")


def test_weights_without_names_cannot_follow_reordered_targets():
    prepare("other.h5", [0, 1, 3, 2, 5, 4])
    with h5py.File("other.h5", "r+") as file:
        del file["weights/columns"]
    assert "those of 'targets' are in another order" in refusal("eval", "run", "other.h5", *ONE_CORE)


def test_the_gradient_of_an_input_is_in_the_corpus_order():
    prepare("other.h5", [1, 0, 2, 3, 4, 5])
    model = load("run", device="cpu", threads=1)
    own, other = (model.loss_and_gradient(name).inputs["features"] for name in ("train.h5", "other.h5"))
    assert np.array_equal(own[:, ::-1], other) and not np.allclose(own, other)
