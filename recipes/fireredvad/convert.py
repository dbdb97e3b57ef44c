"""FireRedVAD's ONNX file and normalization, as a safetensors file for `init_from` and as a checkpoint."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import yaml
from pretrained import onnx_weights, save_converted

from nnlm.errors import InputError
from nnlm.formats.ark import read_matrix

BLOCKS = [f"block{number}.dfsmn1." for number in range(1, 8)]


def read_cmvn(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation, from Kaldi's statistics: a row of sums and the count, and a row of squares."""
    with path.open("rb") as file:
        statistics = read_matrix(file)
    mean, squares = statistics[:, :-1] / statistics[0, -1]
    return mean, np.sqrt(squares - mean * mean)


def renamed_weights(path: Path) -> dict[str, np.ndarray]:
    named, in_order = onnx_weights(onnx.load(path))
    theirs = {name.removeprefix("model."): values for name, values in named.items()}
    matrices, ours = iter(in_order), {}

    def linear(name: str, bias: str | None) -> None:
        weight = ours[f"{name}.weight"] = next(matrices)
        ours[f"{name}.bias"] = theirs[bias] if bias else np.zeros(weight.shape[1], np.float32)

    def memory(name: str, source: str) -> None:
        """A convolution's taps run from the earliest frame to the latest, and ours outward from now."""
        taps = [theirs[f"{source}.lookback_filter.weight"][:, 0, ::-1]]
        if (ahead := theirs.get(f"{source}.lookahead_filter.weight")) is not None:
            taps.append(ahead[:, 0])
        ours[f"{name}.filter"] = np.hstack(taps).T

    linear("hidden", "dfsmn.fc1.0.bias")
    linear("projection", "dfsmn.fc2.0.bias")
    memory("memory", "dfsmn.fsmn1")
    for index, block in enumerate(BLOCKS):
        linear(f"{block}hidden", f"dfsmn.fsmns.{index}.fc1.0.bias")
        linear(f"{block}projection", None)
        memory(f"{block}memory", f"dfsmn.fsmns.{index}.fsmn")
    linear("top", "dfsmn.dnns.0.bias")
    # The sigmoid of z is the softmax of (-z / 2, z / 2).
    halves = np.array([[-0.5], [0.5]], np.float32)
    return ours | {"output.weight": halves * next(matrices).T, "output.bias": halves * theirs["out.bias"]}


def convert(network: Path, cmvn: Path, model_file: Path, output: Path) -> None:
    model, (mean, deviation) = yaml.safe_load(model_file.read_text()), read_cmvn(cmvn)
    facts = {
        "features.frontend": {"sample_rate": 16000, "mel_bins": len(mean)},  # and otherwise Kaldi's defaults
        "features.shift": mean.tolist(),
        "features.scale": deviation.tolist(),
        "targets.vocabulary": ["<none>", "speech"],
    }
    save_converted(renamed_weights(network), model, facts, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", type=Path, help="fireredvad_vad.onnx or fireredvad_stream_vad.onnx")
    parser.add_argument("cmvn", type=Path, help="cmvn.ark")
    parser.add_argument("model_file", type=Path, help="offline.yaml or streaming.yaml")
    parser.add_argument("output", type=Path, help="the checkpoint; the safetensors file is put beside it")
    try:
        convert(**vars(parser.parse_args()))
    except (InputError, OSError) as error:
        parser.error(str(error))
