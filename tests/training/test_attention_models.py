"""The shipped Transformer and the manual's SAN-M, from training to use."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from language_rig import CPU
from pytest import approx
from runs import CHAIN_PERPLEXITY, evaluate, nnlm, refusal, report, train, train_arguments
from series import integers, noise, weights, write_corpus
from speech import assert_same, predict
from torch.nn import functional

from nnlm import load

pytestmark = pytest.mark.usefixtures("project")

ROOT = Path(__file__).parents[2]


def test_the_transformer_learns_and_every_way_of_scoring_agrees():
    files = "data.train=train.txt", "data.valid=valid.txt", "output=run"
    train(*files, config=ROOT / "configs/ptb-transformer.yaml", batch_size=4, chunk_size=16, epochs=2)
    assert evaluate("run", "test.txt")["perplexity"] < 1.15 * CHAIN_PERPLEXITY

    model, words = load("run", **CPU), Path("test.txt").read_text("utf-8").split()[:150]  # two windows
    state, total = None, 0.0
    for word, following in zip(["</s>", *words], [*words, "</s>"], strict=True):
        log_probs, (state,) = model.step_many([word], [state])
        total += log_probs[0, model.vocabulary.index(following)]
    assert model.score([" ".join(words)]) == approx([total], rel=1e-5)
    nnlm("export", "run", "model.onnx")  # which compares onnxruntime's outputs with its own


def simulate_san_m(features, w):
    """From the manual's formulas, with a whole table of scores."""

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def norm(name, x):
        return functional.layer_norm(x, [256], w[f"{name}.gain"], w[f"{name}.bias"])

    x, frames = linear("linear1", torch.tensor(features)), len(features)
    distance = torch.arange(frames)[:, None] - torch.arange(frames)
    for block in (f"san-m{number}" for number in range(1, 5)):
        normed = norm(f"{block}.layernorm1", x)
        q, k, v = (linear(f"{block}.attended.{name}", normed) for name in ("query", "key", "value"))
        bias = w[f"{block}.attended.heads.bias"][:, (4 + distance).clamp(0, 44)]
        bias = bias.masked_fill((distance < -4) | (distance > 40), -torch.inf)
        apart = (each.view(frames, 4, 64).transpose(0, 1) for each in (q, k, v))
        heads = functional.scaled_dot_product_attention(*apart, bias).transpose(0, 1).flatten(1)
        taps = zip([*range(9), -1, -2], w[f"{block}.memory.filter"], strict=True)
        memory = sum((distance == lag).double() @ v * tap for lag, tap in taps)
        x = x + linear(f"{block}.attended.projection", heads) + v + memory
        x = x + linear(f"{block}.down", linear(f"{block}.linear1", norm(f"{block}.layernorm2", x)).relu())
    return (norm("layernorm1", x) @ w["output.weight"].T + w["output.bias"].T).log_softmax(1).numpy()


def test_the_manuals_san_m_trains_streams_and_exports():
    examples = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/reference/layers.md").read_text("utf-8"), re.DOTALL
    )
    (example,) = [each for each in examples if "san-m" in each]
    Path("config.yaml").write_text(example + "data: {train: train.h5, normalize: none}\noutput: run\n")
    features = noise(0, 3, [70, 3, 18])
    write_corpus(
        "train.h5", None, {"targets": list("abc")}, features=features, targets=integers(1, 0, 3, [9, 1, 4])
    )
    assert report("info", "config.yaml")["latency_frames"] == 4 * 4
    train(batch_size=2, epochs=2)

    w = {name: torch.tensor(values).double() for name, values in weights().items()}
    expected = [simulate_san_m(np.float64(each), w) for each in features]
    assert_same(predict("train.h5"), expected)
    assert_same(predict("train.h5", "--batch-size", 1, "--chunk-size", 7), expected)

    model = load("run", **CPU)
    early, state = model.step(features[0][:30])
    late, _ = model.step(features[0][30:], state, final=True)
    assert_same([early, late], np.split(expected[0], [30 - 4 * 4]))
    nnlm("export", "run", "model.onnx")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("order: 3", "heads"),
        ("heads: 2", "order"),
        ("heads: 3, order: 3", "does not divide by 3 heads"),
        ("heads: 2, order: -1", "order"),
        ("heads: 2, order: 5000", "4096"),
        ("heads: 2, order: 3, lookahead: 1", "look"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    config = Path("config.yaml")
    config.write_text(config.read_text().replace("fsmn, size: 16, order: 3", f"attention, {settings}"))
    assert message in refusal(*train_arguments())
