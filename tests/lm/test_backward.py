"""`data.reverse`: a backward model is a forward model of the text with each line turned."""

from pathlib import Path

import numpy as np
import pytest
from language_rig import arpa, generate, score, scores
from runs import ONE_CORE, bits, evaluate, nnlm, refusal, train, train_arguments

from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

LINES = "a b c zz\n\né\nd d a\n"


def turned(text):
    return "".join(" ".join(line.split()[::-1]) + "\n" for line in text.splitlines())


@pytest.fixture(params=["unordered", "streamed"])
def twins(request):
    """`run` is trained with data.reverse, and `twin` on turned files."""
    for split in ("train", "valid", "test"):
        Path(f"{split}.turned").write_text(turned(Path(f"{split}.txt").read_text("utf-8")), "utf-8")
    train("data.reverse=true", mode=request.param)
    files = [f"data.{split}={split}.turned" for split in ("train", "valid", "test")]
    train(*files, "output=twin", mode=request.param)


def test_it_trains_evaluates_scores_and_samples_as_its_twin(twins):
    assert bits("run") == bits("twin")
    assert evaluate("run", "test.txt")["log_prob"] == evaluate("twin", "test.turned")["log_prob"]
    assert scores(LINES) == pytest.approx(scores(turned(LINES), run="twin"))
    own = score(LINES, "--per-token").stdout.splitlines()
    twin = score(turned(LINES), "--per-token", run="twin").stdout.splitlines()
    for line, (*words, end) in zip(own, map(str.split, twin), strict=True):
        assert np.array(line.split(), float) == pytest.approx(np.array([*words[::-1], end], float))
    sampled = generate("--seed", 1, "--count", 5, "--prompt", "a b")
    twin = generate("--seed", 1, "--count", 5, "--prompt", "b a", run="twin")
    assert sampled == turned("\n".join(twin)).splitlines()


def test_what_reads_from_left_to_right_refuses_it():
    train("data.reverse=true", epochs=1)
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("tokens.txt").write_text("<blank>\n|\na\n")
    np.savez("scores.npz", one=np.zeros((4, 3), np.float32))
    Path("lattices").mkdir()
    Path("lattices/one.slf").write_text("N=2 L=1\nI=0\nI=1\nJ=0 S=0 E=1 W=a a=-1 l=-1\n")
    for command in (
        ("eval", "run", "--ngram", "lm.arpa"),
        ("decode", "--tokens", "tokens.txt", "scores.npz", "--lm", "run"),
        ("rescore", "run", "lattices"),
    ):
        assert "data.reverse" in nnlm(*command, *ONE_CORE, code=2).stderr
    assert "data.reverse" in refusal("export", "run", "lm.onnx", "--format", "sherpa")
    assert "data.reverse was true, and is now false" in refusal(*train_arguments(epochs=1))


def test_an_adapted_model_keeps_its_direction_or_says_that_it_turns():
    train("data.reverse=true", max_steps=1)
    Path("short.txt").write_text("a b c\n")
    Path("adapt.yaml").write_text("init_from: run\ndata: {train: short.txt}\n")

    def adapt(output, *settings, steps=1):
        log = train(f"output={output}", *settings, config="adapt.yaml", max_steps=steps).stderr
        backward = load_checkpoint(Path(output)).graph.schema["tokens"].backward
        return backward, "set data.reverse: true" in log

    assert adapt("kept") == adapt("kept", steps=2) == (True, False)
    assert adapt("turned", "data.reverse=false") == (False, True)
    assert adapt("turned", steps=2) == (False, False)
