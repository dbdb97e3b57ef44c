"""Recordings as people have them, in many formats."""

import io
from pathlib import Path

import av
import numpy as np
import soundfile

RATE = 16000
FRAMES = 148  # of the sweep


def sweep(rate=RATE, seconds=1.5):
    """A tone that rises from 300 to 3,000 Hz, so that each frame's loudest bin tells its time."""
    time = np.arange(int(seconds * rate)) / rate
    return np.int16(12000 * np.sin(2 * np.pi * (300 * time + 1350 * time**2 / seconds)))


def record(name, samples, rate=RATE, **options):
    """By libsndfile, which shares no code with FFmpeg."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, rate, **options)


def wav_bytes(samples, rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return file.getvalue()


class _Pipe:
    """It can't be sought, so an encoder can't go back to fill in its header."""

    def __init__(self, file):
        self.write = file.write


def encode(name, samples, container, codec, piped=False, **options):
    """By FFmpeg."""
    with Path(name).open("wb") as file, av.open(_Pipe(file) if piped else file, "w", container) as output:
        stream = output.add_stream(codec, RATE, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])


def write_wav_archive(recordings, archive="wav.ark", script="wav.scp"):
    """As Kaldi's wav-copy does."""
    with Path(archive).open("wb") as file, Path(script).open("w") as lines:
        for key, samples in recordings.items():
            file.write(f"{key} ".encode())
            lines.write(f"{key} {archive}:{file.tell()}\n")
            file.write(wav_bytes(samples))
