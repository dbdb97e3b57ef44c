"""The examples of the README and of each guide, run as printed on tiny stand-ins for a user's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from hatchling.builders.wheel import WheelBuilder
from manual import GUIDES, REFERENCE, ROOT, blocks, example, run_script
from prose import book
from recorded import RATE, record, sweep
from runs import ONE_CORE, nnlm, report, train

pytestmark = pytest.mark.usefixtures("project")

STAND_INS = f"""
nnlm() {{ if [ "$1" = train ]; then set -- "$@" --set training.max_steps=3; fi; command nnlm "$@"; }}
arecord() {{ head -c {2 * RATE} /dev/zero; }}
pip() {{ :; }}
"""


def follow(name, without=None, before=""):
    """Save a guide's configs under the names in their first lines, and run its commands."""
    for config in blocks(GUIDES / name, "yaml"):
        Path(config.splitlines()[0].removeprefix("# ")).write_text(config)
    commands = [block for block in blocks(GUIDES / name, "sh") if not (without and without in block)]
    return run_script(STAND_INS + before + "".join(commands))


def write(path, *lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def lines(path):
    return Path(path).read_text().splitlines()


def noise(seed):
    return np.random.default_rng(seed).uniform(-0.1, 0.1, 2 * RATE)


@pytest.fixture(scope="module")
def trained_demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides") / "demo"
    nnlm("init", folder)
    train(config=folder / "config.yaml")
    return folder


@pytest.fixture
def demo(trained_demo):
    """The real demo, whose model also stands in for the user's own."""
    shutil.copytree(trained_demo, "demo")
    shutil.copytree("demo/run", "exp/lm")


@pytest.mark.parametrize("name", ["nbest.md", "lattices.md", "decoding.md"])
def test_the_demo_model_chooses_what_the_reference_says(demo, name):
    script = blocks(REFERENCE / name, "sh")[0]
    assert run_script(script) == script.rpartition("# ")[2]


def test_the_readme():
    write("books/first.txt", book())
    printed = run_script(STAND_INS + example(ROOT / "README.md", "sh", "nnlm init"))
    assert "perplexity" in printed and float(printed.splitlines()[-1]) < 0
    assert Path("model.onnx").exists()


def test_training_a_language_model():
    write("books/first.txt", book())
    printed = follow("language-model.md").splitlines()
    assert sum(line.startswith("the girl") for line in printed) == 3
    network, ngram = (line for line in printed if line.startswith("lm/text/test.txt: perplexity"))
    assert network.split()[4] == ngram.split()[4]  # their tokens
    assert "0.004" in printed[-1] or "0.004" in printed[-2]


def write_lists():
    for split in "dev", "test":
        write(f"nbest/{split}/text", "a-1-1 value the", "a-1-2 the value", "a-2-1 the of", "a-2-2 the value")
        write(f"nbest/{split}/ac_cost", "a-1-1 10", "a-1-2 10.1", "a-2-1 10", "a-2-2 10.1")
        write(f"nbest/{split}/ref", "a-1 the value", "a-2 the value")


def test_rescoring(demo):
    train("data.reverse=true", "output=exp/backward", config="demo/config.yaml", max_steps=3)
    write("words.txt", "<eps> 0", "the 1", "value 2", "of 3")
    for split in "dev", "test":
        listed = (
            '{"text": "The of", "score": -1, "gpt2": -9}, {"text": "The value", "score": -1.2, "gpt2": -5}'
        )
        write(f"{split}.jsonl", f'{{"id": "utt", "hypotheses": [{listed}], "reference": "the value"}}')
        write(f"{split}.ref", "utt the value")
        write(f"decode_{split}/lat.1", "utt", "0 1 1 0,20,1", "1 2 3 0,30,1", "1 2 2 0,30.2,1", "2", "")
        run_script(f"gzip decode_{split}/lat.1")
    assert follow("rescoring.md").count("% oracle") == 11  # five runs with a tuning set, and one without
    assert lines("best.txt") == ["utt the value"]


def test_decoding(demo):
    symbols = ["<blank>", "|", *"abcdefghijklmnopqrstuvwxyz"]
    write("tokens.txt", *symbols)
    scores = 20 * np.eye(len(symbols))[[symbols.index(each) for each in "the|value"]]
    for split in "dev", "test":
        np.savez(f"{split}.npz", utt=scores)
        write(f"{split}.ref", "utt the value")
    write("my-wav2vec2/vocab.json", json.dumps({each: at for at, each in enumerate(symbols)}))
    assert "0.00% after" in follow("decoding.md")
    assert lines("best.txt") == ["utt the value"]
    assert [line.split()[2:5] for line in lines("test.ctm")] == [
        ["0.000", "0.060", "the"],
        ["0.080", "0.100", "value"],
    ]


def test_training_an_acoustic_model_and_exporting_it():
    for split in "train", "valid", "test":
        record(f"data/{split}/utt.wav", sweep())
        write(f"data/{split}/wav.scp", f"utt data/{split}/utt.wav")
        write(f"data/{split}/text", "utt a b")
    follow("acoustic-model.md", without="prepare kaldi")
    assert lines("transcripts.txt")[0].split()[0] == "utt"
    assert [line.split()[4] for line in lines("test.ctm")] == ["a", "b"]
    assert report("info", "dfsmn.yaml")["latency_frames"] == 50  # as the reference works out

    prepare = example(GUIDES / "acoustic-model.md", "sh", "prepare audio")
    options = "--mel-bins 80 --high-frequency -400 --no-snip-edges"
    assert options in (GUIDES / "export.md").read_text("utf-8")
    shutil.rmtree("exp")
    run_script(prepare.replace(" -o ", f" {options} -o "))
    train("output=exp/ctc", config="dfsmn.yaml", max_steps=1)
    run_script(example(GUIDES / "export.md", "sh", "sherpa-ctc"))
    assert [line.split()[0] for line in lines("asr.tokens.txt")] == ["<blk>", "▁", "a", "b"]


def test_detecting_speech():
    record("noise/hiss.wav", noise(0))
    record("meeting.flac", sweep())
    for split in "train", "valid", "test":
        record(f"calls/{split}/call.wav", sweep())
        write(f"{split}.rttm", "SPEAKER call 1 0.2 1.0 <NA> <NA> anna <NA> <NA>")
    for config in blocks(GUIDES / "voice-activity.md", "yaml"):
        Path(config.splitlines()[0].removeprefix("# ")).write_text(config)
    printed = ""
    for line in "".join(blocks(GUIDES / "voice-activity.md", "sh")).splitlines():  # too many for processes
        words = line.partition("nnlm ")[2].split()
        words += ["--set=training.max_steps=3"] * (words[0] == "train")
        printed += nnlm(*words, stdin=sweep().tobytes()).stdout
    assert printed.count("AUC") == 2
    assert all(Path(name).exists() for name in ("meeting.rttm", "pieces", "segments", "exp/vad/best.h5"))

    names = {"samples": sweep(), "blocks": np.array_split(sweep(), 7)}
    exec(example(GUIDES / "voice-activity.md", "python", "Detector"), names)
    assert names["live_events"] == names["events"]


def test_detecting_wake_words():
    record("noise/hiss.wav", noise(0))
    record("background/room.wav", noise(1))
    for split in "train", "valid":
        record(f"clips/{split}/anna-01.wav", sweep(seconds=2))
        record(f"clips/{split}/radio-17.wav", noise(2))
        Path(f"{split}.labels").write_text(example(GUIDES / "wake-words.md", "text", "anna"))
    follow("wake-words.md", without="recipes/")
    found = json.loads(Path("wake.json").read_text())
    assert (found["references"], found["background_seconds"], found["at_limit"]) == (
        1,
        pytest.approx(4, 0.1),
        None,
    )
    assert Path("misses.png").exists()


def test_modelling_a_time_series():
    header = example(GUIDES / "time-series.md", "text", "valve").splitlines()[0]
    parts = ["train"] * 30 + ["valid"] * 5 + ["test"] * 5
    numbers = np.random.default_rng(0).uniform(size=(len(parts), 3))
    write(
        "plant.csv",
        header,
        *(",".join([*map(str, row), part]) for row, part in zip(numbers, parts, strict=True)),
    )
    follow("time-series.md")
    assert lines("forecast.csv")[0] == "sequence,frame,level"
    assert len(lines("forecast.csv")) == len(lines("plant.csv"))


def test_using_python(demo):
    write_lists()
    exec("".join(blocks(GUIDES / "python.md", "python")), names := {})
    assert names["scores"][0] > names["scores"][1]
    assert names["perplexity"] == pytest.approx(
        json.loads(Path("demo/run/test.json").read_text())["perplexity"]
    )
    assert names["again"].best == names["report"].best == {"a-1": "the value", "a-2": "the value"}
    assert set(names["small"].vocabulary) >= {"name", "bound"}


def test_writing_a_layer(demo):
    page, package = GUIDES / "own-layer.md", ROOT / "examples/gate"
    assert blocks(page, "python") == [(package / "nnlm_gate.py").read_text()]
    assert example(page, "toml", "entry-points") in (package / "pyproject.toml").read_text()
    (wheel,) = WheelBuilder(str(package)).build(directory="dist", versions=["standard"])
    shutil.unpack_archive(wheel, "site", "zip")  # in place of pip
    follow("own-layer.md", before='export PYTHONPATH="$PWD/site${PYTHONPATH:+:$PYTHONPATH}"\n')
    assert "Sigmoid" in {node.op_type for node in onnx.load("gated.onnx").graph.node}


def test_exporting(demo):
    follow("export.md", without="--format")
    assert Path("small.onnx").stat().st_size < Path("model.onnx").stat().st_size / 3
    exec(example(GUIDES / "export.md", "python", "onnxruntime"), names := {})
    score = nnlm("score", "demo/run", *ONE_CORE, stdin="the value is returned").stdout
    assert names["total"] == pytest.approx(float(score), abs=1e-3)
