"""A container's samples lie at the times that it gives them, and come from its default stream."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from recorded import RATE, encode, record, sweep
from speech_rig import prepared, refusal

from nnlm.data.speech.sound import open_sound
from nnlm.formats.problems import BadUtterance

PACKET = RATE // 50
NOISE = np.random.default_rng(0).integers(-9000, 9000, 150 * PACKET, np.int16)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples_of(name):
    with open_sound(name, False, Path()) as sound:
        return np.concatenate(list(sound.blocks())) * 32768, sound.rate


def write_packets(*streams, default=0):
    """To a.mka. Each stream is a list of (the packet's number in NOISE, its time in packets)."""
    with av.open("a.mka", "w", "matroska") as output:
        added = [output.add_stream("pcm_s16le", RATE, layout="mono") for _ in streams]
        for index, stream in enumerate(added):
            stream.disposition = int(index == default)
        for stream, packets in zip(added, streams, strict=True):
            for order, (number, time) in enumerate(packets):
                packet = av.Packet(NOISE[number * PACKET :][:PACKET].tobytes())
                packet.stream, packet.time_base = stream, Fraction(1, RATE)
                packet.pts, packet.dts = round(time * PACKET), order
                output.mux(packet)


def in_step(numbers, late=0):
    return [(number, number + late) for number in numbers]


@pytest.mark.parametrize("seed", range(5))
def test_gaps_are_silent_and_repeats_are_dropped(seed):
    random, numbers, start = np.random.default_rng(seed), [], 0
    while start < 120:
        numbers += range(start, start + 30)
        start += 30 + random.choice([-1, 1]) * int(random.integers(6, 20))
    write_packets(in_step(numbers, late=int(random.integers(1000))))
    is_heard = np.isin(np.arange(max(numbers) + 1), numbers).repeat(PACKET)
    assert_array_equal(samples_of("a.mka")[0][:, 0], NOISE[: len(is_heard)] * is_heard)


def test_jitter_changes_nothing_and_small_losses_do_not_add_up():
    jitter = np.append(0, np.random.default_rng(0).uniform(0, 2, 149))
    write_packets(list(enumerate(np.arange(150) + jitter)))
    assert_array_equal(samples_of("a.mka")[0][:, 0], NOISE)
    write_packets(in_step(number for number in range(150) if number % 5 != 1))
    assert len(samples_of("a.mka")[0]) == pytest.approx(len(NOISE), abs=0.1 * RATE)


@pytest.mark.parametrize("default", [0, 1, None])
def test_the_default_stream_is_read_and_timed_from_the_earliest(default):
    write_packets(in_step(range(50), late=10), in_step(range(40, 90), late=10), default=default)
    expected = np.append(np.zeros(40 * PACKET), NOISE[40 * PACKET : 90 * PACKET])
    assert_array_equal(samples_of("a.mka")[0][:, 0], expected if default else NOISE[: 50 * PACKET])


def test_segments_go_by_the_files_own_times():
    write_packets(in_step([*range(20), *range(100, 150)]))
    record("b.wav", NOISE)
    Path("segments").write_text("a a 2.1 2.5\nb b 2.1 2.5\n")
    found = prepared("audio a.mka b.wav --segments segments").features
    assert_array_equal(found["a"], found["b"])


@pytest.mark.parametrize(
    ("packets", "cause"),
    [
        (in_step([*range(100), *range(50, 100)]), "at 2.00 s, its timestamps go back by 1.00 s"),
        ([(0, 0), (1, 5_000_000)], "skip over 3600 s"),
    ],
)
def test_timestamps_that_make_no_sense_are_refused(packets, cause):
    write_packets(packets)
    assert cause in refusal("audio a.mka")


def test_gaps_are_limited_in_sum(monkeypatch):
    monkeypatch.setattr("nnlm.data.speech.sound.MAX_SILENCE", 1)
    write_packets(in_step([0, 40, 80]))
    with pytest.raises(BadUtterance, match="skip over"):
        samples_of("a.mka")


CODECS = [("webm", "libopus"), ("ogg", "libopus"), ("ogg", "flac"), ("ipod", "aac")]


def onsets(name):
    """The seconds at which sound follows silence."""
    samples, rate = samples_of(name)
    step = rate // 100
    is_loud = np.abs(samples[: len(samples) // step * step]).reshape(-1, step).mean(axis=1) > 2000
    return (np.flatnonzero(is_loud[1:] & ~is_loud[:-1]) + 1) / 100


def write_bursts(container, codec):
    """To `whole`. They start at 0.5 and 4.5 s."""
    encode("whole", sweep(seconds=5) * np.isin(np.arange(5 * RATE) // 4000, [2, 18]), container, codec)


@pytest.mark.parametrize(("container", "codec"), CODECS)
@pytest.mark.parametrize("lost", [(0, 0), (2.5, 3.5)])
def test_codecs_keep_their_times_after_lost_packets(container, codec, lost):
    write_bursts(container, codec)
    with av.open("whole") as source, av.open("a", "w", container) as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and not lost[0] < packet.pts * packet.time_base < lost[1]:
                packet.stream = stream
                output.mux(packet)
    if container == "ipod" and lost[1]:
        assert "of its audio are missing" in refusal("audio a")
    else:
        assert onsets("a") == pytest.approx([0.5, 4.5], abs=0.02)


@pytest.mark.parametrize(("container", "codec"), CODECS[:3])
def test_joined_files_follow_each_other(container, codec):
    write_bursts(container, codec)
    Path("a").write_bytes(2 * Path("whole").read_bytes())
    assert onsets("a") == pytest.approx([0.5, 4.5, 5.5, 9.5], abs=0.03)


@pytest.mark.parametrize("codec", ["libopus", "flac"])
def test_an_ogg_stream_that_is_joined_midway_starts_there(codec):
    write_bursts("ogg", codec)
    pages = Path("whole").read_bytes().split(b"OggS")
    Path("a").write_bytes(b"OggS".join(pages[:3] + pages[5:]))  # without its first two seconds
    assert onsets("a") == pytest.approx([2.5], abs=0.1)


def with_checksum(page):
    page, crc = page[:22] + bytes(4) + page[26:], 0
    for byte in page:
        crc ^= byte << 24
        for _ in range(8):
            crc = (crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)) & 0xFFFFFFFF
    return page[:22] + crc.to_bytes(4, "little") + page[26:]


def test_an_ogg_file_may_end_with_an_empty_packet():
    soundfile.write("whole.ogg", NOISE[:RATE], RATE)
    content = Path("whole.ogg").read_bytes()
    start = content.rindex(b"OggS")
    last = content[start:]
    number = int.from_bytes(last[18:22], "little") + 1
    empty = last[:5] + b"\4" + last[6:18] + number.to_bytes(4, "little") + bytes(4) + b"\1\0"
    not_last = last[:5] + bytes([last[5] & ~4]) + last[6:]
    Path("a.ogg").write_bytes(content[:start] + with_checksum(not_last) + with_checksum(empty))
    assert_array_equal(samples_of("a.ogg")[0][:RATE], samples_of("whole.ogg")[0])


def test_eight_planes_of_samples_are_read():
    channels = NOISE[: 8 * 2000].reshape(8, -1)
    with av.open("a.wv", "w") as output:
        stream = output.add_stream("wavpack", RATE, layout="7.1", format="s16p")
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1), "s16", "7.1")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    assert_array_equal(samples_of("a.wv")[0].T, channels)
