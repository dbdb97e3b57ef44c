"""Mix read speech with noise, for a set that is large enough to rank decoders.

Usage: make_noisy.py SPEECH_FOLDER NOISE_FOLDER OUTPUT_FOLDER
The speech is laid out as LibriSpeech is. The last four speakers by name are dev, and the others test.
"""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from mixing import RATE, read, read_noise, with_noise

DEV_SPEAKERS = 4
SNR = (0, 10)  # decibels


def main(speech, noise, output):
    speakers, clips = sorted(filter(Path.is_dir, speech.iterdir())), sorted(noise.rglob("*.opus"))
    random = np.random.default_rng(0)
    output.mkdir(parents=True, exist_ok=True)
    with tarfile.open(output / "audio.tar", "w") as archive:
        for half, own in ("dev", speakers[-DEV_SPEAKERS:]), ("test", speakers[:-DEV_SPEAKERS]):
            references = []
            for transcripts in sorted(path for speaker in own for path in speaker.rglob("*.trans.txt")):
                for line in transcripts.read_text("utf-8").splitlines():
                    key, words = line.split(maxsplit=1)
                    references.append(f"{key} {words.lower()}\n")
                    clean = read(next(transcripts.parent.glob(f"{key}.*")))
                    sound = read_noise(clips[random.integers(len(clips))])
                    mixed = with_noise(clean, sound, random.uniform(*SNR), slice(None))
                    soundfile.write(flac := io.BytesIO(), mixed / np.abs(mixed).max(), RATE, format="FLAC")
                    member = tarfile.TarInfo(f"{key}.flac")
                    member.size = len(flac.getvalue())
                    archive.addfile(member, io.BytesIO(flac.getvalue()))
            (output / f"{half}.ref").write_text("".join(references), "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
