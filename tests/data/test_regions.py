"""Regions of time: reading them, and `prepare audio --regions`."""

import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from speech_rig import prepared, refusal

from nnlm.data.speech.annotations import Annotations
from nnlm.errors import InputError
from nnlm.formats.ctm import CtmWord, ctm_lines, event_line, events_header
from nnlm.formats.labels import Segment, read_regions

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
    "rttm in lower case": "speaker a 1 0.5* 0.25* <na> <na> no <na>\nLEXEME a 1 0 1 hi lex no <NA>\n"
    'speaker "b" 1 0 0.3 <na> <na> yes <na>\nspeaker a 1 0.1 0.15 <na> <na> yes <na>\n',
    "ctm with alternatives": "a A * * <ALT_BEGIN>\na A 0.5 0.25 no\na A * * <ALT>\na A 0.5 0.1 know\n"
    "a A * * <ALT_END>\nb A 0 0.3 yes\na A 0.1 0.15 yes\n",
    "stm": ';; LABEL "O" "All" "1;"\na 1 no 0.5 0.75 <O> 2 { a / @ }\nb 1 yes 0 0.3\na 1 yes 0.1 0.25 hi\n',
    "commented": PLAIN.replace("no\n", "no # checked\n").replace("0.3 yes", "0.3 yes\t#twice, 1.5"),
    "quoted": PLAIN.replace("a ", '"a" ').replace("b ", "'b' ").replace("no", '"no"'),
    "no-break spaces": PLAIN.replace(" ", "\N{NO-BREAK SPACE}"),
    "titled": "My regions\n" + PLAIN,
    "header": "key start end label\n" + PLAIN,
    "commas": PLAIN.replace(" ", ", ") + ",,,\n",
    "header with commas": "meeting, start, end, label\n" + PLAIN.replace(" ", ", "),
    "decimal commas": PLAIN.replace(".", ","),
    "quoted decimal commas": 'a,"0,5","0,75",no\nb,0,"0,3",yes\na,"0,1","0,25",yes\n',
    "semicolons": "Datei;Anfang;Ende;Klasse\n" + PLAIN.replace(".", ",").replace(" ", ";"),
    "clock": "a\t00:00:00.50\t00:00:00,75\tno\nb\t0:00\t0:00.3\tyes\na\t0:00:00.1\t0:00.25\tyes\n",
    "other columns": "Take 2 of 3\n\n,Label,Note,Duration (ms),startTime,id,File name\n"
    '0,no,"faint, far",250,0.5,7,a\n1,yes,,300,0,8,b\n2,yes,,150,0.1,9,a\n',
    "onsets, joined": "filename\tonset\toffset\tevent_label\na\t0.5\t0.75\tno\nb\t0\t0.3\tyes\n"
    "filename\tonset\toffset\tevent_label\na\t0.1\t0.25\tyes\n",
}


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    """Each of one second, or 98 frames."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for key in "abc":
        soundfile.write(f"in/{key}.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 8000)


def written(text, name="marks"):
    Path(name).write_text(text, "utf-8")
    return Path(name)


def for_all(text):
    """With a line for each recording, so that none is unmarked."""
    return str(written(text + "\na 0 0 <none>\nb 0 0 <none>\nc 0 0 <none>\n"))


def labelled(text, *options):
    return frame_labels("in --regions", for_all(text), *options)


def frame_labels(command, *options):
    found = prepared(f"audio --threads 1 {command}", *options)
    names = [*found.streams["targets"].vocabulary, "?"]  # -1 is unscored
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


@pytest.mark.parametrize(
    ("text", "key", "region"),
    [
        ("\na 1 2 speaker 1\n", "a", (1, 2, "speaker_1")),
        ("a 1 2 speaker #2\n", "a", (1, 2, "speaker_#2")),
        ("take 1\t2\t3\tdog bark\n", "take_1", (2, 3, "dog_bark")),
        ("7 1 2 3\n", "7", (1, 2, "3")),
        ("a 1:02:03.5 63:00 x\n", "a", (3723.5, 3780, "x")),
        ("rec 1 103 0.5 2.0 hello\n", "rec", (0.5, 2, "103")),
        ("1.000000\t2.500000\t3 dogs\n\\\t100.0\t900.0\n", "marks", (1, 2.5, "3_dogs")),
        ("34.5 44 speech\n", "marks", (34.5, 44, "speech")),
        ("1.0\t2.0\t\n", "marks", (1, 2, "")),
    ],
)
def test_a_line_is_read_as_meant(text, key, region):
    assert {key: [each[:3] for each in own] for key, own in read_regions(written(text)).items()} == {
        key: [region]
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 0.5s 1s yes\n" + PLAIN, "line 1 has 'a 0.5s 1s yes'"),
        ("0.1\t0.2\tyes\n#DIV/0!\t0.5\tno\n", "line 2: '#DIV/0!' is not a time"),
        ("file,start (min),end (min),label\na,1,2,yes\n", "line 1 has .*times in seconds"),
        ("a,0,1,0,2,yes\n", "line 1 has"),
        ("key,start,end,label\na,0,1,0,2,yes\n", "line 2 has 6 cells"),
        (PLAIN + "a 1,234 1,300 no\n", "line 4: the comma of '1,234' may mark decimals or thousands"),
        (PLAIN + "a -1 2 no\n", "'-1' is not a time"),
        (PLAIN + "a 0 nan no\n", "'nan' is not a time"),
        (PLAIN + "a 0:00:01:12 0:00:02:00 no\n", "'0:00:01:12' is not a time"),
        ("a A * * <ALT_BEGIN>\na A 0 1 no\n", "line 1: these alternatives never end"),
        ("a A 0 1 no\na A * * <ALT>\n", "line 2: <ALT> is out of place"),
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
    found = frame_labels("in/a.wav --regions", str(written(ctm_lines("a", words))))
    assert found["a"] == runs(("", 7), ("up", 22), ("to", 69))


def test_labels_do_not_drift_where_the_shift_is_no_whole_number_of_samples():
    labels = labelled("a 0.9 0.95 x\n", "--sample-rate=1050", "--mel-bins=3")["a"]
    assert labels.index("x") == 94  # 0.9 s is sample 945, and a shift is 10 samples


def test_segments_take_their_own_regions_or_their_recordings():
    Path("segments").write_text("early a 0 0.4\nlate a 0.6 1\nown b 0.5 1\n")
    assert frame_labels("in --segments=segments --regions", str(written(PLAIN.replace("b ", "own ")))) == {
        "early": runs(("", 10), ("yes", 15), ("", 13)),
        "late": runs(("no", 15), ("", 23)),
        "own": runs(("yes", 30), ("", 18)),
    }


def test_a_part_with_its_recordings_key_takes_only_regions_that_must_be_the_recordings():
    Path("parts.json").write_text('{"audio_filepath": "in/a.wav", "offset": 0.5, "duration": 0.5}\n')
    assert "may be timed in either" in refusal("audio parts.json --regions", str(written("a 0.1 0.2 yes\n")))
    found = frame_labels("parts.json --regions", str(written("a 0.6 0.7 yes\n")))
    assert found["a"] == runs(("", 10), ("yes", 10), ("", 28))


def test_a_recording_without_a_line_is_not_taken_for_silence():
    said = refusal("audio in --regions", str(written("a 0 0.5 yes\n")))
    assert "2 bad utterances" in said and "'b' (in/b.wav): it is not in marks" in said
    assert list(frame_labels("in --regions marks --skip-bad")) == ["a"]
    assert frame_labels("in --regions marks --allow-unmarked")["b"] == runs(("", 98))


def test_files_without_keys_are_for_the_recordings_of_their_names():
    for key, text in {
        "a": "0.1\t0.3\t\n",
        "b": "0 0.2 speech\n0.2 1 non-speech\n",
        "c": "0 1 silence",
    }.items():
        written(text, f"{key}.lab")
    assert frame_labels("in --regions *.lab --region-label speech") == {
        "a": runs(("", 10), ("speech", 20), ("", 68)),
        "b": runs(("speech", 20), ("", 78)),
        "c": runs(("", 98)),
    }
    assert "a.lab, line 1) has no label" in refusal("audio in --regions *.lab")
    assert "is a point" in refusal("audio in/a.wav --regions", str(written("0.5\t0.5\tyes\n", "a.txt")))


def test_a_key_may_be_a_files_name_or_path():
    assert labelled("a.wav 0.5 0.75 no\nC:\\in\\b.WAV 0 0.3 yes\nin/a.wav 0.1 0.25 yes\n") == labelled(PLAIN)
    assert "could both be" in refusal("audio in --regions", for_all("x/a.wav 0 1 no\ny/a.wav 0 1 yes"))


def test_case_tells_phones_apart_but_not_words():
    labels = "Speech", "speech", "SPEECH", "s", "S", "ts", "tS", "caf\u00e9", "cafe\u0301"
    found = labelled("".join(f"a 0.{at} 0.{at + 1} {label}\n" for at, label in enumerate(labels)))
    assert found["a"][:90:10] == ["speech"] * 3 + ["s", "S", "ts", "tS"] + ["caf\u00e9"] * 2


@pytest.mark.parametrize(
    "text",
    [
        "SPEAKER a 1 0.1 0.4 <NA> <NA> x <NA>\nNOSCORE a 1 0.4 0.2 <NA> <NA> <NA> <NA>\n",
        "SPEAKER a 1 0.1 0.3 <NA> <NA> x <NA>\nNON-LEX a 1 0.4 0.2 <NA> laugh x <NA>\n",
        "a 1 inter_segment_gap 0 0.1\na 1 x 0.1 0.4 hi\na 1 y 0.4 0.6 <o> IGNORE_TIME_SEGMENT_IN_SCORING\n",
        "a 1 x 0.1 0.4 hi\na 1 excluded_region 0.4 0.6\n",
        "a 1 0 0.1 <eps>\na 1 0.1 0.3 silence\na 1 0.4 0.2 cough 1.0 non-lex x\n",
        "a 1 0.1 0.3 hi\na 1 * * <ALT_BEGIN>\na 1 0.4 0.2 uh\na 1 * * <ALT>\na 1 * * @\na 1 * * <ALT_END>\n",
        "a 0.1 0.4 x\na 0.4 0.6 <unscored>\n",
    ],
)
def test_unscored_time_is_no_target(text):
    found = frame_labels("in/a.wav --region-label speech --regions", str(written(text)))
    assert found["a"] == runs(("", 10), ("speech", 30), ("?", 20), ("", 38))


def test_uem_says_what_is_scored():
    written("a 0.1 0.5 yes\nc 0 0.1 yes\n"), written("a 1 0.2 0.6\na 1 0.9 5\nb.sph 1 0 1\n", "all.uem")
    assert frame_labels("in --regions marks --regions all.uem") == {
        "a": runs(("?", 20), ("yes", 30), ("", 10), ("?", 30), ("", 8)),
        "b": runs(("", 98)),
        "c": runs(("yes", 10), ("", 88)),
    }
    assert "give the regions too" in refusal("audio in --regions", str(written("a 1 0.0 1.0\n")))


@pytest.mark.parametrize("names", ["12", "01", "AB", "ab"])
def test_a_channel_takes_only_its_own_regions(names):
    soundfile.write("call.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2)), 8000)
    written(f"call {names[0]} 0 0.3 ann\ncall {names[1]} 0.2 0.3 bob\n")
    Path("segments").write_text("left call 0 1 0\nright call 0 1 1\n")
    found = frame_labels("call.wav --regions marks --segments segments")
    assert found == {"left": runs(("ann", 30), ("", 68)), "right": runs(("", 20), ("bob", 30), ("", 48))}
    assert frame_labels("call.wav --regions marks --channel 1")["call"] == found["right"]
    assert "with --channel" in refusal("audio call.wav --regions marks")


def test_regions_of_another_channel_are_refused():
    soundfile.write("call.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2)), 8000)
    assert "only the channels 1" in refusal(
        "audio call.wav --channel 1 --regions", str(written("call 1 0 1 x"))
    )
    assert frame_labels("call.wav --channel 1 --regions", str(written("call NA 0 1 x")))["call"] == ["x"] * 98


@pytest.mark.parametrize("seed", range(3))
def test_segments_get_the_regions_that_a_full_search_finds(seed):
    random = np.random.default_rng(seed)
    spans = np.sort(random.choice(400, 80, replace=False)).reshape(-1, 2).tolist()
    annotations = Annotations([written("".join(f"a {start} {end} x\n" for start, end in spans))], None)
    for first, length in random.integers(1, [400, 60], (50, 2)).tolist():
        inside = [(max(start - first, 0), min(end - first, length)) for start, end in spans]
        found = annotations.of(Segment("segment", "a", first), length, 500).regions
        assert [each[:2] for each in found] == [(start, end) for start, end in inside if start < end]


def test_a_segment_reads_few_of_its_recordings_regions():
    annotations = Annotations([written("".join(f"a {at} {at}.5 x\n" for at in range(2000)))], "speech")
    annotations.of(Segment("first", "a", 0), 1, 2000)
    lines = []

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        found = annotations.of(Segment("later", "a", 1000), 3, 2000).regions
    finally:
        sys.settrace(previous)
    assert len(found) == 3 and len(lines) < 300


@pytest.mark.parametrize(
    "text",
    [
        "a yes\nb hey_you\nc <none>\n",
        "a Yes # checked\n'b' hey_you\n\nc <NONE>\nd yes\n",
        "a.wav,yes\nin/b.wav,hey you\nc.wav,<none>\n,\n",
        'Clips, 2 May\nClass;Note;File name\nyes;;a.wav\nhey you;"x;y";b.wav\n<none>;;c.wav\n',
        'key\tlabel\r\n"a"\tyes\r\nb\they you\r\nc\t<none>\r\n',
    ],
)
def test_labels_of_clips_are_read_as_saved(text):
    found = frame_labels("in --skip-bad --labels", str(written(text)))
    assert found == {"a": ["yes"], "b": ["hey_you"], "c": ["<none>"]}


def test_a_label_that_may_be_another_files_is_refused():
    assert "may be 'x/a.wav' or 'y/a.wav'" in refusal(
        "audio in/a.wav --labels", str(written("x/a.wav 1\ny/a.wav 2"))
    )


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
            "the region at marks, line 4 overlaps that at marks, line 1",
        ),
        ("a 0.9 1.2 yes", "0.9 to 1.2 s (marks, line 4) lies outside its 1 s of audio"),
        ("a 1 1.05 yes", "lies outside"),
        ("d 0 1 yes", "'d' (marks, line 4): it is not among the inputs"),
    ],
)
def test_a_bad_region_is_named_or_skipped(line, message):
    assert message in refusal("audio in --regions", for_all(PLAIN + line))
    assert list(labelled(PLAIN + line, "--skip-bad")) == [key for key in "abc" if key != line[0]]


def test_a_region_is_checked_where_only_decoding_tells_the_length():
    soundfile.write("in/d.ogg", np.zeros(8000), 8000)
    assert "lies outside" in refusal("audio in --regions", for_all("d 0 2 x"))


def test_keys_that_match_nothing_are_refused_even_when_skipping():
    assert "like 'z'" in refusal("audio in --skip-bad --regions", str(written("z 0 1 x\n")))


def test_regions_go_with_no_other_targets():
    assert "--folder-labels and --regions cannot be combined" in refusal(
        "audio in --folder-labels --regions marks"
    )
    assert "--region-label needs --regions" in refusal("audio in --region-label speech")


def test_files_that_may_count_channels_differently_are_refused():
    soundfile.write("call.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (8000, 2)), 8000)
    written("call 1 0 1 x", "one"), written("other 0 0 1 x", "zero")
    assert "counts channels from 0" in refusal("audio call.wav --channel 0 --regions one --regions zero")


def test_a_silent_recordings_own_file_of_labels_may_be_empty():
    for name, text in ("loud", "0\t1\tx\n"), ("quiet", ""):
        soundfile.write(f"{name}.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000), 8000)
        written(text, f"{name}.lab")
    found = frame_labels("loud.wav quiet.wav --regions *.lab")
    assert found == {"loud": runs(("x", 98)), "quiet": runs(("", 98))}


@pytest.mark.parametrize("form", ["plain", "csv", "tsv"])
def test_events_whose_key_looks_like_a_comment_are_read_back(form):
    text = events_header(form) + event_line(form, "#a", (1, 2, "x", 0.5), None)
    assert [region[:3] for region in read_regions(written(text))["#a"]] == [(1, 2, "x")]
