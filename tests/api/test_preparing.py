"""Making corpora from Python. The commands' own tests cover the formats."""

import json
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from runs import nnlm as run

import nnlm
from nnlm.data.speech.frontend import Frontend
from nnlm.requests.preparing import PrepareAudioRequest

pytestmark = pytest.mark.usefixtures("project")


def contents(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()].tolist() for name in names if isinstance(file[name], h5py.Dataset)}


def assert_as_the_command(report, *arguments):
    made = contents(json.loads(json.dumps(report))["output"])
    assert run("prepare", *arguments, "-o", report.output).stdout == report.summary() + "\n"
    assert contents(report.output) == made


def test_init_says_where_the_config_is():
    report = nnlm.init("demo")
    assert report.config == Path("demo/config.yaml")
    assert nnlm.info(report.config).layers[1].type == "dropout"


@pytest.mark.parametrize("container", [list, iter, np.array])
def test_sentences_give_the_corpus_of_a_file_that_holds_them(container):
    lines = Path("train.txt").read_text("utf-8").splitlines(keepends=True) * 20  # several blocks
    Path("long.txt").write_text("".join(lines), "utf-8")
    report = nnlm.prepare_text(lines=container(lines), output="out.h5", vocab_size=5)
    assert (report.sentences, report.words) == (
        sum(map(bool, map(str.split, lines))),
        len("".join(lines).split()),
    )
    assert_as_the_command(report, "text", "long.txt", "--vocab-size=5")


def test_a_string_is_one_sentence_and_never_a_path():
    report = nnlm.prepare_text(lines=["train.txt", "a\nb\r\n", ""], output="out.h5")
    assert (report["sentences"], report["words"]) == (2, 3)
    assert b"train.txt" in contents("out.h5")["tokens/vocabulary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lines": "a b"}, "`lines` is 'a b'; give a list of strings"),
        ({"lines": [["a", "b"]]}, "give each sentence as one string"),
        ({"lines": ["a", "b\0"]}, "sentences, line 2: a NUL"),
        ({"lines": ["a \ud800"]}, "sentences, line 1: .* not UTF-8"),
        ({"lines": []}, "sentences is empty"),
        ({"lines": ["a"], "inputs": "train.txt"}, "either files or `lines`"),
        ({}, "no text to prepare"),
        ({"inputs": "train.txt", "units": "sentencepiece"}, "`vocab_size`"),
        ({"inputs": "out.h5"}, "also an input"),
    ],
)
def test_wrong_text_is_refused_in_pythons_terms(arguments, message):
    Path("out.h5").write_text("kept")
    with pytest.raises(nnlm.InputError, match=message):
        nnlm.prepare_text(**arguments, output="out.h5")
    assert Path("out.h5").read_text() == "kept"


@pytest.mark.parametrize("features", [["x", 2], "x,2", np.array([1, 2]), range(1, 3)])
def test_columns_are_lists_of_names_or_numbers(features):
    Path("in.csv").write_text('x,y,"z, in m",w,trial\n1,2,3,4,a\n5,6,7,8,b\n')
    report = nnlm.prepare_table(
        "in.csv", output="out.h5", features=features, targets=["z, in m"], streams={"more": 4}, sequence=5
    )
    found = contents("out.h5")
    assert [found[f"{name}/data"] for name in report.streams] == [[[1, 2], [5, 6]], [[3], [7]], [[4], [8]]]
    assert_as_the_command(
        report, "table", "in.csv", "--features=x,y", "--targets=3", "--stream=more=w", "--sequence=trial"
    )


def test_audio_and_features_are_prepared_as_by_the_commands():
    soundfile.write("key.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 16000)
    Path("in.ark").write_text("key [\n1 2\n3 1 ]\n")
    Path("text").write_text("key ab\n")
    audio = nnlm.prepare_audio(
        "key.wav", output="a.h5", labels="text", mel_bins=np.int64(23), snip_edges=False
    )
    assert (audio.sequences, audio.frames, audio.width) == (1, 50, 23)
    assert_as_the_command(audio, "audio", "key.wav", "--labels=text", "--mel-bins=23", "--no-snip-edges")
    kaldi = nnlm.prepare_kaldi([Path("in.ark")], output="k.h5", transcripts=["text"], units="chars")
    assert (kaldi.frames, kaldi.targets) == (2, "transcripts of 2 symbols")
    assert_as_the_command(kaldi, "kaldi", "in.ark", "--transcripts=text", "--units=chars")
    with pytest.raises(nnlm.InputError, match="`mel_bins=2`: should be greater than or equal to 3"):
        nnlm.prepare_audio("key.wav", output="a.h5", mel_bins=2)


def test_the_requests_defaults_are_the_frontends():
    defaults = {each.name: each.default for each in fields(PrepareAudioRequest)}
    assert Frontend(round_samples=True).model_dump().items() <= defaults.items()
