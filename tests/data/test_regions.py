"""Regions of time: reading them, and `prepare audio --regions`."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from speech_rig import prepared, refusal

from nnlm.errors import InputError
from nnlm.formats.ctm import CtmWord, ctm_lines
from nnlm.formats.regions import read_regions

PLAIN = "a 0.5 0.75 no\nb 0 0.3 yes\na 0.1 0.25 yes\n"
FORMS = {
    "plain": PLAIN,
    "from windows": "\ufeff# key start end label\r\n\r\n" + PLAIN.replace(" ", "\t").replace("\n", " \r\n"),
    "detected": PLAIN.replace("\n", " 0.93\n"),
    "ctm": ";; by hand\na A 0.5 0.25 no\nb 1 0 0.3 yes 0.9\na 1 0.1 0.15 yes\n",
    "rttm": "SPKR-INFO a 1 <NA> <NA> <NA> unknown no <NA>\n"
    "SPEAKER a 1 0.5 0.25 <NA> <NA> no <NA> <NA>\n"
    "SPEAKER b 1 0 0.3 <NA> <NA> yes <NA> <NA>\n"
    "SPEAKER a 1 0.1 0.15 <NA> <NA> yes <NA>\n",
}


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    """Each of one second, or 98 frames."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for key in "abc":
        soundfile.write(f"in/{key}.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 8000)


def written(text):
    Path("marks").write_text(text, "utf-8")
    return Path("marks")


def labelled(text, *options):
    found = prepared("audio in --threads 1 --regions", str(written(text)), *options)
    names = found.streams["targets"].vocabulary
    return {key: [names[at] for at in ids] for key, ids in found.targets.items()}


def runs(*labels_and_frames):
    return [label or "<none>" for label, frames in labels_and_frames for _ in range(frames)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_regions(form):
    found = read_regions(written(FORMS[form]))
    assert {key: [each[:3] for each in regions] for key, regions in found.items()} == {
        "a": [(0.1, 0.25, "yes"), (0.5, 0.75, "no")],
        "b": [(0, 0.3, "yes")],
    }


def test_a_label_may_have_spaces():
    assert read_regions(written("\na 1 2 speaker 1\n")) == {"a": [(1, 2, "speaker_1", "marks, line 2")]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key start end label\n" + PLAIN, "line 1: 'start' is not a time.*header"),
        ("My regions\n" + PLAIN, "line 1 has 'My regions'.*title"),
        ("a,0.1,0.2,yes\n", "spaces or tabs"),
        (PLAIN + "a 0,8 0,9 no\n", "line 4: '0,8' is not a time"),
        ("a -1 2 no\n", "'-1' is not a time"),
        ("a 0 nan no\n", "'nan' is not a time"),
        ("a 0.5 0.2 no\n", "not its duration"),
        (FORMS["rttm"] + "SPEAKER a 1 0.8\n", "line 5 has .*write 'SPEAKER"),
        ("SPEAKER a 1 0 1 <NA> <NA> Speaker 2 <NA> <NA>\n", "line 1 has 11 fields.*_ for each space"),
        (FORMS["ctm"] + "a 0.8 0.9 7 0.5\n", "line 5 has .*write 'key 1"),
        ("\n", "no regions"),
    ],
)
def test_a_wrong_line_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read_regions(written(text))


def test_each_frame_gets_a_label():
    assert labelled(PLAIN) == {
        "a": runs(("", 10), ("yes", 15), ("", 25), ("no", 25), ("", 23)),
        "b": runs(("yes", 30), ("", 68)),
        "c": runs(("", 98)),
    }


def test_words_that_align_timed_get_their_own_frames_back():
    words = [CtmWord("up", 7 * 0.01, 22 * 0.01, 1), CtmWord("to", 29 * 0.01, 73 * 0.01, 1)]
    assert labelled(ctm_lines("a", words))["a"] == runs(("", 7), ("up", 22), ("to", 69))


def test_labels_do_not_drift_where_the_shift_is_no_whole_number_of_samples():
    labels = labelled("a 0.9 0.95 x\n", "--sample-rate=1050", "--mel-bins=3")["a"]
    assert labels.index("x") == 94  # 0.9 s is sample 945, and a shift is 10 samples


def test_segments_take_their_own_regions_or_their_recordings():
    Path("segments").write_text("early a 0 0.4\nlate a 0.6 1\nown b 0.5 1\n")
    assert labelled(PLAIN.replace("b ", "own "), "--segments=segments") == {
        "early": runs(("", 10), ("yes", 15), ("", 13)),
        "late": runs(("no", 15), ("", 23)),
        "own": runs(("yes", 30), ("", 18)),
    }


def test_a_part_with_its_recordings_key_says_how_it_is_timed():
    Path("parts.json").write_text('{"audio_filepath": "in/a.wav", "offset": 0.5, "duration": 0.5}\n')
    found = prepared("audio parts.json --threads 1 --regions", str(written("a 0.1 0.2 yes\n")))
    assert "'a' names both a recording and its part from 0.5 s on" in found.stderr
    assert np.flatnonzero(found.targets["a"]).tolist() == list(range(10, 20))


def test_one_label_joins_regions_that_overlap():
    found = labelled(PLAIN + "a 0.2 0.6 maybe\n", "--region-label=speech")
    assert found["a"] == runs(("", 10), ("speech", 65), ("", 23))


def test_none_in_capitals_marks_nothing():
    found = labelled("a 0 0.5 <NONE>\na 0.5 0.75 YES\n", "--region-label=speech")
    assert found["a"] == runs(("", 50), ("speech", 25), ("", 23))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "a 0.7 0.8 yes",
            "(marks, line 4) overlaps the region from 0.5 to 0.75 s (marks, line 1)",
        ),
        ("a 0.9 1.2 yes", "0.9 to 1.2 s (marks, line 4) lies outside its 1 s of audio"),
        ("a 1 1.05 yes", "lies outside"),
        ("d 0 1 yes", "'d' (marks, line 4): it is not among the inputs"),
    ],
)
def test_a_bad_region_is_named_or_skipped(line, message):
    assert message in refusal("audio in --regions", str(written(PLAIN + line)))
    assert list(labelled(PLAIN + line, "--skip-bad")) == [key for key in "abc" if key != line[0]]


def test_a_region_is_checked_where_only_decoding_tells_the_length():
    soundfile.write("in/d.ogg", np.zeros(8000), 8000)
    assert "lies outside" in refusal("audio in --regions", str(written("d 0 2 x\n")))


def test_keys_that_match_nothing_are_refused_even_when_skipping():
    assert "like 'a.wav'" in refusal("audio in --skip-bad --regions", str(written("a.wav 0 1 x\n")))


def test_regions_go_with_no_other_targets():
    assert "only one of" in refusal("audio in --folder-labels --regions marks")
    assert "only with --regions" in refusal("audio in --region-label speech")
