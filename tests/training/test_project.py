"""`nnlm init --text`. The machine's speed is a given here; `scripts/check_init.py` times real runs."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
from prose import book
from runs import nnlm, refusal
from speed import fix_speed, seconds_a_step

import nnlm as package
from nnlm.config.load import load_config
from nnlm.data.corpus.reader import Corpus
from nnlm.training import planning
from nnlm.training.design import most_epochs

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def known_speed(monkeypatch):
    fix_speed(monkeypatch)
    Path("book.txt").write_text(book(), "utf-8")


@pytest.mark.slow
def test_two_commands_go_from_raw_text_to_a_model_near_the_entropy_that_exports():
    Path("book.txt").write_text(book(), "utf-8")
    nnlm("init", "lm", "--text", "book.txt", "--minutes", "60", "--device=cpu", "--threads=1")
    prepared = {path: path.stat().st_mtime_ns for path in Path("lm/run/data").iterdir()}
    nnlm("train", "lm/config.yaml", "--device=cpu", "--threads=1")
    assert {path: path.stat().st_mtime_ns for path in Path("lm/run/data").iterdir()} == prepared
    model = package.load("lm/run", device="cpu", threads=1)
    assert {"mister", "twelve", "didn't", "well", "known"} <= set(model.vocabulary)
    Path("other.txt").write_text(book(300, seed=1), "utf-8")
    for mode in "streamed", "unordered":
        report = model.evaluate("other.txt", mode=mode)
        assert 0.98 < -report["log_prob"] / report["sequences"] / math.log(64) < 1.15
    raw, clean = model.score(["Mr. Brown bought 12 apples.", "mister brown bought twelve apples"])
    assert raw == clean
    nnlm("export", "lm/run", "model.onnx")


@pytest.mark.parametrize("minutes", [0.5, 3, 60, 10_000])
@pytest.mark.parametrize("tokens", [20_000, 10**6, 10**9])
def test_a_plan_fills_the_time_unless_the_text_is_worn_out(known_speed, cpu, minutes, tokens):
    package.prepare_text("train.txt", output="text.h5")
    with Corpus(Path("text.h5")) as corpus:
        plan = planning.Planner(
            cpu, corpus, {"train": tokens, "valid": 9000, "test": 9000}, minutes, 2
        ).plan()
    Path("made.yaml").write_text(f"{plan.sections()}data: {{train: train.txt}}")
    training = load_config("made.yaml").training
    steps_an_epoch = math.ceil(tokens / training.batch_size / training.chunk_size)
    assert (training.epochs - 1) * steps_an_epoch < training.max_steps <= training.epochs * steps_an_epoch
    validations = math.ceil(training.max_steps / training.validate_every)
    seconds = 2 + training.max_steps * seconds_a_step(plan.design) + (validations + 1) * 0.18
    seconds += 0.1 * math.ceil(training.max_steps / training.checkpoint_every)
    assert seconds <= 60 * minutes
    assert seconds > 0.98 * 60 * minutes or training.max_steps == most_epochs(tokens) * steps_an_epoch
    assert tokens >= plan.design.size.least_text
    if (tokens, minutes) == (10**9, 10_000):
        assert plan.design.size.width >= 512 and plan.design.dropout < 0.05


def test_python_writes_the_same_project_and_a_second_call_keeps_it(known_speed):
    report = json.loads(nnlm("init", "shell", "--text", "book.txt", "train.txt", "--json").stdout)
    own = package.init("python", text=["book.txt", "train.txt"])
    assert report["steps"] == own.steps
    assert Path("shell/config.yaml").read_bytes() == own.config.read_bytes()
    own.config.write_text(edited := own.config.read_text().replace("0.25", "0.5"))
    package.init("python", text=["book.txt", "train.txt"])
    for other in ["book.txt"], ["book.txt", "train.txt", "--minutes", "2"]:
        assert "config.yaml exists" in refusal("init", "python", "--text", *other)
    assert own.config.read_text() == edited
    assert sorted(path.name for path in Path("python").iterdir()) == ["config.yaml", "run", "text"]


def test_the_way_that_a_file_was_saved_changes_nothing(known_speed):
    Path("windows.txt").write_bytes(book().replace("\n", "\r\n").encode("utf-8-sig"))
    first, second = (package.init(name, text=f"{name}.txt") for name in ("book", "windows"))
    assert first.config.read_bytes() == second.config.read_bytes()
    assert Path("book/text/valid.txt").read_bytes() == Path("windows/text/valid.txt").read_bytes()


def data_of(*options):
    nnlm("init", "lm", "--text", *options)
    return load_config("lm/config.yaml").data


def test_as_is_with_a_validation_text_trains_on_every_line_and_word(known_speed):
    Path("book.txt").write_text("A <unk> b\n" * 1000 + "once\n")
    data = data_of("book.txt", "--as-is", "--valid", "test.txt")
    assert not data.text.cleans and data.test is None
    assert data.train.read_text().split() == Path("book.txt").read_text().split()
    assert data.valid.read_text("utf-8").split() == Path("test.txt").read_text("utf-8").split()
    assert "once" in package.build("lm/config.yaml").vocabulary


def test_chinese_in_short_phrases_among_latin_words_gets_characters(known_speed):
    picks = np.random.default_rng(0).choice(list("今天气很好我们去学校看书"), (800, 3, 3))
    lines = ("\uff0c".join(map("".join, each)) + " linux ls\n" for each in picks)
    Path("book.txt").write_text("".join(lines), "utf-8")
    assert data_of("book.txt").units.type == "unspaced-chars"


def test_chinese_gets_characters(known_speed):
    picks = np.random.default_rng(0).choice(list("今天气很好我们去学校看书"), (400, 12))
    Path("book.txt").write_text("".join("".join(each) + "。" for each in picks), "utf-8")
    data = data_of("book.txt")
    assert (data.units.type, data.text.sentences) == ("unspaced-chars", "split")


@pytest.mark.parametrize(
    ("symbols", "units"),
    [
        ("<space> ' A B C D E G H I L N O R S T W", "chars"),
        ("THE GIRL BOUGHT A AN OLD SAILOR HER BROTHER GREEN DOOR MISTER BROWN NOTHING AT ALL", "words"),
    ],
)
def test_a_recognizer_s_list_sets_the_units_and_the_case(known_speed, symbols, units):
    Path("tokens.txt").write_text("".join(f"{each} {at}\n" for at, each in enumerate(symbols.split())))
    data = data_of("book.txt", "--vocab", "tokens.txt")
    assert (data.units.type, data.text.case) == (units, "upper")
    assert list(package.build("lm/config.yaml").vocabulary)[: len(symbols.split())] == symbols.split()


def test_a_list_may_come_through_a_pipe(known_speed):
    reading, writing = os.pipe()
    listed = "\n".join(sorted(set(book().lower().replace(".", "").split())))
    os.write(writing, listed.encode())
    os.close(writing)
    with os.fdopen(reading):
        data = data_of("book.txt", "--vocab", f"/dev/fd/{reading}")
    assert data.vocabulary.file.read_text("utf-8") == listed


def test_wav2vec2_s_bar_separates_words(known_speed):
    Path("tokens.txt").write_text("\n".join(["<pad>", "|", *"'ABCDEFGHIJKLMNOPRSTUVWY"]))
    assert data_of("book.txt", "--vocab", "tokens.txt").units.type == "chars"
    assert list(package.build("lm/config.yaml").vocabulary)[:3] == ["<pad>", "<space>", "'"]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("spk1-utt{0:04} {1}\n", ["--keys"]),
        ("{0}\r\n00:00:01,000 --> 00:00:{0:02},500\r\n<i>{1}</i>\r\n\r\n", []),
        ("00:01.000 --> 00:{0:02}.500 align:start\n<v Ann>{1}\n\n", []),
    ],
    ids=["kaldi", "srt", "vtt"],
)
def test_ids_and_cue_times_are_not_learned(known_speed, form, options):
    lines = book().split("\n\n")
    Path("book.txt").write_text("".join(form.format(*each) for each in enumerate(lines)), "utf-8")
    data = data_of("book.txt", *options, "--valid", "test.txt")
    assert [line for line in data.train.read_text("utf-8").split("\n") if line] == lines


def test_a_recognizer_s_pieces_are_the_units(known_speed):
    import sentencepiece

    Path("upper.txt").write_text(book().upper(), "utf-8")
    sentencepiece.SentencePieceTrainer.train(
        input="upper.txt", model_prefix="bpe", vocab_size=50, model_type="bpe", minloglevel=2
    )
    data = data_of("book.txt", "--sentencepiece", "bpe.model")
    assert data.text.case == "upper" and data.units.model.read_bytes() == Path("bpe.model").read_bytes()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (book(100), [], "too little to hold any out"),
        (book(), ["--minutes", "0.02"], "--minutes 0.02 is too short"),
        (book(), ["book.txt"] * 2, "the text repeats itself"),
        (book(), ["train.txt", "--valid", "book.txt"], "of book.txt is in the training text too"),
        (book(), ["missing.txt"], "missing.txt does not exist"),
        ("".join(f"utt{at} a b c\n" for at in range(900)), [], "give --keys"),
        ("один два три четыре\n" * 900, ["--vocab", "letters.txt"], "letters.txt lacks"),
        (" \n", [], "book.txt is empty"),
        ("... !!! ???\n" * 900, [], "the text is empty"),
        (book(), ["--valid", "marks.txt"], "marks.txt is empty"),
        (book(), ["--vocab", "pieces.txt"], "give their model as --sentencepiece"),
        (book(), ["--vocab", "book.txt"], "error: book.txt, line 1"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_is_named_and_leaves_nothing(known_speed, text, options, cause):
    Path("book.txt").write_text(text, "utf-8")
    Path("letters.txt").write_text("\n".join(["<space>", *"abcdefgh"]))
    Path("marks.txt").write_text("?!\n")
    Path("pieces.txt").write_text("a\ning\n\u2581the\n\u2581gi\nrl\n", "utf-8")
    assert cause in refusal("init", "lm", "--text", "book.txt", *options)
    assert not Path("lm").exists()


def test_the_time_that_a_refusal_advises_is_enough(known_speed):
    advised = refusal("init", "lm", "--text", "book.txt", "--minutes", "0.02").split("give ")[1].split()[0]
    nnlm("init", "lm", "--text", "book.txt", "--minutes", advised)


@pytest.mark.parametrize("name", ["text", "run"])
def test_a_user_s_own_folder_is_not_replaced(known_speed, name):
    Path("lm", name).mkdir(parents=True)
    assert f"{name} exists" in refusal("init", "lm", "--text", "book.txt")
