from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from language_rig import Reference, generate, scores, vocabulary
from pytest import approx
from runs import ONE_CORE, bits, evaluate, nnlm, refusal, train, train_arguments

pytestmark = pytest.mark.usefixtures("project")

LINES = ["the cat sat", "the dog sat on the café", "a dog", "that cat"] * 40
UNITS = {
    "chars": "data.units=chars",
    "trained": "data.units={type: sentencepiece, size: 24}",
    "given": "data.units={type: sentencepiece, model: own.model}",
}


@pytest.fixture(autouse=True)
def own(project):
    for split in "train", "valid", "test":
        Path(f"{split}.txt").write_text("\n".join(LINES), "utf-8")
    sentencepiece.SentencePieceTrainer.train(
        input="train.txt",
        model_prefix="own",
        vocab_size=280,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor("own.model")


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNITS)
def test_a_model_takes_and_gives_plain_text(kind):
    train(UNITS[kind], "output=whole", epochs=12, validate_epochs=6)
    train(UNITS[kind], epochs=6, validate_epochs=6)
    assert "a word" in train(UNITS[kind], epochs=12, validate_epochs=6).stdout
    assert bits("run/last.h5") == bits("whole/last.h5")
    Path("own.model").unlink()
    report, words = evaluate("run", "test.txt"), sum(len(line.split()) + 1 for line in LINES)
    assert (report["words"], report["oov"]) == (words, 0)
    assert report["tokens"] > words
    assert report["perplexity_per_word"] == approx(np.exp(-report["log_prob"] / words))
    assert evaluate("run")["perplexity_per_word"] == report["perplexity_per_word"]
    assert scores(None, "test.txt").sum() == approx(report["log_prob"], rel=1e-4)
    assert generate("-n1", "--prompt=that", "--temperature=0")[0].startswith("that cat")


def test_characters_are_scored_with_a_space_between_words():
    train(UNITS["chars"], max_steps=3)
    expected = Reference().log_probs(["a", "<space>", "<unk>", "<space>", "é", "?"])
    assert scores(" a  <unk> é?\n", "--per-token") == approx(expected, abs=1e-5)


def test_the_users_pieces_keep_their_ids(own):
    train(UNITS["given"], max_steps=3)
    assert vocabulary() == own.id_to_piece(list(range(280)))
    expected = Reference().log_probs(own.encode("the naïve cat", out_type=str))
    assert scores("the naïve cat\n", "--per-token") == approx(expected, abs=1e-5)
    assert generate("-n1", "--prompt=naïve cat", "--max-tokens=1")[0].startswith("naïve cat")


def test_text_is_split_as_the_training_corpus_was():
    nnlm("prepare", "text", "train.txt", "--units=sentencepiece", "--vocab-size=24", "-o", "pieces.h5")
    train("data.train=pieces.h5", max_steps=3)
    assert len(vocabulary()) == 24
    assert evaluate("run")["log_prob"] == evaluate("run", "pieces.h5")["log_prob"]


@pytest.mark.parametrize("options", [[], ["--sentencepiece=own.model"]])
def test_other_units_are_refused(options):
    nnlm("prepare", "text", "train.txt", *options, "-o", "other.h5")
    train(UNITS["chars"], max_steps=1)
    assert "other units" in refusal("eval", "run", "other.h5", *ONE_CORE)
    assert "other units" in refusal(*train_arguments(UNITS["chars"], "data.valid=other.h5", "output=new"))
    assert "other units" in refusal(*train_arguments("init_from=run", "data.train=other.h5", "output=new"))
    assert "is a corpus" in refusal(*train_arguments(UNITS["chars"], "data.train=other.h5", "output=new"))
    assert "different run" in refusal(*train_arguments(UNITS["trained"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--units=sentencepiece"], "either --vocab-size"),
        (["--units=chars", "--sentencepiece=own.model"], "either --vocab-size"),
        (["--sentencepiece=own.model", "--min-count=2"], "sets the vocabulary"),
        (["--units=sentencepiece", "--vocab-size=9000"], "cannot make 9000"),
        (["--units=sentencepiece", "--vocab-size=5"], "cannot make 5"),
    ],
)
def test_impossible_pieces_are_refused(options, message):
    assert message in refusal("prepare", "text", "train.txt", *options, "-o", "out.h5")
