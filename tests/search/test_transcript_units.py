"""A CTC model keeps the units of its transcripts. Each model here says what its features spell."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import sentencepiece
from runs import ONE_CORE, evaluate, nnlm, refusal
from speech import write_config

from nnlm import build
from nnlm.data.corpus.reader import Corpus

pytestmark = pytest.mark.usefixtures("project")

TOKENS = "<blk> 0\n<unk> 1\n好 2\n[noise] 3\n你 4\n吗 5\n"


def prepare_arguments(transcript, columns, width, *options):
    """One utterance, whose features are the one-hot `columns` with blanks between them."""
    rows = 9 * np.eye(width)[[each for column in columns for each in (column, 0)]]
    Path("feats.ark").write_text("u [\n" + "\n".join(" ".join(map(str, row)) for row in rows) + " ]\n")
    Path("text").write_text(f"u {transcript}\n", "utf-8")
    Path("tokens.txt").touch()
    return "prepare", "kaldi", "feats.ark", "--transcripts", "text", "-o", "train.h5", *options


def save_model(transcript, columns, width, *options):
    log = nnlm(*prepare_arguments(transcript, columns, width, *options)).stderr
    write_config("ctc", "{type: dropout}")
    model = build("config.yaml", ["data.normalize=none"], device="cpu", threads=1)
    model.parameters = np.r_[np.eye(width).ravel(), np.zeros(width)]
    model.save("run")
    return log


def said():
    return nnlm("predict", "run", "ark:feats.ark", "-o", "-", "--format", "text", *ONE_CORE).stdout


def judged(reference, *options):
    Path("reference").write_text(f"u {reference}\n", "utf-8")
    return evaluate("run", "ark:feats.ark", "--references", "reference", *options)


def saved_symbols():
    with Corpus(Path("train.h5")) as corpus:
        stream = corpus.streams["targets"]
        return stream.vocabulary, next(stream.blocks()).tolist()


@pytest.mark.parametrize(
    ("units", "transcript"),
    [("chars", "你好"), ("unspaced-chars", "你 好"), ("unspaced-chars", "你\u3000好")],
)
def test_characters_are_written_and_compared_without_spaces(units, transcript):
    save_model(transcript, [1, 2], 3, "--units", units)
    assert said() == "u 你好\n"
    assert [judged(text)["error_rate"] for text in ("你好", "你 好", "你 们")] == [0, 0, 50]
    assert judged("你 [laugh] 好", "--ignore", "[laugh]", "--error-unit", "char")["word_error_rate"] == 0
    nnlm("export", "run", "model.onnx")
    metadata = {each.key: each.value for each in onnx.load("model.onnx").metadata_props}
    assert json.loads(metadata["units"]) == units


def test_a_recognizers_ids_are_the_models_columns():
    Path("tokens.txt").write_text(TOKENS, "utf-8")
    log = save_model("你 好 [noise] 呀", [4, 2, 3], 6, "--units", "chars", "--vocab", "tokens.txt")
    assert "1 of 4 symbols are not in tokens.txt, and became <unk>: 呀 (1)" in log
    assert "column" not in log
    assert saved_symbols() == (["<unk>", "好", "[noise]", "你", "吗"], [3, 1, 2, 0])
    assert said() == "u 你好 [noise]\n"
    found = judged("你好 吗", "--ignore", "[noise]")
    assert (found["errors"], found["targets"]) == (1, 3)
    assert "word_error_rate" not in found


@pytest.mark.parametrize(("listed", "warning"), [("b\na\n", "no blank"), ("b\na\n<blk>\n", "<blk> at id 2")])
def test_a_list_whose_ids_cannot_be_kept_says_so(listed, warning):
    Path("tokens.txt").write_text(listed)
    assert warning in save_model("a b", [2, 1], 3, "--vocab", "tokens.txt")
    assert said() == "u a b\n"


@pytest.mark.parametrize(
    ("listed", "options", "cause"),
    [
        ("<blk>\na\n", (), "'b' is not in tokens.txt, which has no <unk>"),
        ("<blk>\n<unk>\nA\nB\n", (), "tokens.txt lists none of the symbols of text"),
        ("<blk>\n<unk>\nA\nB\n<space>\n", ("--units", "chars"), "lists only 33% of the symbols"),
        ("<blk>\n", (), "only the blank"),
        ("<blk>\na\nb\n", ("--units", "sentencepiece"), "takes --sentencepiece"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(listed, options, cause):
    Path("tokens.txt").write_text(listed)
    assert cause in refusal(*prepare_arguments("a b", [1], 3, "--vocab", "tokens.txt", *options))


def test_pieces_have_their_models_ids_and_spell_words():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["one two three", "three ones", "two twos"]),
        model_prefix="bpe",
        model_type="bpe",
        vocab_size=16,
        user_defined_symbols=["<blk>"],
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    ids = sentencepiece.SentencePieceProcessor("bpe.model").encode("three twos")
    assert len(ids) > 2
    save_model("three twos", ids, 16, "--sentencepiece", "bpe.model")
    Path("bpe.model").unlink()
    assert saved_symbols()[1] == [index - 1 for index in ids]
    assert said() == "u three twos\n"
    assert [judged(text)["word_error_rate"] for text in ("three twos", "three two")] == [0, 50]
