"""A type checker, and so an editor, knows each call's keywords, their types, and which are required."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A line with a comment must give the error that it names, and no other line may give any.
PROGRAM = """\
import nnlm

model = nnlm.load("run")
nnlm.prepare_audio(["a.wav"], output="a.h5", mel_bins=80, threads=2)
nnlm.train({"model": {}}, ["training.epochs=1"], device="cpu")
best: dict[str, str] = model.rescore("lists", also=[model, "other"], merge=3).best
scores: list[float] = model.score(["a b"], normalized=False)
model.evaluate(mode="streamed", cache=nnlm.Cache(100))
nnlm.Decoder(["<blank>", "a"], beam=8)
nnlm.prepare_audio("a.wav", output="a.h5", mel_bin=80)  # call-arg
nnlm.prepare_audio("a.wav")  # call-arg
nnlm.prepare_audio("a.wav", output="a.h5", mel_bins="80")  # arg-type
model.rescore()  # call-arg
model.rescore("lists", marge=3)  # call-arg
model.score(["a b"], normalised=False)  # call-arg
model.evaluate(mode="shuffled")  # arg-type
nnlm.Decoder(["<blank>", "a"], beam=None)  # arg-type
nnlm.Decodr  # attr-defined
"""


def test_mypy_passes_right_calls_and_fails_wrong_ones(tmp_path):
    command = [sys.executable, "-m", "mypy", "-c", PROGRAM, "--config-file=", "--follow-imports=silent"]
    command.append(f"--cache-dir={tmp_path}")  # other settings would spoil the project's own cache
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r"^<string>:(\d+): error: .*\[([\w-]+)\]$", output, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(number), line.partition("# ")[2]) for number, line in lines if "#" in line], output
