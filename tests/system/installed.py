"""Another install of nnlm gives this one's results, in every command and with every extra.

scripts/check_install.sh runs this file, with NNLM_BIN naming that install's folder of programs.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import safetensors.numpy
from every_command import COMMANDS, arguments, write_inputs
from recorded import RATE, encode, record, wav_bytes
from runs import nnlm, train_arguments

from nnlm import build

BIN = Path(os.environ["NNLM_BIN"])
GIVEN = {"score": {"text": "test.txt"}, "generate": {"seed": "1"}, "prepare audio": {"inputs": "noise.wav"}}
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


def noise(rate=RATE):
    """It leaves no band empty, whose features each processor's rounding would decide."""
    return np.random.default_rng(0).integers(-9000, 9000, rate // 2, np.int16)


@pytest.fixture(autouse=True)
def _inputs(trained):
    write_inputs()
    record("noise.wav", noise())


def run(program, *words, code=0):
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    own |= {"NUMBA_CACHE_DIR": str(BIN.parent / "kernels"), "PATH": f"{BIN}{os.pathsep}{own['PATH']}"}
    job = subprocess.run([BIN / program, *words], env=own, input="", capture_output=True, text=True)
    assert job.returncode == code and "Traceback" not in job.stderr, job.stderr
    return job


def parts_of_text(text):
    pieces = NUMBER.split(text)
    return {"words": np.array(pieces[::2]), "numbers": np.array(pieces[1::2], float)}


def parts_of(path):
    """A file's arrays. Of one that holds times or a library's version, only whether it has content."""
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            return {name: file[name][()] for name in names if getattr(file[name], "ndim", 0)}
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".onnx":  # by place, since a constant's name is a hash that its last bits change
        return dict(enumerate(map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)))
    if path.name in ("new.txt", "new.ctm", "new.csv", "new.arpa"):
        return parts_of_text(path.read_text("utf-8"))
    return {"has content": np.array(path.stat().st_size > 0)}


def assert_close(found, expected, what):
    assert found.keys() == expected.keys(), what
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=2e-3, atol=2e-3, err_msg=f"{what}: {name}")
        else:
            np.testing.assert_array_equal(found[name], values, f"{what}: {name}")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def printed_by_both(*words):
    """It also checks that they write the same files."""
    before, here = files(), shutil.copytree(".", f"{Path.cwd()}-here")
    found = run("nnlm", *words).stdout
    written = {path: parts_of(path) for path, content in files().items() if before.get(path) != content}
    with chdir(here):
        expected = nnlm(*words).stdout
        assert files().keys() == before.keys() | written.keys()
        for path, parts in written.items():
            assert_close(parts, parts_of(path), path)
    assert found or written
    return found, expected


def assert_same(*words):
    assert_close(*map(parts_of_text, printed_by_both(*words)), "standard output")


def test_it_is_another_install_with_these_commands():
    code = "import nnlm; print(nnlm.__file__)"
    assert Path(run("python", "-c", code).stdout.strip()).is_relative_to(BIN.parent)
    listed = re.findall(r"^  (\w+)  ", run("nnlm", "--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert set(listed) == {command.split()[0] for command in COMMANDS}


@pytest.mark.parametrize("command", COMMANDS)
def test_command(command):
    if command == "schema":  # whose layout is pydantic's
        found, expected = (json.loads(text)["properties"].keys() for text in printed_by_both(command))
        assert found == expected
    elif command == "train":
        assert_same(*train_arguments("output=new"))
    else:
        assert_same(*arguments(command, **GIVEN.get(command, {})))


@pytest.mark.parametrize(
    "line",
    [
        "export run new.onnx",
        "export detector new.onnx --format silero",
        "prepare text train.txt --units sentencepiece --vocab-size 12 -o new.h5",
    ],
)
def test_extra(line):
    assert_same(*shlex.split(line))


def test_openwakeword():
    Path("regions").write_text("noise 0.1 0.3 word\n")
    assert_same("prepare", "audio", "noise.wav", "--encoder=openwakeword", "--regions=regions", "-onew.h5")
    layers = "[{type: softmax, init_std: 0.001}]"
    Path("wake.yaml").write_text(f"model: {{layers: {layers}}}\ndata: {{train: new.h5}}\n")
    build("wake.yaml", device="cpu", threads=1).save("wake.h5")
    log = run("nnlm", "export", "wake.h5", "new.tflite", "--threshold=0.99").stderr
    assert "checked in pyopen-wakeword" in log


def test_audio_formats():
    encode("mpeg.mp3", noise(), "mp3", "libmp3lame")
    record("wide.flac", noise(44100), 44100)
    record("eight.opus", np.tile(noise()[:, None], 8), format="OGG", subtype="OPUS")
    content, tags = wav_bytes(noise()), b"LIST\x12\0\0\0INFOINAM\x06\0\0\0" + "Cafés\0".encode("latin-1")
    size = (len(content) + len(tags) - 8).to_bytes(4, "little")
    Path("latin1.wav").write_bytes(content[:4] + size + content[8:36] + tags + content[36:])
    names = "latin1.wav", "mpeg.mp3", "wide.flac", "eight.opus"
    assert_same("prepare", "audio", *names, "--high-frequency=3500", "-o", "new.h5")  # MP3 drops the top


def test_ngram():
    assert_same("eval", "run", "--ngram=lm.arpa")


def test_ranks():
    log = run("mpiexec", "-n", "2", "nnlm", *train_arguments("output=new")).stderr
    assert "on each of 2 ranks" in log and Path("new/best.h5").exists()


def test_vector_code():
    """Its widths take whole tiles and broken ones."""
    hidden = (
        "{type: lstm, size: 28}, {type: attention, heads: 2, order: 20}, {type: fsmn, size: 52, order: 5}"
    )
    layers = f"model.layers=[{{type: embedding, size: 36}}, {hidden}, {{type: softmax}}]"
    assert_same(*train_arguments(layers, "output=new", optimizer="{type: sgd, learning_rate: 0.5}"))
