"""Text without spaces between its words, and a recognizer's own list of characters."""

import json
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from language_rig import Reference, generate, scores, vocabulary
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal, report, train, train_arguments

pytestmark = pytest.mark.usefixtures("project")

LINES = ["今天 天气 很 好", "明天 天气 不 好"] * 40
TOKENS = ["<blk>", "<sos/eos>", "<unk>", *"今天气很好明不", "#0"]
LISTED = "data.units=chars", "data.vocabulary.file=tokens.txt"


def write_texts(space):
    for split in "train", "valid", "test":
        Path(f"{split}.txt").write_text("\n".join(LINES).replace(" ", space), "utf-8")


@pytest.fixture(autouse=True)
def _chinese(project):
    write_texts(" ")
    Path("tokens.txt").write_text("".join(f"{token} {at}\n" for at, token in enumerate(TOKENS)), "utf-8")


def prepare(*options):
    return nnlm("prepare", "text", "train.txt", "-o", "out.h5", *options)


@pytest.mark.parametrize("space", [" ", "", "\u3000"])
@pytest.mark.parametrize("options", [["--units=unspaced-chars"], ["--units=chars", "--vocab=tokens.txt"]])
def test_spaces_are_left_out(space, options):
    write_texts(space)
    result = prepare(*options)
    assert "0 units (0.00%) replaced" in result.stdout and "warning" not in result.stderr
    with h5py.File("out.h5") as file:
        symbols = file["tokens/vocabulary"].asstr()[:][file["tokens/data"][:]]
        assert "".join(symbols) == "".join(LINES).replace(" ", "")
        assert np.diff(file["tokens/offsets"]).tolist() == [6] * len(LINES)


def test_every_command_takes_and_gives_plain_text():
    train(*LISTED, epochs=12, validate_epochs=12)
    assert vocabulary() == [*TOKENS, "</s>"]
    assert report("info", "run")["units"] == "unspaced-chars"
    Path("tokens.txt").unlink()
    reference = Reference()
    for text in "今天 天气 很 好", "今天天气很好", "今天\u3000天气很好":
        assert scores(text, "--per-token") == approx(reference.log_probs([*"今天天气很好"]), abs=1e-4)

    totals = [reference.log_probs([*line.replace(" ", "")]).sum() for line in LINES]
    found = evaluate("run", "test.txt")
    assert (found["tokens"], found["oov"], found["words"]) == (7 * len(LINES), 0, 5 * len(LINES))
    assert found["log_prob"] == approx(sum(totals), rel=1e-3)
    assert generate("-n1", "--prompt=明天 天", "--temperature=0") == ["明天天气不好"]

    Path("lists").mkdir()
    Path("lists/text").write_text("u-1 今天 天汽 很 好\nu-2 今天天气很好\n", "utf-8")
    Path("lists/ac_cost").write_text("u-1 1\nu-2 2\n")
    Path("lists/ref").write_text("u 今天 天气 很 好\n", "utf-8")
    rescored = report("rescore", "run", "lists", "--lm-weight=1", "--error-unit=char", *ONE_CORE)
    assert (rescored["errors_before"], rescored["errors_after"], rescored["words"]) == (1, 0, 6)

    nnlm("export", "run", "lm.onnx", "--sherpa")
    session, ids = onnxruntime.InferenceSession("lm.onnx"), list(map(TOKENS.index, "今天天气很好"))
    assert session.run(None, {"x": [ids], "x_lens": [6]})[0] == approx([-totals[0]], abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["units"]) == "unspaced-chars"


@pytest.mark.parametrize("space", [[], ["<space>"]])
def test_a_listed_tag_is_one_symbol_as_it_is_in_transcripts(space):
    Path("tokens.txt").write_text("\n".join([*TOKENS, "[noise]", *space]), "utf-8")
    Path("train.txt").write_text("今天 [noise] 好\n" * 9, "utf-8")
    train(*LISTED, max_steps=1)
    found = evaluate("run", "train.txt")
    assert (found["tokens"], found["oov"]) == (9 * (5 + 2 * len(space)), 0)
    symbols = ["好", *space, "[noise]"]
    assert scores("好 [noise]", "--per-token") == approx(Reference().log_probs(symbols), abs=1e-4)


@pytest.mark.parametrize("text", ["今天天气很好\n", "今天\u3000天气\u3000很好\n", "ab" * 100])
def test_a_text_without_words_has_no_perplexity_a_word(text):
    train("data.units=chars", max_steps=1)
    Path("other.txt").write_text(text, "utf-8")
    found = evaluate("run", "other.txt")
    assert found["perplexity"] > 1 and found["words"] is found["perplexity_per_word"] is None
    assert "a word" not in nnlm("eval", "run", "other.txt", *ONE_CORE).stdout


def test_a_finished_run_on_such_a_text_reports_again():
    write_texts("")
    first = train(*LISTED, max_steps=2).stdout
    assert "perplexity" in first and "a word" not in first
    assert train(*LISTED, max_steps=2).stdout == first


@pytest.mark.parametrize(
    ("space", "options", "cause"),
    [
        ("\u3000", [], "U+3000 (IDEOGRAPHIC SPACE) between words"),
        ("\u00a0", ["--units=chars"], "U+00A0 (NO-BREAK SPACE) between words"),
        ("\u200b", [], "U+200B (ZERO WIDTH SPACE) between words"),
        ("", [], "hardly any spaces"),
        (" ", ["--vocab=tokens.txt"], "tokens.txt lists characters"),
    ],
)
def test_units_that_do_not_suit_the_text_are_refused(space, options, cause):
    assert "warning" not in prepare().stderr
    write_texts(space)
    assert cause in refusal("prepare", "text", "train.txt", "-o", "other.h5", *options)


@pytest.mark.parametrize("corpora", ["train.txt", "[train.txt, valid.txt]"])
def test_chinese_is_not_trained_as_phrases(corpora):
    write_texts("")
    assert "unspaced-chars" in refusal(*train_arguments(f"data.train={corpora}"))


@pytest.mark.parametrize("cleaning", [[], ["--punctuation=remove"]])
def test_phrases_among_latin_words_are_not_taken_for_words(cleaning):
    Path("mixed.txt").write_text("run ls -l 列出目录里的文件 or use cd 切换\n" * 50, "utf-8")
    arguments = "prepare", "text", "mixed.txt", "-o", "mixed.h5", *cleaning
    assert "unspaced-chars" in refusal(*arguments)
    Path("mixed.txt").write_text("run ls -l 列出 目录 里 的 文件 or use cd 切换\n" * 50, "utf-8")
    nnlm(*arguments)


def test_a_model_of_words_refuses_text_that_is_not_segmented():
    write_texts(" ")
    train(max_steps=1)
    Path("test.txt").write_text("今天天气很好明天不好\n" * 100, "utf-8")
    assert "segment the text" in refusal("eval", "run", "test.txt", *ONE_CORE)


def test_a_few_other_spaces_and_a_line_of_them_are_ordinary():
    Path("train.txt").write_text("a 1\u00a0km b c\n\u3000\nd e\n", "utf-8")
    assert "warning" not in prepare().stderr
    train("data.units=unspaced-chars", max_steps=1)
    assert evaluate("run", "train.txt")["tokens"] == len("a1kmbc" + "de") + 2


def test_spaces_that_a_model_never_saw_are_named():
    write_texts("")
    train("data.units=chars", max_steps=1)
    write_texts(" ")
    assert "the model knows no spaces" in refusal("eval", "run", "test.txt", *ONE_CORE)
