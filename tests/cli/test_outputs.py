"""No failure and no choice of output damages a file, whichever command writes it."""

import csv
import errno
import gzip
import lzma
import os
import stat
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import kaldi_native_io
import numpy as np
import pytest
from every_command import COMMANDS, WRITTEN, arguments, commands_with, good, write_inputs
from language_rig import CPU, score
from runs import ONE_CORE, evaluate, nnlm, refusal, snapshot, train
from series import integers, noise, write_corpus
from speech import (
    FRAMING,
    KEYS,
    LENGTHS,
    SUBSAMPLE,
    assert_same,
    predict,
    predict_text,
    write_config,
    write_utterances,
)

from nnlm import InputError, build, load
from nnlm.api.predicting import open_for, predict_pieces
from nnlm.cli.main import main

pytestmark = pytest.mark.usefixtures("project")

WRITERS = [command for command in commands_with("output") if command != "train"]  # whose output is a folder
each_writer = pytest.mark.parametrize("command", WRITERS)
STREAM_FORMATS = {"export": ["--format=safetensors"]}


@pytest.fixture(autouse=True)
def _inputs(project):
    write_inputs()


def files_read(command):
    """Those behind the command's required paths."""
    inside = {"checkpoint": "best.h5", "runs": "metrics.jsonl"}
    return [
        Path(good(command)[parameter.name], inside.get(parameter.name, ""))
        for parameter in COMMANDS[command].params
        if (parameter.required or parameter.name == "checkpoint")
        and isinstance(parameter.type, click.Path)
        and parameter.name not in WRITTEN
    ]


def written(command):
    """A name of the right suffix, and what the command writes under it."""
    name = good(command)["output"]
    nnlm(*arguments(command, output=name))
    return Path(name), Path(name).read_bytes()


@each_writer
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_output_is_never_an_input_under_any_name(trained, command, link):
    alias = Path(good(command)["output"])
    assert files_read(command)
    for path in files_read(command):
        link(path, alias)
        assert "also an input" in refusal(*arguments(command, output=str(alias)))
        alias.unlink()


@pytest.mark.parametrize("command", [command for command in COMMANDS if files_read(command)])
def test_standard_output_is_never_an_input(trained, command, monkeypatch, capsys):
    for path in files_read(command):
        before = snapshot()
        with path.open("a") as appended, monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "stdout", appended)
            main(arguments(command))
        assert (stop.value.code, snapshot()) == (2, before)
        assert "standard output is also an input" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_leaves_every_file_as_it_was(trained, command, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    words = arguments(command, output=good(command)["output"]) if command in WRITERS else arguments(command)
    if command in WRITERS:
        Path(good(command)["output"]).write_text("must survive")
    before = {path: content[0] for path, content in snapshot().items() if content}
    monkeypatch.setattr(os, "fsync", fail)
    writes = command in (*WRITERS, "init", "train", "info")  # the last prepares a config's text
    result = nnlm(*words, *["--set=training.epochs=3"] if command == "train" else [], code=int(writes))
    assert ("No space left" in result.stderr) == writes
    if command == "train":
        del before[Path("run/test.json")]  # it is of the shorter run
    assert {path: path.read_bytes() for path in before} == before
    assert not list(Path().rglob("*.nnlm-tmp"))


@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_rewritten_file_keeps_its_mode(trained, command, mode):
    path = Path(good(command)["output"])
    path.write_text("old")
    path.chmod(mode)
    assert written(command)[1] != b"old"
    assert stat.S_IMODE(path.stat().st_mode) == mode


def is_hdf5(content):
    return content.startswith(b"\x89HDF")


def same(found, expected):
    """safetensors writes its metadata in any order."""
    return sorted(found) == sorted(expected) and found[-20:] == expected[-20:]


@pytest.mark.slow
@each_writer
@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".XZ", lzma)])
def test_a_suffix_compresses(trained, command, suffix, module):
    path, expected = written(command)
    words = arguments(command, output=f"{path}{suffix}")
    if is_hdf5(expected):
        assert "leave that suffix out" in refusal(*words)
    else:
        nnlm(*words)
        assert same(module.decompress(Path(f"{path}{suffix}").read_bytes()), expected)


