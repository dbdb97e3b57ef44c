"""Save a Hugging Face CTC model's log-posteriors as `nnlm decode` reads them.

Usage: posteriors.py MODEL SPEECH_FOLDER OUTPUT_FOLDER
"""

import sys
import tarfile
from pathlib import Path

import numpy as np
import soundfile

try:
    import torch
    from transformers import AutoModelForCTC, AutoProcessor
except ImportError as error:
    sys.exit(f"{error}; run: {sys.executable} -m pip install torch transformers")


def main(name, speech, output):
    processor, model = AutoProcessor.from_pretrained(name), AutoModelForCTC.from_pretrained(name).eval()
    output.mkdir(parents=True, exist_ok=True)
    symbols = processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    # In the language model's letter case.
    (output / "tokens.txt").write_text("".join(f"{symbol.lower()}\n" for symbol in symbols), "utf-8")

    def log_posteriors(file):
        samples, rate = soundfile.read(file, dtype="float32")
        with torch.inference_mode():
            logits = model(**processor(samples, sampling_rate=rate, return_tensors="pt")).logits
        return logits[0].log_softmax(-1).numpy().astype(np.float16)

    with tarfile.open(speech / "audio.tar") as archive:
        recordings = {Path(member.name).stem: member for member in archive if member.isfile()}
        for half in "dev", "test":
            lines = (speech / f"{half}.ref").read_text("utf-8-sig").splitlines()
            keys = [line.split()[0] for line in lines if line.strip()]
            if missing := [key for key in keys if key not in recordings]:
                sys.exit(f"{speech / 'audio.tar'} has no recording of {missing[0]}")
            scores = {key: log_posteriors(archive.extractfile(recordings[key])) for key in keys}
            np.savez_compressed(output / f"{half}.npz", **scores)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
