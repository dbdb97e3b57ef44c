import io
import math
import re
import textwrap
from collections import Counter

import numpy as np
import pytest

from nnlm.data.text.holdout import RawText

NAMES = "train.txt", "valid.txt", "test.txt"


@pytest.fixture(autouse=True)
def _numbered_words_are_no_ids(monkeypatch):
    monkeypatch.setattr("nnlm.formats.transcripts._FEWEST_KEYS", math.inf)


def raw_text(folder, *contents):
    paths = [folder / f"{number}.raw" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode())
    return RawText(paths, io.BytesIO())


def numbered(seed, within, between, count=3000):
    """Sentences in which no word recurs. `between` follows every fifth, and `within` the others."""
    lengths = np.random.default_rng(seed).integers(1, 20, count)
    sentences = [
        " ".join(f"ü{index}x{at}" for at in range(length)) + "." for index, length in enumerate(lengths)
    ]
    return "".join(each + (within if at % 5 else between) for at, each in enumerate(sentences))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("within", "between"), [("\n", "\n"), ("\r\n", "\r\n \r\n"), (" ", "\n\n"), (" ", " ")]
)
def test_each_word_goes_to_one_text_and_no_sentence_is_cut(tmp_path, monkeypatch, seed, within, between):
    monkeypatch.setattr("nnlm.data.text.holdout._BLOCK_BYTES", 5000)
    text = numbered(seed, within, between)
    assert raw_text(tmp_path, text).split(tmp_path, len(text) // 20, math.inf) == 0
    parts = [(tmp_path / name).read_text("utf-8") for name in NAMES]
    assert Counter(" ".join(parts).split()) == Counter(text.split())
    assert all(line.strip().endswith(".") for part in parts for line in part.split("\n") if line.strip())
    for held in parts[1:]:
        assert 0.04 < len(held) / len(text) < 0.08
        first, *_, last = (int(word[1:].partition("x")[0]) for word in held.split())
        assert first < 300 and last > 2700


def test_a_file_s_last_line_does_not_run_into_the_next_file(tmp_path):
    raw_text(tmp_path, "a b", "\ufeffc d").split(tmp_path, 0, math.inf)
    assert [line for line in (tmp_path / "train.txt").read_text().split("\n") if line] == ["a b", "c d"]
    assert not (tmp_path / "valid.txt").exists()


@pytest.mark.parametrize("words", [3000, 20_000])
@pytest.mark.parametrize("words_a_line", [30, 200, 1000])
def test_long_lines_leave_most_of_a_small_text_for_training(tmp_path, words, words_a_line):
    text = "".join(f"w{at}" + (" " if (at + 1) % words_a_line else "\n") for at in range(words))
    raw_text(tmp_path, text).split(tmp_path, len(text) // 20, math.inf)
    train, valid, test = ((tmp_path / name).read_text().split() for name in NAMES)
    assert sorted(train + valid + test) == sorted(text.split())
    assert len(train) > 0.84 * words and min(len(valid), len(test)) > 0.04 * words


@pytest.mark.parametrize(
    "edition",
    [
        lambda text: textwrap.fill(text, 30),
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("x", "X").replace(".", "\u201d."),
    ],
    ids=["short lines", "one line", "other case and marks"],
)
def test_another_edition_of_the_training_text_is_not_held_out(tmp_path, edition):
    text = numbered(0, "\n", "\n")
    raw = raw_text(tmp_path, text, edition(text[: len(text) // 3]))
    assert 0.3 < raw.split(tmp_path, len(text) // 20, math.inf) < 0.6
    train, valid, test = (
        re.findall(r"\d+x\d+", (tmp_path / name).read_text("utf-8").lower()) for name in NAMES
    )
    for held in valid, test:
        assert len(set(train).intersection(held)) < 0.05 * len(held)


def test_single_long_lines_that_the_training_text_repeats_are_not_held_out(tmp_path):
    text = numbered(0, "\n", "\n")
    again = "\n".join(np.random.default_rng(0).permutation(text.split("\n")[:1000]))
    dropped = raw_text(tmp_path, text, again).split(tmp_path, len(text) // 20, math.inf)
    train, valid, test = (set((tmp_path / name).read_text("utf-8").split("\n")) for name in NAMES)
    assert 0.3 < dropped < 0.6
    assert 0 < max(len(line.encode()) for line in train & (valid | test)) < 50


def test_a_text_that_is_too_long_to_read_is_thinned_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr("nnlm.data.text.holdout._THINNED_BYTES", 2000)
    text = numbered(0, "\n", "\n")
    raw_text(tmp_path, text).split(tmp_path, len(text) // 20, len(text) / 4)
    train, valid, test = ((tmp_path / name).read_text("utf-8").split() for name in NAMES)
    assert len(train) / len(text.split()) == pytest.approx(0.22, abs=0.04)
    assert np.mean([int(word[1:].partition("x")[0]) for word in train]) == pytest.approx(1500, rel=0.1)
    assert len({*train, *valid, *test}) == len(train + valid + test)