@pytest.mark.slow
@each_writer
def test_streams_are_written_as_streams(trained, command):
    _, expected = written(command)
    options = STREAM_FORMATS.get(command, [])
    os.mkfifo("fifo")
    with Path("all").open("ab", buffering=0) as appended:
        appended.write(b"before")
        names = ["-", "/dev/stdout", f"/dev/fd/{appended.fileno()}", "fifo"]
        if is_hdf5(expected):
            assert all("HDF5 can't be written" in refusal(*arguments(command, output=name)) for name in names)
            return
        with ThreadPoolExecutor(1) as reader:
            piped = reader.submit(Path("fifo").read_bytes)
            dash, stdout, *_ = (
                nnlm(*arguments(command, output=name), *options).stdout_bytes for name in names
            )
        appended.write(b"after")
    kept = Path("all").read_bytes()
    assert kept.startswith(b"before") and kept.endswith(b"after")
    assert all(same(found, expected) for found in (dash, stdout, piped.result(), kept[6:-5]))


@each_writer
def test_a_kaldi_specifier_is_never_taken_for_a_file_name(trained, command):
    words = arguments(command, output=f"ark:{good(command)['output']}")
    if command in ("predict", "rescore", "decode"):
        nnlm(*words)
        assert Path(good(command)["output"]).stat().st_size
    else:
        assert "names a Kaldi table" in refusal(*words)
    assert not list(Path().glob("ark:*"))


@pytest.fixture
def acoustic_model():
    write_utterances(integers(1, 0, 3, LENGTHS), ["oh yes", "new york", "=1+1"])
    write_config()
    train(*FRAMING)


def read_table(specifier):
    with kaldi_native_io.SequentialFloatMatrixReader(specifier) as reader:
        return {key: matrix.copy() for key, matrix in reader}


@pytest.mark.parametrize(
    ("output", "read_as"),
    [
        ("ark:x", "ark:x"),
        ("ark,t:x", "ark,t:x"),
        ("ark,scp:x,x.scp", "scp:x.scp"),
        ("t,ark,scp:x, x.scp", "scp:x.scp"),
        ("x.ark.gz", "ark:gzip -dc x.ark.gz |"),
        ("ark:| gzip -c > x.gz", "ark:gzip -dc x.gz |"),
    ],
)
def test_kaldi_reads_what_a_specifier_writes(acoustic_model, output, read_as):
    nnlm("predict", "run", "train.h5", "-o", output, "--prior-scale=0", "--allow-pipes", *ONE_CORE)
    found = read_table(read_as)
    assert list(found) == KEYS
    assert_same(found.values(), predict("train.h5"))
    assert (Path("x").exists() and b"[" in Path("x").read_bytes()[:8]) == ("t," in output or ",t" in output)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("ark:| touch ran", "is a shell command"),
        ("scp:x.scp", "give ark:FILE"),
        ("ark,scp:x", "lacks a file name"),
        ("ark,scp:-,x.scp", "plain file of its own"),
        ("ark,scp:x,./x", "plain file of its own"),
        ("ark,scp:x,train.h5", "also an input"),
    ],
)
def test_a_specifier_that_cannot_work_is_refused(acoustic_model, output, message):
    assert message in refusal("predict", "run", "train.h5", "-o", output, *ONE_CORE)


def test_a_command_that_fails_fails_the_prediction(acoustic_model):
    words = ["predict", "run", "train.h5", "-o", "ark:| exit 3", "--allow-pipes", *ONE_CORE]
    assert "failed with status 3" in nnlm(*words, code=1).stderr


