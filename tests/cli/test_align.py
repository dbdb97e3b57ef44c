"""Forced alignment: against brute force, and on a model that hears exactly what its features say."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from runs import ONE_CORE, nnlm, refusal
from scipy.special import log_softmax

import nnlm as api
from nnlm.data.text.units import UnitSettings
from nnlm.decoding import word_times


def spelled(path, blank):
    return [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]


@pytest.mark.parametrize("held", [1, 20, 1 << 20])
def test_the_path_is_the_best_that_spells_the_labels(held, monkeypatch):
    monkeypatch.setattr(word_times, "_MOVES_HELD", held)
    rng = np.random.default_rng(held)
    for _ in range(60):
        blank = int(rng.integers(3))
        labels = rng.choice([each for each in range(3) if each != blank], rng.integers(4))
        frames = word_times.frames_needed(labels) + int(rng.integers(3))
        log_probs = log_softmax(3 * rng.normal(size=(frames + 1, 3)), axis=1)[:frames]
        paths = [p for p in itertools.product(range(3), repeat=frames) if spelled(p, blank) == list(labels)]
        best = max(paths, key=lambda path, log_probs=log_probs: log_probs[range(len(path)), path].sum())
        found = word_times.forced_path(log_probs, labels, blank)
        assert tuple(np.append(labels, blank)[found]) == best


def test_a_label_that_is_never_heard_is_still_placed():
    log_probs = np.array([[0, -np.inf, -9]] * 3, np.float32)
    assert sorted(word_times.forced_path(log_probs, np.array([1, 2]))) == [-1, 0, 1]


def test_pieces_and_bytes_make_words():
    words = ["the", "theme", "hem", "met"]
    trained = UnitSettings(type="sentencepiece", size=10).learn(words, [9] * 4)
    symbols = trained.encode(words)
    assert len(symbols) > len(words)
    heard = np.log(np.eye(len(symbols) + 1)[1:] + 1e-9)
    found = word_times.timed_words(heard, 1 + np.arange(len(symbols)), symbols, trained.words, 1)
    assert [each.word for each in found] == words
    assert [each.start + each.duration for each in found] == list(
        np.cumsum([len(trained.split(w)) for w in words])
    )


def write_ark(path, symbols, **utterances):
    """A frame for each character: _ is a blank, and the others stand for `symbols`."""
    rows = {
        key: np.eye(1 + len(symbols))[[("_" + symbols).index(c) for c in text]]
        for key, text in utterances.items()
    }
    lines = (
        f"{key} [\n" + "\n".join(" ".join(map(str, row)) for row in each) + " ]\n"
        for key, each in rows.items()
    )
    Path(path).write_text("".join(lines))


def perfect_model(units="chars", text="ab ba", symbols=" ab", *settings):
    """Its output is its input, with a posterior of 0.9 if there are four."""
    write_ark("train.ark", symbols, u="_" * 30)
    Path("text").write_text(f"u {text}\n", "utf-8")
    nnlm("prepare", "kaldi", "train.ark", "--transcripts", "text", "--units", units, "-o", "train.h5")
    Path("ctc.yaml").write_text("model: {layers: [{type: ctc}]}\ndata: {train: train.h5, normalize: none}\n")
    model = api.build("ctc.yaml", settings, device="cpu", threads=1)
    weight, bias = np.log(27) * np.eye(1 + len(symbols)), np.zeros(1 + len(symbols))
    model.parameters = np.append(weight, bias)
    model.save("ctc.h5")
    return model


def align(text, *options, run=nnlm):
    Path("text").write_text(text, "utf-8")
    return run("align", "ctc.h5", "test.ark", "--references", "text", *ONE_CORE, *options)


def test_words_get_their_times():
    model = perfect_model()
    write_ark("test.ark", " ab", u="__aa_b__ _b_bb__", silent="___", v="a")
    assert align("v b\nsilent\nu ab bb\n").stdout.splitlines() == [
        "u 1 0.020 0.040 ab 0.900",
        "u 1 0.100 0.040 bb 0.900",
        "v 1 0.000 0.010 b 0.033",
    ]
    found = dict(model.align("test.ark", references="text", frame_shift=20))
    assert found["silent"] == [] and found["u"][1] == ("bb", *map(pytest.approx, (0.2, 0.08, 0.9)))


def test_times_are_those_of_the_input_when_it_is_subsampled():
    perfect_model("chars", "ab ba", " ab", "data.subsample=3")
    write_ark("test.ark", " ab", u="___aaabbb___")
    assert align("u ab\n").stdout == "u 1 0.030 0.060 ab 0.900\n"


def test_a_corpus_is_aligned_with_its_own_transcripts_and_symbols():
    perfect_model()
    write_ark("test.ark", " ab", u="_b_")
    expected = align("u b\n").stdout
    nnlm("prepare", "kaldi", "test.ark", "--transcripts", "text", "--units", "chars", "-o", "test.h5")
    assert nnlm("align", "ctc.h5", "test.h5", *ONE_CORE).stdout == expected == "u 1 0.010 0.010 b 0.900\n"
    nnlm("prepare", "kaldi", "test.ark", "-o", "bare.h5")
    assert "no transcripts" in refusal("align", "ctc.h5", "bare.h5", *ONE_CORE)


def test_characters_without_spaces_are_timed_one_by_one():
    perfect_model("unspaced-chars", "你们好", "们你好")
    write_ark("test.ark", "们你好", u="_你_好")
    assert align("u 你好\n").stdout == "u 1 0.010 0.010 你 0.900\nu 1 0.030 0.010 好 0.900\n"


def test_a_symbol_that_the_model_lacks_takes_what_is_heard():
    perfect_model()
    write_ark("test.ark", " ab", u="_a_ __b_")
    result = align("u a x\n")
    assert result.stdout.splitlines()[1] == "u 1 0.060 0.010 x 0.900" and "lacks 1 of" in result.stderr
    assert "letter case" in align("u A B\n", run=refusal)


def test_a_transcript_too_long_for_its_frames_is_named():
    perfect_model()
    write_ark("test.ark", " ab", short="aa", u="b")
    assert "'short' has 2 frames, and its transcript needs 3" in align(
        "short aa\nu b\n", "-o", "ctm", run=refusal
    )
    assert not Path("ctm").exists()
    assert align("short aa\nu b\n", "--skip-bad").stdout == "u 1 0.000 0.010 b 0.900\n"


@pytest.mark.parametrize("command", [["align", "--references=text"], ["decode", "--ctm=ctm"]])
def test_a_frame_shift_that_is_no_number_is_refused(command):
    perfect_model()
    result = nnlm(*command, "ctc.h5", "train.ark", "--frame-shift=nan", *ONE_CORE, code=2)
    assert "'--frame-shift': nan is not a finite number" in result.stderr
