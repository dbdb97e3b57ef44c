"""All the memory that a run will need is planned before its first step."""

import pytest
from runs import ONE_CORE, evaluate, metrics, nnlm, refusal, train, train_arguments
from series import integers, noise, write_corpus
from speech import BLSTM, DFSMN, LENGTHS, write_config, write_utterances

from nnlm.backend.cpu.device import CpuDevice
from nnlm.training.step import TrainingStep

pytestmark = pytest.mark.usefixtures("project")

LONG = 20_000  # frames, with a label for every 200: CTC's table for it takes 32 MB


@pytest.fixture
def limit_memory(monkeypatch):
    return lambda megabytes: monkeypatch.setattr(CpuDevice, "memory_bytes", lambda _: int(megabytes * 1e6))


def write_with_a_long_utterance(body=DFSMN):
    write_config("ctc", body)
    write_utterances(integers(0, 0, 3, [1] * len(LENGTHS)))
    lengths = [*[10] * 19, LONG]
    transcripts = integers(0, 0, 3, [1 + length // 200 for length in lengths])
    keys = [*(f"short{number}" for number in range(19)), "lecture"]
    write_corpus("long.h5", keys, features=noise(0, 3, lengths), targets=transcripts)


def test_a_long_utterance_is_evaluated_on_a_lane_of_its_own(limit_memory):
    write_with_a_long_utterance()
    limit_memory(60)  # for one such utterance, but not for the validation's and the test's at once
    train("data.valid=long.h5", "data.test=long.h5", batch_size=1)
    assert evaluate("run")["loss"] == pytest.approx(metrics()[-1]["valid_loss"])
    assert "memory" in nnlm("eval", "run", "--batch-size=2", *ONE_CORE, code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("body", [DFSMN, BLSTM], ids=["dfsmn", "blstm"])
def test_an_utterance_that_cannot_fit_is_named_before_training(split, body, limit_memory):
    write_with_a_long_utterance(body)
    limit_memory(20)
    message = refusal(*train_arguments(f"data.{split}=long.h5"))
    assert f"data.{split}: evaluating it needs too much memory" in message
    assert "lecture" in message and "20,000 frames" in message


@pytest.mark.parametrize("output", ["nce", "ctc", "softmax", "mse"])
def test_no_buffer_is_allocated_after_the_first_step(output, monkeypatch):
    if output != "nce":
        write_config(output)
        lengths = [1] * len(LENGTHS) if output == "ctc" else LENGTHS
        write_utterances(noise(0, 2, lengths) if output == "mse" else integers(0, 0, 3, lengths))
    sizes, allocate, step = [], CpuDevice.allocate, TrainingStep.step
    monkeypatch.setattr(CpuDevice, "allocate", lambda self, size: sizes.append(size) or allocate(self, size))
    monkeypatch.setattr(TrainingStep, "step", lambda *given: sizes.append("step") or step(*given))
    train("data.test=null", *["data.valid=train.h5"] * (output != "nce"))
    late = [size for size in sizes[sizes.index("step") :] if size != "step"]
    assert max(late, default=0) <= (8192 if output == "nce" else 0)  # a chunk's 1,024 targets and their rows
