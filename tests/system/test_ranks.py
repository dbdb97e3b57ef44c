"""Two real MPI ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from runs import bits, metrics, saved_step, spoiling, train, train_arguments
from two_ranks import MPIEXEC, SGD, assert_same_weights, launch, on_two_ranks

from nnlm.machine import usable_memory

pytestmark = [
    pytest.mark.usefixtures("project"),
    pytest.mark.skipif(not MPIEXEC and not os.environ.get("CI"), reason="needs mpiexec"),
]

MUON = "{type: muon, learning_rate: 0.01}"
TIED = (
    "model.layers=[{type: embedding, size: 8}, {type: dropout}, {type: fsmn, size: 8, order: 3}, "
    "{type: nce, noise: 3, tie: true}]"
)


def write_series():
    """Utterances of many lengths, fewer in the last batch than there are ranks."""
    rng, lengths = np.random.default_rng(0), [9, 4, 12, 7, 5, 11, 3]
    with h5py.File("series.h5", "w") as file:
        for name in ("features", "targets"):
            file[f"{name}/data"] = rng.normal(size=(sum(lengths), 4))
            file[f"{name}/offsets"] = np.cumsum([0, *lengths])
    return "data={train: series.h5}"


def test_two_ranks_mix_corpora_as_one_does():
    Path("news.txt").write_text("zebra a yak\n" * 100)
    data = "data.train=[{path: train.txt, weight: 0.3}, {path: news.txt, weight: 1.5}]"
    sets = "data.valid={news: news.txt, chain: valid.txt}"
    train(data, sets, "output=one", optimizer=SGD)
    _, log = on_two_ranks(*train_arguments(data, sets, optimizer=SGD, tensorboard=True))
    assert_same_weights("one", "run")
    (events,) = Path("run").glob("*tfevents*")
    assert events.read_bytes().count(b"train/loss") == len(metrics())
    assert (log.count("steps in all"), log.count(" left")) == (1, 1)


def test_in_python_every_rank_gets_the_trained_model():
    Path("script.py").write_text(
        "import json, pathlib, nnlm\n"
        f"model = nnlm.train('config.yaml', ['training.optimizer={SGD}'], device='cpu', threads=1)\n"
        "report = model.training_report\n"
        "found = [report.test.summary(), float(model.parameters.sum())]\n"
        "pathlib.Path(f'rank{report.rank}.json').write_text(json.dumps(found))\n"
    )
    on_two_ranks(program=["script.py"])
    train("output=one", optimizer=SGD)
    assert_same_weights("one", "run")
    assert Path("rank0.json").read_text() == Path("rank1.json").read_text()
    assert "perplexity" in Path("rank1.json").read_text()


def test_two_ranks_give_one_ranks_weights_and_log_once():
    Path("train.txt").write_text(
        "".join(f"w{i % 97} w{i * i % 89} a b\n" for i in range(150))
    )  # more than a step uses
    settings = {"optimizer": SGD, "max_steps": 20, "batch_size": 3, "chunk_size": 5, "accumulate": 2}
    train(TIED, "output=one", **settings)
    out, log = on_two_ranks(*train_arguments(TIED, **settings))
    assert_same_weights("one", "run")
    assert metrics()[-1]["train_loss"] == pytest.approx(metrics("one")[-1]["train_loss"], rel=1e-5)
    assert "round differently" not in log
    assert len(metrics()) == 1 and out.count("test perplexity") == log.count("the best model is") == 1


@pytest.mark.parametrize(
    "layers, settings",
    [
        ("{type: specaugment}, {type: memory, order: 1, lookahead: 1}", {}),
        (
            "{type: specaugment}, {type: dropout}, {type: memory, order: 1, lookahead: 1}",
            {"batch_frames": 21},
        ),
        ("{type: rnn, size: 3}, {type: dropout}", {"gradient": "rtrl", "chunk_size": 3}),
    ],
)
def test_whole_utterances_and_rtrl(layers, settings):
    given = write_series(), f"model.layers=[{layers}, {{type: mse}}]"
    settings = settings | {"optimizer": SGD, "batch_size": 3}
    train(*given, "output=one", **settings)
    on_two_ranks(*train_arguments(*given, **settings))
    assert_same_weights("one", "run")


def test_a_rank_sends_only_the_rows_that_it_used():
    script = (
        "import numpy as np; from nnlm.backend.ranks import join_ranks; "
        "from nnlm.backend.cpu.device import CpuDevice; from nnlm.backend.ops import Ops; "
        "ranks = join_ranks(); ops = Ops(CpuDevice(1, ranks)); out = ops.zeros(6, 2); "
        "count = ops.array([1 + ranks.rank], np.int32); "
        "ops.all_gather(ops.array(np.full((3, 2), 5 + ranks.rank)), out, count); "
        "assert ops.read(out).T.tolist() == [[5, 0, 0, 6, 6, 0]] * 2"
    )
    on_two_ranks(program=("-c", script))


def test_ranks_share_muons_matrices_and_one_process_can_go_on():
    """There are three matrices, so the ranks' shares are unequal."""
    layers = (
        "model.layers=[{type: embedding, size: 8}, {type: linear, size: 20, activation: tanh}, "
        "{type: linear, size: 9, activation: tanh}, {type: linear, size: 7}, {type: softmax}]"
    )
    Path("script.py").write_text(
        "import os\n"
        "from nnlm.cli.main import main\n"
        "from nnlm.optim.optimizer import Orthogonalizer\n"
        "def direct(self, gradient, *rest, original=Orthogonalizer.direct):\n"
        "    os.write(1, f'{os.getpid()} {gradient.size}\\n'.encode())\n"
        "    original(self, gradient, *rest)\n"
        "Orthogonalizer.direct = direct\n"
        "main()\n"
    )
    settings = layers, "data.test=null", f"training.optimizer={MUON}"
    train(*settings, "output=one", max_steps=8)
    out, log = on_two_ranks(*train_arguments(*settings, max_steps=5), program=["script.py"])
    ranks, sizes = zip(*map(str.split, set(out.splitlines())), strict=True)
    assert len(set(ranks)) == 2 and sorted(map(int, sizes)) == [9 * 7, 8 * 20, 20 * 9]
    assert "round differently" not in log
    train(*settings, max_steps=8)
    assert_same_weights("one", "run")