@pytest.mark.parametrize("data", ["ark:f.ark", "f.ark", "f.scp"])
def test_features_are_not_overwritten(acoustic_model, data):
    with kaldi_native_io.FloatMatrixWriter("ark,scp:f.ark,f.scp") as writer:
        writer.write("key", np.ones((4, 3), np.float32))
    for output in "f.ark", "ark:f.ark":
        assert "also an input" in refusal("predict", "run", data, "-o", output, *ONE_CORE)
    assert "also an input" in refusal("prepare", "kaldi", data, "-o", "f.ark", "--skip-bad")


def test_frames_can_be_written_at_the_inputs_rate(acoustic_model):
    expected = [
        rows.repeat(SUBSAMPLE, 0)[:length] for rows, length in zip(predict("train.h5"), LENGTHS, strict=True)
    ]
    assert_same(predict("train.h5", "--input-rate", "--chunk-size=2"), expected)
    nnlm("predict", "run", "train.h5", "-o", "x.ark", "--prior-scale=0", "--input-rate", *ONE_CORE)
    assert_same(read_table("ark:x.ark").values(), expected)


def test_a_label_with_a_space_is_one_word_that_is_read_back(acoustic_model):
    found = predict_text("train.h5", "--input-rate")
    assert [len(found[key]) for key in KEYS] == list(LENGTHS)
    labels = sorted({label for key in KEYS for label in found[key]})
    assert "oh_yes" in labels
    write_utterances(
        [np.array([labels.index(label) for label in found[key]]) for key in KEYS], labels, "own.h5"
    )
    assert evaluate("run", "own.h5")["accuracy"] == 100


@pytest.mark.parametrize(("name", "separator"), [("x.csv", ","), ("x.tsv", "\t")])
def test_no_cell_is_a_formula(acoustic_model, name, separator):
    keys = ["=1+1", "@SUM(1)", "+cmd", "-2+3", "-7", "a=b"]
    write_corpus("keyed.h5", keys, features=noise(0, 3, [1] * 6))
    nnlm("predict", "run", "keyed.h5", "-o", name, *ONE_CORE)
    header, *rows = csv.reader(Path(name).read_text().splitlines(), delimiter=separator)
    assert header[2:] == ["oh yes", "new york", "'=1+1"]
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(1)", "'+cmd", "'-2+3", "-7", "a=b"]
    assert all(float(cell) <= 0 for row in rows for cell in row[2:])


def test_a_blank_line_has_no_key_and_gets_no_score(trained):
    assert score("u1 a\n\n \t\nu2\n", "--keys").stdout == score("u1 a\nu2\n", "--keys").stdout


def test_predicting_a_large_vocabulary_holds_few_frames_at_once(monkeypatch):
    monkeypatch.setattr("nnlm.api.predicting._HELD_VALUES", 1 << 16)
    words = 20_000
    Path("train.txt").write_text(" ".join(map(str, range(words))))
    Path("test.txt").write_text(" ".join(map(str, range(600))))
    model = build("config.yaml", **CPU)
    with open_for(model, "test.txt") as corpus:
        tracemalloc.start()
        try:
            frames = sum(len(piece.outputs["output"]) for piece in predict_pieces(model, corpus))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert frames == 601 and peak < 100 * words * 4  # less than 100 frames' log-probabilities


@pytest.mark.parametrize("name", ["new.safetensors", "new.txt"])
def test_a_corpus_does_not_take_the_suffix_of_another_format(name):
    assert "would hold a corpus" in refusal("prepare", "text", "train.txt", "-o", name)


def test_models_and_data_do_not_replace_each_other(trained):
    nnlm("prepare", "text", "train.txt", "-o", "corpus.h5")
    assert "is a model" in refusal("prepare", "text", "train.txt", "-o", "run/best.h5")
    model = load("run", device="cpu", threads=1)
    for name in "corpus.h5", "run/last.h5":
        with pytest.raises(InputError, match="would be replaced"):
            model.save(name)
    train("output=own", max_steps=1)
    assert "would be replaced" in refusal("export", "own", "train.txt")
