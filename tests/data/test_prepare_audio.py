import gzip
import tracemalloc
from pathlib import Path

import av
import h5py
import numpy as np
import pytest
import soundfile
import soxr
from numpy.testing import assert_allclose, assert_array_equal
from speech_rig import invoke, prepared, refusal

from nnlm.api.preparing import prepare_audio
from nnlm.data.speech import extraction
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.data.speech.sources import open_sources


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(samples, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, samples).astype(np.int16)


def record(name, samples, rate=8000, subtype=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, rate, subtype)


def mel(hertz):
    return 1127 * np.log1p(hertz / 700)


def kaldi_filterbank(samples, rate=8000, bins=40, snip_edges=True):
    length, shift = rate // 40, rate // 100
    count = (len(samples) + shift // 2) // shift
    if not snip_edges:
        samples = np.pad(samples, (length // 2 - shift // 2, length), "symmetric")
    frames = np.lib.stride_tricks.sliding_window_view(samples.astype(float), length)[::shift][:count]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - 0.97 * np.hstack([frames[:, :1], frames[:, :-1]])
    size = 2 ** int(np.ceil(np.log2(length)))
    power = np.abs(np.fft.rfft(frames * np.hanning(length) ** 0.85, size)) ** 2
    edges = np.linspace(mel(20), mel(rate / 2), bins + 2)
    pitches = mel(np.fft.rfftfreq(size, 1 / rate))
    filters = np.array([np.interp(pitches, edges[i : i + 3], [0, 1, 0]) for i in range(bins)])
    return np.log(power @ filters.T)


@pytest.mark.parametrize(("rate", "snip_edges"), [(8000, True), (16000, False), (44100, True)])
def test_features_follow_kaldis_definition_across_blocks(rate, snip_edges):
    record("a.wav", noise(70_001), rate)
    found = prepared("audio a.wav --mel-bins 23" + " --no-snip-edges" * (not snip_edges))
    assert_allclose(found.features["a"], kaldi_filterbank(noise(70_001), rate, 23, snip_edges), atol=2e-3)
    expected = Frontend(sample_rate=rate, mel_bins=23, snip_edges=snip_edges, round_samples=True)
    assert Frontend.model_validate_json(found.streams["features"].frontend) == expected


def test_the_container_does_not_matter():
    samples = noise(2000)
    record("in/a.wav", samples)
    record("in/b.WAV", samples, subtype="PCM_24")
    record("in/c.wav", samples / 32768, subtype="FLOAT")
    record("in/deep/d.flac", samples)
    record("in/deep/e 1.wav", np.stack([samples + noise(2000, 1), samples - noise(2000, 1)], axis=1))
    Path("in/._a.wav").write_text("left by macOS")
    found = prepared("audio in")
    assert found.keys == ["a", "b", "c", "d", "e_1"]
    for features in found.features.values():
        assert_array_equal(features, found.features["a"])


def test_asterisks_headerless_g722_is_known_by_its_suffix():
    tone = (8000 * np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000)).astype(np.int16)
    record("in/plain.wav", tone, 16000)
    frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
    frame.sample_rate = 16000
    with av.open("in/coded.g722", "w") as file:
        stream = file.add_stream("g722", 16000, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode()])
    found = prepared("audio in").features
    assert_allclose(found["coded"][5:].max(1), found["plain"][5:].max(1), atol=0.05)


def test_a_channel_can_be_chosen():
    record("a.wav", np.stack([noise(900), noise(900, 1)], axis=1))
    assert_allclose(
        prepared("audio a.wav --channel 1").features["a"], kaldi_filterbank(noise(900, 1)), atol=2e-3
    )
    assert "no channel 2" in refusal("audio a.wav --channel 2")


def test_resampling_keeps_a_tones_pitch_level_and_length():
    for name, rate in zip("abc", (16000, 8000, 44100), strict=True):
        record(f"{name}.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(rate) / rate), rate)
    peak = np.abs(np.linspace(mel(20), mel(8000), 42)[1:-1] - mel(1000)).argmin()
    found = prepared("audio a.wav b.wav c.wav").features
    for features in found.values():
        assert features.argmax(axis=1).tolist() == [peak] * 98
        assert_allclose(features[:, peak], found["a"][:, peak], atol=0.01)


@pytest.mark.parametrize("given", ["narrow.wav", "float.wav", "deep.flac"])
def test_an_empty_band_has_the_level_that_a_16_bit_file_gives_it(given):
    record("narrow.wav", noise(4000))
    wide = soxr.resample(noise(4000) / 32768, 8000, 16000)
    record("float.wav", wide, 16000, "FLOAT")
    record("deep.flac", wide, 16000, "PCM_24")
    (found,) = prepared(f"audio {given} --sample-rate 16000").features.values()
    expected = kaldi_filterbank(np.rint(32768 * wide), 16000)
    assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.1)
    assert (kaldi_filterbank(32768 * wide, 16000)[:, -3:] < found[:, -3:] - 2).all()


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_resampled_features_do_not_depend_on_the_blocks_and_silence_stays_silent(rate):
    filterbank, random = (
        Filterbank(Frontend(sample_rate=16000, round_samples=True)),
        np.random.default_rng(rate),
    )
    samples = np.float32(np.append(noise(rate // 2), np.zeros(rate // 4)) / 32768)
    blocks = np.split(samples, np.sort(random.integers(len(samples), size=30)))
    whole, in_blocks = (
        np.concatenate(list(filterbank.extract(each, rate, 0))) for each in ([samples], blocks)
    )
    assert_array_equal(in_blocks, whole)
    assert_allclose(whole[-15:], np.log(np.finfo(np.float32).eps))


@pytest.mark.parametrize("snip_edges", [True, False])
def test_frames_are_counted_right_before_they_are_made(snip_edges):
    filterbank = Filterbank(Frontend(sample_rate=8000, snip_edges=snip_edges))
    for rate, samples in [(16000, n) for n in range(557, 562)] + [(11025, n) for n in range(382, 390)]:
        frames = np.concatenate(list(filterbank.extract([np.zeros(samples, np.float32)], rate, 0)))
        assert filterbank.count_frames(samples, rate) == len(frames)


def test_threads_change_neither_order_nor_dither():
    for index in range(20):
        record(f"in/{index:02}.wav", noise(300 + 9000 * (index % 7 == 0), index))
    one, three = (prepared(f"audio in --dither 1 --threads {threads}") for threads in (1, 3))
    assert one.keys == three.keys == [f"{index:02}" for index in range(20)]
    assert all(np.array_equal(one.features[key], three.features[key]) for key in one.keys)
    assert not np.array_equal(one.features["00"], prepared("audio in/00.wav").features["00"])


@pytest.mark.parametrize("location", ["long.flac", "echo >> runs; cat long.flac |"])
def test_a_data_folder_is_cut_into_its_segments(location):
    samples = noise(16000)
    record("long.flac", samples)
    Path("data").mkdir()
    Path("data/wav.scp").write_text(f"long {location}\n")
    Path("data/segments").write_text("z long 0.5 0.75\nrest long 1.5 -1\nover long 1.0 2.3\n")
    found = prepared("audio data --allow-pipes --sample-rate 8000")
    assert found.keys == ["z", "rest", "over"]
    for key, part in {"z": samples[4000:6000], "rest": samples[12000:], "over": samples[8000:]}.items():
        assert_allclose(found.features[key], kaldi_filterbank(part), atol=2e-3)
    assert location == "long.flac" or Path("runs").read_text() == "\n"


def test_segments_in_any_order_decode_each_recording_once(monkeypatch):
    names = {"a": "a.mp3", "b": "b.ogg", "c": "c.wav.gz", "d": "d.wav"}
    for seed, name in enumerate(names.values()):
        record(name.removesuffix(".gz"), noise(8000, seed))
    Path("c.wav.gz").write_bytes(gzip.compress(Path("c.wav").read_bytes()))
    Path("wav.scp").write_text("".join(f"{key} {name}\n" for key, name in names.items()))
    lines = [f"{key}{n} {key} {n / 10} {n / 10 + 0.2}\n" for key in names for n in (*range(6), 30)]
    opened, open_sound = [], extraction.open_sound
    monkeypatch.setattr(extraction, "open_sound", lambda *each: opened.append(each[0]) or open_sound(*each))
    monkeypatch.setattr(extraction, "SPOOL_BYTES", 1 << 12)

    def stored(lines):
        Path("segments").write_text("".join(lines))
        opened.clear()
        invoke("audio wav.scp --segments segments --skip-bad --keep-audio --threads 2")
        with h5py.File("out.h5") as file:
            features = np.split(file["features/data"][()], file["features/offsets"][1:-1])
            audio = np.split(file["audio_samples"][()], file["audio_offsets"][1:-1])
            return {
                key: (frames.tobytes(), samples.tobytes())
                for key, frames, samples in zip(file["keys"].asstr(), features, audio, strict=True)
            }

    shuffled = np.random.default_rng(0).permutation(lines).tolist()
    expected, found = stored(lines), stored(shuffled)
    assert list(found) == [line.split()[0] for line in shuffled if "30 " not in line]
    assert found == expected
    assert [opened.count(names[key]) for key in "abc"] == [2, 2, 2]  # for its header, and to decode it


def test_bad_segments_are_named():
    record("a.wav", noise(8000))
    Path("segments").write_text("ok a 0 1\nlate a 0 1.6\nback a 1 0.5\nlost b 0 1\ncomma a 0,1 0,5\n")
    message = refusal("audio a.wav --segments segments")
    assert all(f"'{key}' (segments, line" in message for key in ("late", "back", "lost", "comma"))
    assert prepared("audio a.wav --segments segments --skip-bad").keys == ["ok"]


def test_commands_run_only_when_allowed():
    record("a.wav", noise(900))
    Path("wav.scp").write_text("a touch ran; cat a.wav |\nb false |\n")
    assert "--allow-pipes" in refusal("audio wav.scp --skip-bad")
    assert not Path("ran").exists()
    assert "'false' failed" in refusal("audio wav.scp --allow-pipes")
    assert prepared("audio wav.scp --allow-pipes --skip-bad").keys == ["a"]


def test_a_wav_that_was_written_to_a_pipe_is_not_truncated():
    record("a.wav", noise(900))
    content = Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert len(prepared("audio a.wav").features["a"]) == 9


def test_bad_recordings_are_named_at_once_or_skipped():
    for name in ("good.wav", "unlabelled.wav", "cut.wav", "cut_flac.flac", "last.wav"):
        record(name, noise(9000))
    for path in Path().glob("cut*"):
        path.write_bytes(path.read_bytes()[:-3000])
    record("empty.wav", noise(0))
    record("short.wav", noise(199))
    record("nan.wav", np.append(np.zeros(40_000), np.nan), subtype="FLOAT")
    Path("text.wav").write_text("not audio")
    keys = ["good", "good", "unlabelled", "cut", "cut_flac", "empty", "short", "nan", "text", "gone", "last"]
    Path("wav.scp").write_text("".join(f"{key} {key}.{'flac' if 'flac' in key else 'wav'}\n" for key in keys))
    Path("labels").write_text("".join(f"{key} {key}\n" for key in {*keys, "extra"} - {"unlabelled"}))
    lines = refusal("audio wav.scp --labels labels").splitlines()
    causes = {"good": "repeated", "unlabelled": "not in labels", "extra": "not among", "cut": "truncated"}
    causes |= {"empty": "is empty", "short": "shorter", "text": "not WAV", "gone": "working directory"}
    for key, cause in causes.items():
        assert any(f"'{key}'" in line and cause in line for line in lines), key
    found = prepared("audio wav.scp --labels labels --skip-bad")
    assert found.keys == found.streams["targets"].vocabulary == ["good", "last"]
    assert "left out 10 bad" in found.stderr
    assert_array_equal(found.features["good"], found.features["last"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--mel-bins 200", "lower --mel-bins"),
        ("--mel-bins 0", "--mel-bins 0"),
        ("--high-frequency 7600", "reaches 4000"),
        ("--frame-length 0.025 --frame-shift 0.01", "milliseconds"),
        ("--window kaiser", "povey"),
        ("--units chars", "--transcripts"),
        ("--labels x --transcripts x", "--labels and --transcripts cannot be combined"),
    ],
)
def test_unusable_options_are_refused(options, said):
    record("a.wav", noise(900))
    assert said in refusal(f"audio a.wav {options}")


def test_inputs_are_told_apart():
    record("in/a.wav", noise(900))
    lists = {
        "a.scp": "in/a.wav",
        "b.scp": "sox x.sph -t wav - |",
        "c.scp": "x.ark:12",
        "d.scp": "copy-feats x - |",
    }
    for name, value in lists.items():
        Path(name).write_text(f"key {value}\n")
    Path("x.ark").write_bytes(b"some_long_k [ 1 ]")
    Path("x.txt").write_text("some words\n")
    for name in "x.FLAC", "x.ark.gz":
        Path(name).touch()
    for prefer in "audio", "features":
        with open_sources(
            list(map(Path, [*lists, "in", "x.FLAC", "x.ark.gz", "x.txt"])), prefer, False
        ) as found:
            assert [each.name for each in found if each.kind.is_audio] == ["a.scp", "b.scp", "in", "x.FLAC"]
            assert [each.name for each in found if each.kind.is_features] == ["c.scp", "d.scp", "x.ark.gz"]


@pytest.mark.parametrize("command", ["audio", "kaldi"])
def test_an_empty_pipe_is_named(command):
    assert "standard input is empty" in refusal(command, "-")


def test_memory_does_not_grow_with_a_recording(monkeypatch):
    for name in ("speech.extraction.SPOOL_BYTES", "corpus.writer.BATCH_BYTES", "speech.sound.BLOCK_SAMPLES"):
        monkeypatch.setattr(f"nnlm.data.{name}", 1 << 12)

    def peak_bytes(seconds):
        record("a.wav", noise(4000 * seconds), 4000)
        tracemalloc.start()
        try:
            prepare_audio("a.wav", output="out.h5", sample_rate=2000, mel_bins=20)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes(1)  # imports
    assert peak_bytes(65) - peak_bytes(5) < 150_000  # the added features alone are 480,000 bytes
