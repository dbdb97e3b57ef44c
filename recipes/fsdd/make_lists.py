"""Write Kaldi-style lists for the spoken digits, and join them into strings.

Usage: make_lists.py RECORDINGS OUT

Takes 0-4 are the official test set. Of the official training set, takes 5-7 are kept for validation.
"""

import random
import sys
import wave
from pathlib import Path

HELD_OUT_SPEAKER = "theo"
TRAINING_PASSES = 4  # each training recording is in this many strings


def write_lists(folder, utterances):
    """utterances: (key, path, words)."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "wav.scp").write_text("".join(f"{key} {path}\n" for key, path, _ in utterances), "utf-8")
    (folder / "text").write_text("".join(f"{key} {words}\n" for key, _, words in utterances), "utf-8")


def join(recordings, path):
    with wave.open(str(path), "wb") as joined:
        for index, recording in enumerate(recordings):
            with wave.open(str(recording)) as part:
                if not index:
                    joined.setparams(part.getparams())
                joined.writeframes(part.readframes(part.getnframes()))


def strings(recordings, folder, passes):
    """Strings of up to seven digits by one speaker, without pauses, that use each recording once a pass."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, utterances = random.Random(0), []
    for name in sorted({speaker(path) for path in recordings}) * passes:
        left = [path for path in recordings if speaker(path) == name]
        generator.shuffle(left)
        while left:
            count, key = generator.randint(3, 7), f"{name}-{len(utterances):05}"
            chosen, left = left[:count], left[count:]
            join(chosen, folder / f"{key}.wav")
            utterances.append((key, folder / f"{key}.wav", " ".join(path.name[0] for path in chosen)))
    return sorted(utterances)


def speaker(path):
    return path.stem.split("_")[1]


def take(path):
    return int(path.stem.split("_")[2])


recordings, out = sorted(Path(sys.argv[1]).resolve().glob("?_*_*.wav")), Path(sys.argv[2]).resolve()
if not recordings:
    sys.exit(f"{sys.argv[1]} has no recordings named like 7_jackson_32.wav")
sets = {
    "train": [path for path in recordings if take(path) >= 8],
    "valid": [path for path in recordings if 5 <= take(path) < 8],
    "test": [path for path in recordings if take(path) < 5],
}
for name, paths in list(sets.items()):
    folder = out / f"strings-{name}"
    write_lists(folder, strings(paths, folder / "audio", TRAINING_PASSES if name == "train" else 1))
sets |= {
    f"others-{name}": [p for p in sets[name] if speaker(p) != HELD_OUT_SPEAKER] for name in ("train", "valid")
}
sets["held-out"] = [path for path in recordings if speaker(path) == HELD_OUT_SPEAKER]
for name, paths in sets.items():
    write_lists(out / name, [(path.stem, path, path.name[0]) for path in paths])
