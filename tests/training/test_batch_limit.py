"""`training.batch_frames` from the command line."""

from pathlib import Path

import pytest
from runs import metrics, refusal, train, train_arguments

pytestmark = pytest.mark.usefixtures("project")

WHOLE = {"chunk_size": "null", "batch_size": 50, "epochs": 1}


def test_the_limit_sets_the_steps_and_a_longer_sequence_is_named():
    Path("train.txt").write_text("a b c\n" * 40 + "a b c d a b c\n" * 20 + "a b " * 30 + "\n")
    log = train(batch_frames=40, **WHOLE).stderr
    assert metrics()[-1]["step"] == 40 // 10 + 20 // 5 + 1
    assert "longer than training.batch_frames" in log and "has 61 frames" in log
    assert "batch_frames was 40, and is now null" in refusal(*train_arguments(**WHOLE))


@pytest.mark.parametrize(
    "settings, cause", [({}, "set chunk_size: null"), ({"gradient": "rtrl", **WHOLE}, "gradient: bptt")]
)
def test_a_limit_that_would_do_nothing_is_refused(settings, cause):
    assert cause in refusal(*train_arguments(batch_frames=40, **settings))
