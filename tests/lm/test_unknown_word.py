"""A model whose unknown word is Kaldi's <UNK> treats it as others treat <unk>."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, Reference, scores, vocabulary
from pytest import approx
from runs import ONE_CORE, bits, evaluate, nnlm, refusal, report, train, train_arguments
from safetensors import safe_open

from nnlm import load
from nnlm.api.scoring import language_model
from nnlm.lm.open_vocabulary import OpenVocabulary, Recognizer

pytestmark = pytest.mark.usefixtures("project")

NAMED = "data.vocabulary.unknown=<UNK>"
ADVICE = "--unk '<UNK>', or data.vocabulary.unknown"
KALDI_WORDS = ["<eps>", "<UNK>", "a", "b", "c", "é", "#0", "<s>", "</s>"]
LISTED = "data.vocabulary.file=words.txt"


@pytest.fixture(autouse=True)
def _kaldi_text(project):
    for path in map(Path, ["train.txt", "valid.txt", "test.txt"]):
        path.write_text(path.read_text("utf-8").replace("d", "<UNK>"), "utf-8")
    Path("new.txt").write_text("a zebra b\n")
    write_list(KALDI_WORDS)


def write_list(words):
    Path("words.txt").write_text("".join(f"{word} {at}\n" for at, word in enumerate(words)), "utf-8")


@pytest.mark.parametrize("also_listed", [[], ["<unk>"]])
def test_every_command_reads_an_unseen_word_as_it(also_listed, capsys):
    write_list(KALDI_WORDS + also_listed)
    assert "warning" not in train(NAMED, LISTED).stderr
    assert vocabulary() == KALDI_WORDS + also_listed
    assert report("info", "run")["unknown_word"] == "<UNK>"
    expected = Reference().log_probs(["a", "<UNK>", "b"])
    assert scores("a zebra b", "--per-token") == approx(expected, abs=1e-4)

    nnlm("prepare", "text", "new.txt", "--vocab=words.txt", "-o", "replaced.h5")  # there, zebra is <unk>
    for data in "new.txt", "replaced.h5":
        found = evaluate("run", data)
        assert (found["log_prob"], found["oov"]) == (approx(expected.sum(), abs=1e-4), 1)
    assert evaluate("run", "test.txt")["oov"] == 0

    model = load("run", **CPU)
    assert np.array_equal(model.step_many(["zebra"], [None])[0], model.step_many(["<UNK>"], [None])[0])
    assert "as <UNK>: zebra" in nnlm("generate", "run", "--prompt=zebra", *ONE_CORE).stderr

    dearer = 15 - OpenVocabulary(language_model(model), Recognizer()).spelling.cost("zebra")  # than the tag
    Path("lists").mkdir()
    Path("lists/text").write_text("u-1 a zebra b\nu-2 a <UNK> b\nv-1 a zebra b\nv-2 a <UNK> b\n")
    Path("lists/ac_cost").write_text(f"u-1 0\nu-2 {0.01 - dearer}\nv-1 0.01\nv-2 {-dearer}\n")
    best = report("rescore", "run", "lists", "--lm-weight=1", *ONE_CORE)["best"]
    assert best == {"u": "a zebra b", "v": "a <UNK> b"}

    nnlm("export", "run", "lm.onnx")
    script = Path(__file__).parents[2] / "scripts/onnx_perplexity.py"
    runpy.run_path(str(script))["main"]("lm.onnx", "new.txt")
    assert float(capsys.readouterr().out.split()[1]) == approx(np.exp(-expected.mean()), rel=1e-4)
    nnlm("export", "run", "lm.safetensors")
    assert json.loads(safe_open("lm.safetensors", "numpy").metadata()["unknown"]) == "<UNK>"


@pytest.mark.parametrize("units", ["words", "chars", "{type: sentencepiece, size: 10}"])
def test_its_spelling_changes_no_weight_or_score(units):
    train(NAMED, f"data.units={units}", max_steps=5)
    for path in map(Path, ["train.txt", "valid.txt", "test.txt"]):
        path.write_text(path.read_text("utf-8").replace("<UNK>", "<unk>"), "utf-8")
    train("output=usual", f"data.units={units}", max_steps=5)
    assert bits("run/last.h5") == bits("usual/last.h5")
    assert scores("a <UNK> z").tolist() == scores("a <unk> z", run="usual").tolist()


def test_init_from_keeps_it():
    train(NAMED, max_steps=3)
    Path("train.txt").write_text("a zebra b yak\n" * 20)
    train("init_from=run", "output=adapted", max_steps=3)
    counts = load("adapted", **CPU).graph.schema["tokens"].counts
    assert vocabulary("adapted") == vocabulary() and counts[vocabulary().index("<UNK>")] == 40
    assert scores("gnu", run="adapted") == scores("<UNK>", run="adapted")


def test_a_run_resumes_only_with_the_same_one():
    write_list([*KALDI_WORDS, "<unk>"])
    train(NAMED, LISTED, max_steps=2)
    nnlm("train", "run/config.yaml", "--set=training.max_steps=4", *ONE_CORE)
    message = nnlm(*train_arguments(LISTED, max_steps=6), code=2).stderr
    assert 'the unknown word was "<UNK>", and is now "<unk>"' in message


def test_a_text_or_list_with_another_spelling_needs_no_option():
    assert "the unknown word is <UNK>" in train(max_steps=2).stderr
    train(NAMED, "output=named", max_steps=2)
    assert scores("a zebra").tolist() == scores("a <UNK>").tolist() == scores("a zebra", run="named").tolist()
    shutil.rmtree("run/data")
    assert "resuming" in train(max_steps=3).stderr
    prepare = "prepare", "text", "new.txt", "--vocab=words.txt", "-o", "out.h5"
    assert "replaced by <UNK>" in nnlm(*prepare).stdout
    named = nnlm(*prepare, "--unk=<UNK>")
    assert not named.stderr and "1 words (33.33%) replaced by <UNK>" in named.stdout


@pytest.mark.parametrize("word", ["", "two words", "</s>", "<space>"])
def test_it_is_one_word_without_another_meaning(word):
    assert "unknown word" in refusal("prepare", "text", "new.txt", "--unk", word, "-o", "out.h5")
