"""The perplexity of an exported word model, with onnxruntime alone.

Usage: python scripts/onnx_perplexity.py MODEL.onnx TEXT
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def main(model: str, text: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    if metadata.get("units") != '"words"' or session.get_inputs()[0].name != "tokens":
        sys.exit(f"{model} is not a language model of whole words")
    ids = {word.encode(): index for index, word in enumerate(json.loads(metadata["vocabulary"]))}
    unknown = ids[json.loads(metadata["unknown"]).encode()]
    shapes = json.loads(metadata["state_shapes"])
    state = start = {name: np.zeros((1, *shape), np.float32) for name, shape in shapes.items()}
    outputs = ["log_probs", *(f"next_{name}" for name in start)]
    log_prob, count = 0.0, 0
    with Path(text).open("rb") as lines:
        for line in lines:
            words = line.split()
            words = words[words[:1] == [b"<s>"] : len(words) - (words[-1:] == [b"</s>"])]
            if not words:
                continue
            tokens = np.array([ids.get(word, unknown) for word in (b"</s>", *words, b"</s>")], np.int64)
            log_probs, *carried = session.run(outputs, {"tokens": tokens[None, :-1], **state})
            log_prob += log_probs[0, np.arange(len(tokens) - 1), tokens[1:]].sum(dtype=np.float64)
            count += len(tokens) - 1
            if metadata["mode"] == "streamed":
                state = dict(zip(start, carried, strict=True))
    if not count:
        sys.exit(f"{text} has no words")
    print(f"perplexity {math.exp(-log_prob / count):.6f} ({count} tokens, {metadata['mode']})")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