@pytest.mark.parametrize("chunk_size, optimizer", [(4, SGD), (32, MUON)], ids=["rows", "whole table"])
def test_cuda_ranks_exchange_inside_the_graph_and_one_process_can_go_on(chunk_size, optimizer):
    Path("train.txt").write_text("".join(f"w{i % 53} w{i * i % 47} a b\n" for i in range(150)))
    settings = {"optimizer": optimizer, "mode": "streamed", "batch_size": 4, "chunk_size": chunk_size}
    train(TIED, "output=one", "data.test=null", max_steps=8, **settings)
    twin = [str(Path(__file__).parents[1] / "support/rank_on_twin.py")]
    arguments = train_arguments(TIED, "data.test=null", max_steps=5, **settings)
    assert "twin" in on_two_ranks(*arguments, "--device=cuda", program=twin)[1]
    train(TIED, "data.test=null", max_steps=8, **settings)
    assert_same_weights("one", "run")


def rank_processes(job):
    table = subprocess.run(
        ["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True
    ).stdout
    pairs = [tuple(map(int, line.split())) for line in table.splitlines()]
    proxies = [pid for pid, parent in pairs if parent == job.pid]
    return [pid for pid, parent in pairs if parent in proxies] or proxies


def test_a_killed_rank_ends_the_job_which_resumes_to_the_same_bits():
    arguments = train_arguments(TIED, mode="streamed", epochs=6, checkpoint_every=3, schedule="newbob")
    on_two_ranks(*arguments, "--output=whole")
    job = launch(*arguments)
    while not Path("run/last.h5").exists():
        assert job.poll() is None, job.communicate()
        time.sleep(0.01)
    os.kill(max(rank_processes(job)), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode and saved_step("run/last.h5") < saved_step("whole/last.h5")
    on_two_ranks(*arguments)
    assert bits("run/last.h5") == bits("whole/last.h5")
    assert [line["step"] for line in metrics()] == [line["step"] for line in metrics("whole")]


def test_the_leaders_refusal_ends_all_ranks():
    _, log = on_two_ranks(*train_arguments("data.train=absent.txt"), code=2)
    assert log.count("nnlm: error") == 1 and "absent.txt" in log and "Traceback" not in log


def test_a_model_that_fits_once_but_not_twice_is_refused():
    size = usable_memory() * 3 // 4 // (4 * 7 * (8 + 1 + 6))  # AdamW has 7 copies of these layers' weights
    wide = f"model.layers=[{{type: embedding, size: 8}}, {{type: linear, size: {size}}}, {{type: softmax}}]"
    _, log = on_two_ranks(*train_arguments(wide), code=2)
    assert (
        "model: its" in log and f"{usable_memory() / 2e9:,.1f} GB for each of this machine's 2 ranks" in log
    )


def test_a_warning_to_one_rank_saves_and_a_lowered_horizon_validates_that():
    job = launch(*train_arguments(epochs=10**6, validate_epochs=10**6, log_every=5))
    try:
        assert any(line.startswith("step 5:") for line in job.stderr)
        os.kill(max(rank_processes(job)), signal.SIGUSR1)
        log = job.communicate(timeout=60)[1]
    finally:
        job.terminate()
    step = saved_step("run/last.h5")
    assert f"saved at step {step};" in log
    on_two_ranks(*train_arguments(epochs=10**6, validate_epochs=10**6, max_steps=2))
    assert [line["step"] for line in metrics()] == [saved_step("run")] == [step]


def test_two_ranks_recover_as_one_does():
    settings = {"optimizer": "{type: sgd, learning_rate: 1e30}", "recoveries": 1}
    _, log = on_two_ranks(*train_arguments(**settings), code=1)
    assert log.count("going back to step 0") == log.count("even at 1/4 of the rate") == 1


UNLIKE_RANK = """
import os, sys
sys.path.append({support!r})
import numpy as np
import nnlm.training.loop
from nnlm.cli.main import main
from nnlm.training.step import TrainingStep
from runs import spoiling

def drift(self, chunk, done, rate, take=TrainingStep.step):
    take(self, chunk, done, rate)
    optimizer = self.optimizer
    for array in (optimizer.parameters.flat, *optimizer._moments.values()) if done in (1, 3) else ():
        optimizer.ops.write(array, optimizer.ops.read(array) + 1)

if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
    TrainingStep.step, nnlm.training.loop.load_checkpoint = drift, None
with spoiling(7, np.nan):
    main()
"""


def test_a_rank_that_drifts_and_cannot_read_checkpoints_takes_the_leaders_weights():
    Path("script.py").write_text(UNLIKE_RANK.format(support=str(Path(__file__).parents[1] / "support")))
    settings = {"optimizer": "{type: sgd, learning_rate: 0.02, momentum: 0.9}", "checkpoint_every": 2}
    with spoiling(7, np.nan):
        train("output=one", max_steps=10, **settings)
    _, log = on_two_ranks(*train_arguments(max_steps=10, **settings), program=["script.py"])
    assert log.count("round differently") == log.count("going back to step 6") == 1
    assert_same_weights("one", "run")


SILENT_HOST = """
import os, signal, time
import nnlm.backend.ranks as module

module._SILENT_SECONDS, module._ROLL_CALL_SECONDS = 1.5, 0.1
ranks = module.join_ranks()
ranks.rank_on_node, ranks.size_on_node = 0, 1
with ranks.watching_hosts():
    time.sleep(2 * ranks.leads)  # as if it validated
    print(ranks.share("answered"), flush=True)
with ranks.watching_hosts():
    time.sleep(60) if ranks.leads else os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_host_that_falls_silent_ends_the_job_and_a_busy_one_does_not():
    out, log = on_two_ranks(program=("-c", SILENT_HOST), code=1)
    assert out.count("answered") == 2 and log.count("has not heard from another host") == 1


@pytest.mark.parametrize("own", ["--output=run{}", "--set=training.seed={}"])
def test_the_tasks_of_a_sweep_are_not_merged(own):
    task = [sys.executable, "-m", "nnlm", *train_arguments()]
    command = [MPIEXEC, "-n", "1", *task, own.format(1), ":", "-n", "1", *task, own.format(2)]
    job = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert job.returncode == 2 and "--mpi=none" in job.stderr
    assert not list(Path().glob("run*"))
