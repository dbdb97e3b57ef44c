"""What an unattended run meets: kills, signals, damaged files, too little memory and absurd input."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from runs import CONFIG, ONE_CORE, evaluate, nnlm, refusal, snapshot, start, train, train_arguments
from series import LINEAR, noise, write_series

from nnlm import build

pytestmark = pytest.mark.usefixtures("project")

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        (["check_kills.py", "--kills=8"], "ended as the undisturbed one"),
        (["check_fuzz.py", "--cases=6"], "of 6"),
    ],
    ids=["kills", "fuzz"],
)
def test_a_short_round_of_a_check_passes(command, last_line):
    result = subprocess.run(
        [sys.executable, SCRIPTS / command[0], *command[1:]], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.rstrip().endswith(last_line)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_outside_training_leaves_no_file(number):
    os.mkfifo("pipe")
    before = snapshot()
    inherited = signal.signal(number, signal.SIG_DFL)  # a background job ignores SIGINT
    process = start("prepare", "text", "pipe", "-o", "new.h5")
    signal.signal(number, inherited)
    with Path("pipe").open("w"):
        assert snapshot() != before  # the corpus has been begun
        process.send_signal(number)
    assert (process.communicate()[1], process.returncode) == ("nnlm: interrupted\n", 128 + number)
    assert snapshot() == before


@pytest.mark.parametrize(
    "command",
    [
        ("prepare", "text", "train.txt", "-o", "old.h5"),
        ("predict", "run", "test.txt", "-o", "old.csv", *ONE_CORE),
        ("export", "run", "old.safetensors"),
    ],
    ids=lambda command: command[0],
)
def test_a_full_disk_keeps_the_old_output(trained, command, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Path(next(word for word in command if word.startswith("old"))).write_text("must survive")
    before = snapshot()
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left on device" in nnlm(*command, code=1).stderr
    assert snapshot() == before


def test_files_are_read_where_hdf5_must_lock_them_and_cannot(trained, monkeypatch):
    monkeypatch.setenv("HDF5_USE_FILE_LOCKING", "TRUE")
    with Path("run/best.h5").open() as model, Path("run/data/valid.h5").open() as corpus:
        for file in (model, corpus):
            fcntl.flock(file, fcntl.LOCK_EX)  # so HDF5's own flock fails, as on a file system without locks
        out, log = start("eval", "run", "--json", *ONE_CORE).communicate()
    assert out, log
    assert json.loads(out) == evaluate("run")


def test_a_run_folder_that_cannot_be_made_is_a_failure():
    assert "cannot make the run folder" in train("output=train.txt/run", code=1).stderr


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("model.layers.1.size=2000000000", "The largest is 'fsmn1.linear.weight', of 16 x 2000000000"),
        ("model.layers.1.order=2000000000", "The largest is 'fsmn1.memory.filter'"),
        ("model.layers.1.stride=2000000000", "lower batch_size"),
        ("model.layers.2.noise=2000000000", "or noise"),
        ("training.batch_size=2000000000", "lower batch_size"),
        ("training.chunk_size=2000000000", "chunk_size"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_takes_memory(setting, advice, monkeypatch):
    monkeypatch.setattr("nnlm.backend.cpu.device.CpuDevice.memory_bytes", lambda _: 10**9)
    tracemalloc.start()
    try:
        assert advice in refusal(*train_arguments(setting))
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def _link(file, name):
    file[name] = h5py.ExternalLink("other.h5", "/values")


def _virtual(file, name):
    layout = h5py.VirtualLayout((3,), np.int32)
    layout[:] = h5py.VirtualSource("gone.h5", "values", (3,))
    file.create_virtual_dataset(name, layout)


def _external(file, name):
    file.create_dataset(name, (3,), np.int32, external="train.txt")


@pytest.mark.parametrize("place", [_link, _virtual, _external])
@pytest.mark.parametrize(
    ("path", "name"), [("run/data/valid.h5", "tokens/data"), ("run/best.h5", "parameters/output.bias")]
)
def test_data_in_another_file_is_refused(trained, path, name, place):
    with h5py.File("other.h5", "w") as other, h5py.File(path, "r+") as file:
        other["values"] = file.pop(name)[()]
        place(file, name)
    assert f"{path}: '{name}' is an external link" in refusal("eval", "run", "run/data/valid.h5")


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("run/best.h5", b'"activation": "relu"', b'"activation": "tanh"'),
        ("run/data/valid.h5", b"<unk>", b"<ink>"),
        ("run/data/valid.h5", np.int32([3, 4]).tobytes(), np.int32([4, 3]).tobytes()),
    ],
    ids=["config", "vocabulary", "numbers"],
)
def test_damage_that_looks_like_data_is_found(trained, path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))
    assert "damaged" in refusal("eval", "run", "run/data/valid.h5")


def test_a_prepared_corpus_may_still_be_edited(trained):
    before = evaluate("run", "run/data/valid.h5")
    with h5py.File("run/data/valid.h5", "r+") as file:
        file.attrs["note"], file["keys"] = "mine", [f"s{n}" for n in range(before["sequences"])]
        file["keys"].attrs["crc32"] = file["keys"].attrs[b"caf\xe9"] = 1
        file["tokens/vocabulary"] = list(file["tokens"].pop("vocabulary").asstr())
    assert evaluate("run", "run/data/valid.h5") == before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("progress", '{"step": "many"}', "damaged"),
        ("progress", "3", "damaged"),
        ("streams/tokens/counts", [1, 2], "damaged"),
        ("parameters/output.bias", np.full((7, 1), np.nan), "damaged"),
        ("progress", lambda old: old.replace(b'"chunk": 0', b'"chunk": 999'), "no chunk 999"),
        ("training/optimizer", 1, "lacks the state"),
    ],
)
def test_a_checkpoint_with_foreign_content_is_not_resumed(trained, name, value, message):
    with h5py.File("run/last.h5", "r+") as file:
        old = file.pop(name)
        file[name] = value(old[()]) if callable(value) else value
    assert message in refusal(*train_arguments(epochs=3))


@pytest.mark.parametrize("damage", [b"3", b"\xff", b'{"tokens": 1}'])
def test_damaged_small_files_do_not_stop_a_run(trained, damage):
    expected = train().stdout
    Path("run/test.json").write_bytes(damage)
    assert train().stdout == expected
    Path("run/metrics.jsonl").write_bytes(damage)
    assert "finished" in train(epochs=3).stderr


def test_a_newer_checkpoint_is_refused(trained):
    with h5py.File("run/best.h5", "r+") as file:
        file.attrs["version"] = 5
    assert "format version 5" in refusal("eval", "run")


def test_nan_features_are_located():
    features = noise(0, 2)
    features[2][5, 1] = np.nan
    write_series(LINEAR, features=features)
    assert "sequence 2, frame 5" in refusal(*train_arguments())


def test_figures_that_are_not_finite_are_null_in_json():
    write_series("[{type: mse, from: [features, targets@-1]}]")
    model = build("config.yaml", device="cpu", threads=1)
    model.parameters = np.full_like(model.parameters, 1e9)
    model.save("wild.h5")
    line = nnlm("eval", "wild.h5", "train.h5", "--closed-loop", "--json", *ONE_CORE).stdout
    assert json.loads(line, parse_constant=pytest.fail)["rmse"] is None


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "#" * 2**20, "the limit is 1 MiB"),
        (ALIASES, "more than 200,000 values"),
        (MERGES, "more than 200,000 values"),
        ("model: " + "[" * 100_000, "nested too deeply"),
        ("model: &a [*a]", "nested too deeply"),
        (
            "model: {blocks: {a: [block: a]}, layers: [block: a]}\ndata: {train: train.txt}",
            "more than 32 deep",
        ),
        (
            "model: {blocks: {a: [type: dropout]}, layers: [{block: a, repeat: 2000000000}]}\n"
            "data: {train: train.txt}",
            "more than 2000 layers",
        ),
    ],
    ids=["size", "aliases", "merges", "brackets", "cycle", "blocks", "layers"],
)
def test_the_limits_of_a_config(text, message):
    Path("config.yaml").write_text(text)
    assert message in refusal("info", "config.yaml")


@pytest.mark.parametrize(
    "command",
    [
        ("score", "run"),
        ("rescore", "run"),
        ("prepare", "table", "-o", "x.h5"),
        ("prepare", "kaldi", "-o", "x.h5"),
    ],
    ids=" ".join,
)
def test_the_limit_of_a_line(trained, command):
    name = "long.scp" if "kaldi" in command else "long.txt"
    Path(name).write_text("a " * (2**23 + 1))
    assert f"{name}, line 1: over 16 MiB" in refusal(*command, name)


def test_a_checkpoint_whose_groups_link_to_each_other_is_refused(trained):
    with h5py.File("run/best.h5", "r+") as file:
        group = file["parameters"]
        for _ in range(40):
            group["second"] = group = group.create_group("first")
    assert "second link" in refusal("eval", "run")
