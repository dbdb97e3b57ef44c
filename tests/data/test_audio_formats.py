"""Recordings are read to their end, or named as damaged; and only they are read."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from recorded import FRAMES, RATE, encode, record, sweep, wav_bytes, write_wav_archive
from speech_rig import prepared, refusal

from nnlm.data.speech.frontend import Frontend
from nnlm.errors import InputError
from nnlm.formats.pcm import read_pcm


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def features_of(samples):
    record("plain.wav", samples)
    return prepared("audio plain.wav").features["plain"]


def rate_of(found):
    return Frontend.model_validate_json(found.streams["features"].frontend).sample_rate


def assert_whole_sweep(features):
    """A lossy codec blurs a frame or two, and may add some at either end or lose the last."""
    pitches, found = features_of(sweep()).argmax(axis=1)[:-2], features.argmax(axis=1)
    assert FRAMES - 2 <= len(found) <= FRAMES + 15
    windows = np.lib.stride_tricks.sliding_window_view(found, len(pitches))
    assert (np.abs(windows - pitches) > 1).sum(axis=1).min() <= 2


@pytest.mark.parametrize(
    ("name", "container", "codec", "piped"),
    [
        ("a.mp3", "mp3", "libmp3lame", False),
        ("a.mp3", "mp3", "libmp3lame", True),
        ("a.flac", "flac", "flac", True),
        ("a.wav", "wav", "pcm_s16le", True),
        ("a.m4a", "ipod", "aac", False),
        ("a.m4a", "ipod", "alac", False),
        ("a.aac", "adts", "aac", True),
        ("a.webm", "webm", "libopus", True),
        ("a.wav", "mp3", "libmp3lame", False),
        ("a", "flac", "flac", False),
    ],
)
def test_what_ffmpeg_wrote_is_read_to_its_end(name, container, codec, piped):
    encode(name, sweep(), container, codec, piped)
    assert_whole_sweep(prepared("audio", name).features["a"])


def test_a_piped_mp3_of_varying_bit_rate_is_read_to_its_end():
    """Its loud start has large frames, from which the length would be guessed too short."""
    samples = np.concatenate([np.random.default_rng(0).integers(-9000, 9000, 2000, np.int16), sweep()])
    encode("a.mp3", samples, "mp3", "libmp3lame", piped=True, flags="+qscale", global_quality="236")
    assert_whole_sweep(prepared("audio a.mp3").features["a"][12:])


@pytest.mark.parametrize("tag", [b"TAG" + b"title".ljust(125, b"\0"), b"\0" * 2000, b"\n"], ids=len)
def test_what_trails_an_mp3_does_no_harm(tag):
    encode("a.mp3", sweep(), "mp3", "libmp3lame")
    Path("a.mp3").write_bytes(Path("a.mp3").read_bytes() + tag)
    assert_whole_sweep(prepared("audio a.mp3").features["a"])


def test_joined_mp3_files_are_read_to_the_last_ones_end():
    encode("a.mp3", sweep(), "mp3", "libmp3lame")
    Path("a.mp3").write_bytes(2 * Path("a.mp3").read_bytes())
    features = prepared("audio a.mp3").features["a"]
    assert len(features) >= 2 * FRAMES
    assert_whole_sweep(features[-FRAMES - 15 :])


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_without_its_sizes_is_read_to_its_end(size):
    content, claim = wav_bytes(sweep()), size.to_bytes(4, "little")
    Path("a.wav").write_bytes(content[:4] + claim + content[8:40] + claim + content[44:])
    assert_array_equal(prepared("audio a.wav").features["a"], features_of(sweep()))


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "FLAC", "NIST", "AIFF", "AU", "CAF", "MP3"])
def test_a_truncated_file_is_named(kind):
    record("a", sweep(), format=kind)
    assert len(prepared("audio a").features["a"]) == FRAMES
    content = Path("a").read_bytes()
    Path("a").write_bytes(content[: len(content) * 3 // 5])
    assert "truncated" in refusal("audio a")


@pytest.mark.parametrize(
    ("name", "container", "codec"),
    [
        ("a.mp3", "mp3", "libmp3lame"),
        ("a.m4a", "ipod", "aac"),
        ("a.webm", "webm", "libopus"),
        ("a.opus", "ogg", "libopus"),
    ],
)
def test_a_truncated_file_of_ffmpegs_is_named(name, container, codec):
    encode(name, sweep(), container, codec)
    assert_whole_sweep(prepared("audio", name).features["a"])
    os.truncate(name, Path(name).stat().st_size * 4 // 5)
    assert "truncated" in refusal("audio", name)


def test_an_mp3_that_lost_frames_is_named():
    """Whatever follows would come too early."""
    encode("a.mp3", sweep(), "mp3", "libmp3lame")
    content = Path("a.mp3").read_bytes()
    third = len(content) // 3
    Path("a.mp3").write_bytes(content[:third] + bytes(third) + content[2 * third :])
    assert "less audio than its header says" in refusal("audio a.mp3")


def test_a_folder_gives_all_its_recordings():
    record("in/a.opus", sweep(), format="OGG", subtype="OPUS")
    record("in/b.wav", sweep())
    record("in/c.MP3", sweep())
    record("in/d.sph", sweep(), format="NIST")
    record("in/e.ogg", sweep())
    Path("in/README.txt").write_text("Five sweeps")
    found = prepared("audio in")
    assert found.keys == list("abcde")
    assert (rate_of(found), found.stderr) == (RATE, "")  # though Opus decodes at 48 kHz
    for features in found.features.values():
        assert_whole_sweep(features)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "OGG"])
@pytest.mark.parametrize("seconds", [0.2, 6])
def test_a_segment_has_the_samples_of_that_part_of_the_whole(kind, seconds):
    record("a", sweep(seconds=seconds), format=kind)
    starts = [int(seconds * 100 * share) for share in (0.7, 0, 0.2, 0.75, 0.5)]
    Path("segments").write_text("".join(f"{n} a {n / 100} {n / 100 + 0.045:.3f}\n" for n in starts))
    whole, parts = prepared("audio a").features["a"], prepared("audio a --segments segments").features
    for start in starts:
        assert_array_equal(parts[str(start)], whole[start : start + 3])


@pytest.mark.parametrize("given", ["wav.scp", "wav.ark", "ark:wav.ark", "ark:-"])
def test_recordings_in_an_archive(given):
    recordings = {"first": sweep(), "odd": sweep()[:4001], "last": sweep()[::-1]}
    write_wav_archive(recordings)
    found = prepared("audio", given, stdin=Path("wav.ark").read_bytes())
    assert found.keys == list(recordings)
    for key, samples in recordings.items():
        assert_array_equal(found.features[key], features_of(samples))


def test_a_wrong_offset_or_a_cut_archive_is_named():
    write_wav_archive({"a": sweep(), "b": sweep()})
    Path("wrong.scp").write_text("a wav.ark:3\n")
    assert "no WAV starts at byte 3" in refusal("audio wrong.scp")
    os.truncate("wav.ark", 60_000)
    for given in "wav.scp", "wav.ark":
        assert "truncated" in refusal("audio", given)
        assert prepared("audio --skip-bad", given).keys == ["a"]


def test_channels_that_cancel_are_refused():
    record("opposed.wav", np.stack([sweep(), -sweep()], axis=1))
    record("two_sides.wav", np.stack([sweep(), sweep()[::-1]], axis=1))
    record("silent.wav", np.zeros((900, 2)))
    record("faint.wav", np.stack([sweep(), -sweep()], axis=1) / 1e10, subtype="FLOAT")
    said = refusal("audio opposed.wav two_sides.wav silent.wav faint.wav")
    assert "1 bad" in said and "'opposed'" in said and "cancel" in said and "--channel" in said
    found = prepared("audio opposed.wav --channel 0")
    assert found.stderr == ""
    assert_array_equal(found.features["opposed"], features_of(sweep()))


def test_the_first_rate_is_taken_only_if_no_recording_loses_its_speech_band():
    for name, rate in zip("abc", (8000, RATE, RATE), strict=True):
        record(f"in/{name}.wav", sweep(rate), rate)
    assert "'b' has 16000 Hz" in refusal("audio in --skip-bad")
    said = prepared("audio in/b.wav in/c.wav in/a.wav").stderr
    assert "2 at 16000 Hz, 1 at 8000 Hz" in said and "--sample-rate" in said
    found = prepared("audio in --sample-rate 16000")
    assert (rate_of(found), found.stderr) == (RATE, "")


def test_files_of_one_name_are_told_apart_and_labelled_by_their_folders():
    for name in "yes/a.wav", "no/a.wav", "no/b.wav", "not sure/c.wav", "not sure/c.flac":
        record(f"in/{name}", sweep())
    found = prepared("audio in --folder-labels")
    labels = {key: found.streams["targets"].vocabulary[ids[0]] for key, ids in found.targets.items()}
    assert labels == {"no/a": "no", "b": "no", "c.flac": "not_sure", "c.wav": "not_sure", "yes/a": "yes"}
    assert "repeated" in refusal("audio in/no/b.wav in/no/b.wav")


PLAYLISTS = {
    "list.ffconcat": "ffconcat version 1.0\nfile other.mp3\n",
    "list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.5,\nother.mp3\n#EXT-X-ENDLIST\n",
}


@pytest.mark.parametrize("name", PLAYLISTS)
def test_a_playlist_is_not_followed(name):
    record("other.mp3", sweep())
    for path in name, "disguised.wav":
        Path(path).write_text(PLAYLISTS[name])
        Path("wav.scp").write_text(f"a {path}\n")
        assert "not WAV" in refusal("audio wav.scp")


@pytest.mark.parametrize("protocol", ["file:", "concat:", "cache:file:", "subfile,,start,0,end,0,,:"])
def test_a_name_is_a_files_and_never_a_url(protocol):
    record("a.wav", sweep())
    Path("wav.scp").write_text(f"a {protocol}a.wav\n")
    assert "No such file" in refusal("audio wav.scp")
    Path(f"{protocol}a.wav").write_bytes(wav_bytes(sweep()[:400]))
    assert len(prepared("audio wav.scp").features["a"]) == 1


@pytest.mark.parametrize("subtype", ["PCM_U8", "ULAW", "ALAW", "PCM_32", "DOUBLE"])
def test_samples_are_scaled_as_libsndfile_scales_them(subtype):
    record("a.wav", sweep() / 32768, subtype=subtype)
    record("b.wav", soundfile.read("a.wav")[0], subtype="FLOAT")
    found = prepared("audio a.wav b.wav").features
    np.testing.assert_allclose(found["a"], found["b"], atol=1e-3)


def test_tags_need_not_be_utf_8():
    content, tags = wav_bytes(sweep()), b"LIST\x12\0\0\0INFOINAM\x06\0\0\0" + "Cafés\0".encode("latin-1")
    size = (len(content) + len(tags) - 8).to_bytes(4, "little")
    Path("a.wav").write_bytes(content[:4] + size + content[8:36] + tags + content[36:])
    assert_array_equal(prepared("audio a.wav").features["a"], features_of(sweep()))


@pytest.mark.parametrize("rate", [1, 999, 2_000_000_000])
@pytest.mark.parametrize("options", ["", "--sample-rate 16000"])
def test_a_rate_that_no_audio_has_is_refused(rate, options):
    content = wav_bytes(sweep()[:50])
    Path("a.wav").write_bytes(content[:24] + rate.to_bytes(4, "little") + content[28:])
    assert f"sample rate of {rate:,} Hz" in refusal(f"audio a.wav {options}")


@pytest.mark.parametrize(
    ("container", "codec", "kind"),
    [("ipod", "aac", "MP4"), ("w64", "pcm_s16le", "W64"), ("asf", "wmav2", "WMA")],
)
def test_a_recording_is_not_taken_for_raw_samples(container, codec, kind):
    encode("a", sweep(seconds=0.1), container, codec, b="32000")
    with pytest.raises(InputError, match=f"{kind} header"):
        list(read_pcm(Path("a")))


def test_floats_on_the_scale_of_integers_are_refused():
    record("a.wav", np.float32(sweep()), subtype="FLOAT")
    assert "divide 16-bit ones by 32768" in refusal("audio a.wav")
    record("a.wav", sweep() / 2048, subtype="FLOAT")
    found = prepared("audio a.wav").features["a"]
    np.testing.assert_allclose(found, features_of(sweep()) + np.log(16**2), atol=1e-3)
    assert "--keep-audio would clip" in refusal("audio a.wav --keep-audio")


def test_an_mp3_whose_header_states_a_long_delay_is_whole():
    """As after `ffmpeg -ss 2 -c copy`."""
    encode("a.mp3", sweep(), "mp3", "libmp3lame")
    data = bytearray(Path("a.mp3").read_bytes())
    delays = data.index(b"Lav", data.index(b"Info")) + 21
    data[delays : delays + 3] = (3567 << 12 | 2000).to_bytes(3, "big")
    Path("cut.mp3").write_bytes(data)
    found = prepared("audio a.mp3 cut.mp3").features
    assert 0 < len(found["cut"]) < len(found["a"])
