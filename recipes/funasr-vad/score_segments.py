"""Score the segments that the real funasr-onnx finds. Run it in that package's environment, without nnlm."""

import argparse
import wave
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

Segments = Iterable[Sequence[float]]  # starts and ends, in milliseconds


def covered(segments: Segments, milliseconds: int) -> np.ndarray:
    inside = np.zeros(milliseconds, bool)
    for start, end in segments:
        inside[round(start) : round(end)] = True
    return inside


def error_rates(detect: Callable[[Path], Segments], recordings: Path, regions: Path) -> tuple[float, float]:
    """Return the share of speech outside the segments, and the share of other time inside them."""
    references, counts = defaultdict(list), np.zeros(4)
    for key, start, end, *_ in filter(None, map(str.split, regions.read_text("utf-8-sig").splitlines())):
        references[key].append((1000 * float(start), 1000 * float(end)))
    for path in sorted(recordings.glob("*.wav")):
        with wave.open(str(path)) as file:
            milliseconds = 1000 * file.getnframes() // file.getframerate()
        speech, found = covered(references[path.stem], milliseconds), covered(detect(path), milliseconds)
        counts += np.bincount(2 * speech + found, minlength=4)
    rejected, false, missed, hit = counts
    if not missed + hit or not rejected + false:
        raise ValueError(f"the WAV files in {recordings} need both speech and pauses, by {regions}")
    return missed / (missed + hit), false / (rejected + false)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with model.onnx, am.mvn and config.yaml")
    parser.add_argument("recordings", type=Path, help="a folder of 16-bit WAV files")
    parser.add_argument("regions", type=Path, help="their speech, as lines of KEY START END")
    arguments = parser.parse_args()
    if not (arguments.model / "model.onnx").is_file():  # funasr-onnx would look for that name online
        parser.error(f"{arguments.model} has no model.onnx")

    from funasr_onnx import Fsmn_vad

    model = Fsmn_vad(arguments.model, intra_op_num_threads=1)
    try:
        rates = error_rates(lambda path: model(str(path))[0], arguments.recordings, arguments.regions)
    except (OSError, ValueError, wave.Error) as error:
        parser.error(str(error))
    print("speech outside the segments: {:.1%}; other time inside them: {:.1%}".format(*rates))
