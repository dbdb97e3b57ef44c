import gzip
import json
import math
import shutil
from pathlib import Path

import pytest
from runs import CHAIN_PERPLEXITY, WORDS, bits, evaluate, metrics, nnlm, refusal, report, train
from safetensors import safe_open

pytestmark = pytest.mark.usefixtures("project")

SYMBOLS = len(WORDS) + 1
HIDDEN_PARAMETERS = 4 * 8 + 2 * 8 * 16 + 16
PARAMETERS = SYMBOLS * 8 + HIDDEN_PARAMETERS + SYMBOLS * 17


def test_init_writes_a_project_that_trains():
    nnlm("init", "demo")
    nnlm("init", "demo")
    splits = [
        set(Path(f"demo/{name}.txt").read_text("utf-8").splitlines()) for name in ("train", "valid", "test")
    ]
    assert len(set.union(*splits)) == sum(map(len, splits)) > 1000
    train(config="demo/config.yaml", max_steps=3)
    assert evaluate("demo/run")["perplexity"] < report("info", "demo/run")["vocabulary_size"] / 2


def test_init_replaces_nothing():
    assert "config.yaml exists" in refusal("init", ".")
    assert "is a file" in refusal("init", "train.txt")


def test_prepare_reads_pipes_and_archives():
    Path("more.gz").write_bytes(gzip.compress(b"b a\n"))
    result = nnlm("prepare", "text", "-", "more.gz", "--vocab-size", 4, "-o", "x.h5", stdin="a b c\n\na\n")
    assert result.stdout.startswith("x.h5: 3 sentences, 6 words, 4 symbols, 1 words")
    facts = report("info", "x.h5")
    assert (facts["kind"], facts["sequences"], facts["streams"]["tokens"]["frames"]) == ("corpus", 3, 6)


def test_a_corpus_trains_as_its_text_does(trained):
    nnlm("prepare", "text", "train.txt", "-o", "train.h5")
    train("data.train=train.h5", "output=other")
    assert bits("other") == bits(trained)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["unordered", "streamed"])
@pytest.mark.parametrize("output", ["softmax", "nce"])
def test_a_model_reaches_the_entropy_of_its_source(output, mode):
    train(f"model.layers.2={{type: {output}}}", mode=mode, epochs=10, schedule="linear")
    figures = evaluate("run", "test.txt")
    assert figures["mode"] == mode
    assert figures["perplexity"] == pytest.approx(CHAIN_PERPLEXITY, rel=0.05)
    assert output == "softmax" or abs(figures["ln_z_mean"]) < 0.1


def test_eval_counts_tokens_and_oovs(trained):
    Path("new.txt").write_text("<s> a b </s>\n\nc zebra <unk> yak\n")
    figures = evaluate(trained, "new.txt")
    assert list(figures) == [
        *("data", "mode", "sequences", "tokens", "oov", "log_prob"),
        *("perplexity", "perplexity_without_oov", "ln_z_mean", "ln_z_std"),
    ]
    assert list(figures.values())[:5] == ["new.txt", "unordered", 2, 8, 2]
    assert figures["perplexity"] == pytest.approx(math.exp(-figures["log_prob"] / 8))
    assert "the 6 without 2 OOVs" in nnlm("eval", trained, "new.txt", "--device", "cpu").stdout


def test_an_untrained_model_gives_the_unigram_figures():
    Path("train.txt").write_text("a a a b\n" * 10)
    Path("new.txt").write_text("a zebra\n")
    train("model.layers.2.init_std=0", "training.optimizer.learning_rate=0")
    figures = evaluate("run", "new.txt")
    a, unknown, end = 30 / 51, 1 / 51, 10 / 51  # <unk> counts as seen once
    assert figures["log_prob"] == pytest.approx(math.log(a * unknown * end), rel=1e-5)
    assert figures["perplexity_without_oov"] == pytest.approx((a * end) ** -0.5, rel=1e-5)
    assert (figures["ln_z_mean"], figures["ln_z_std"]) == pytest.approx((0, 0), abs=1e-5)


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_eval_does_not_depend_on_the_chunk_shape(trained, mode):
    expected = evaluate(trained, "--mode", mode)
    found = evaluate(trained, "--mode", mode, "--batch-size", 3, "--chunk-size", 2)
    for name in ("tokens", "log_prob", "ln_z_mean", "ln_z_std"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)


def test_a_moved_run_knows_its_validation_set(project):
    train()
    expected = evaluate("run", project / "valid.txt")
    assert expected["perplexity"] == min(line["valid_perplexity"] for line in metrics())
    Path("run").rename("moved")
    Path("valid.txt").unlink()
    assert evaluate("moved") == expected


def test_a_lone_checkpoint_checks_its_validation_set():
    train()
    shutil.copy("run/best.h5", "model.h5")
    assert evaluate("model.h5") == evaluate("run")
    Path("valid.txt").write_text("a b\n")
    assert "has changed" in refusal("eval", "model.h5", "--device", "cpu")
    Path("valid.txt").unlink()
    assert "no longer there" in refusal("eval", "model.h5", "--device", "cpu")


@pytest.mark.parametrize(
    ("path", "kind"), [("config.yaml", "config"), ("run", "checkpoint"), ("run/last.h5", "checkpoint")]
)
def test_info_counts_parameters_and_work(trained, path, kind):
    facts = report("info", path)
    assert (facts["kind"], facts["vocabulary_size"], facts["parameters"]) == (kind, SYMBOLS, PARAMETERS)
    assert sum(layer["parameters"] for layer in facts["layers"]) == PARAMETERS
    assert facts["multiply_adds_per_frame"] == 4 * 8 + 2 * 8 * 16 + 16 * (16 + 1)
    assert f"parameters: {PARAMETERS}\n" in nnlm("info", path).stdout


def test_info_counts_a_tied_table_once():
    facts = report(
        "info", "config.yaml", "--set", "model.layers.0.size=16", "--set", "model.layers.2.tie=true"
    )
    assert [layer["parameters"] for layer in facts["layers"]][::3] == [SYMBOLS * 16, SYMBOLS]


def test_export_holds_the_whole_model(trained):
    nnlm("export", trained, "model.safetensors")
    with safe_open("model.safetensors", "numpy") as file:
        names, metadata = file.keys(), file.metadata()
        assert {name: file.get_tensor(name).tobytes() for name in names} == bits(trained)
    assert sorted(json.loads(metadata["vocabulary"])) == sorted([*WORDS, "<unk>"])
    assert json.loads(metadata["config"])["model"]["layers"][1]["order"] == 3


def test_export_checks_its_output(trained):
    assert "--format" in refusal("export", trained, "model.bin")
    assert "also an input" in refusal("export", trained, "run/best.h5", "--format", "safetensors")
