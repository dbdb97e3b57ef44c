"""Transcribe a Kaldi data folder with sherpa-onnx's greedy search, and give each exported model's WER."""

import argparse
from pathlib import Path

import numpy as np
import sherpa_onnx
from mixing import RATE, read

from nnlm.metrics.errors import edit_errors

MEL_BINS = 40
TAIL = np.zeros(2 * RATE, np.float32)  # which brings out the last words


def read_list(path: Path) -> dict[str, str]:
    return dict(line.split(" ", 1) for line in path.read_text("utf-8").splitlines())


def transcribe(recognizer: sherpa_onnx.OnlineRecognizer, samples: np.ndarray) -> list[str]:
    stream = recognizer.create_stream()
    stream.accept_waveform(RATE, np.concatenate([samples, TAIL]))
    stream.input_finished()
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
    return recognizer.get_result(stream).split()


def report(data: Path, models: list[Path]) -> None:
    recordings = {key: read(Path(path)) for key, path in read_list(data / "wav.scp").items()}
    references = {key: text.split() for key, text in read_list(data / "text").items()}
    for model in models:
        recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(
            str(model.with_suffix(".tokens.txt")), str(model), sample_rate=RATE, feature_dim=MEL_BINS
        )
        errors = sum(
            edit_errors(references[key], transcribe(recognizer, samples))
            for key, samples in recordings.items()
        )
        words, size = sum(map(len, references.values())), model.stat().st_size
        print(f"{model}: {size:,} bytes, WER {100 * errors / words:.2f} ({errors} / {words}) in sherpa-onnx")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    report(**vars(parser.parse_args()))
