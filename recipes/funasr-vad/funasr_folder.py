"""FunASR's folder for FSMN-VAD: reading it, writing it, and running it without nnlm."""

import importlib.util
import pickle
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import kaldi_native_fbank
import numpy as np
import onnx
import yaml
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from pretrained import one_thread_session, onnx_weights

from nnlm.errors import InputError
from nnlm.outputs import open_folder

RATE, BINS, SPLICE, BLOCKS, PROJECTION, TAPS, CLASSES = 16000, 80, 2, 4, 128, 20, 248
CACHE = 1, PROJECTION, TAPS - 1, 1

# A folder's settings must agree with these, which model.yaml and run.sh assume.
FIXED: dict[str, dict[str, Any]] = {
    "frontend_conf": {
        "fs": RATE,
        "window": "hamming",
        "n_mels": BINS,
        "frame_length": 25,
        "frame_shift": 10,
        "lfr_m": 2 * SPLICE + 1,
        "lfr_n": 1,
    },
    "encoder_conf": {
        "input_dim": 400,
        "input_affine_dim": 140,
        "linear_dim": 250,
        "output_affine_dim": 140,
        "fsmn_layers": BLOCKS,
        "proj_dim": PROJECTION,
        "output_dim": CLASSES,
        "lorder": TAPS,
        "lstride": 1,
        "rorder": 0,
        "rstride": 0,
    },
    "model_conf": {"sample_rate": RATE, "sil_pdf_ids": [0]},
}
DEFAULTS = {"frontend_conf": {"dither": 0.0}, "model_conf": {"max_end_silence_time": 800}}
CLASS_NAMES = {"frontend": "WavFrontendOnline", "encoder": "FSMN", "model": "FsmnVADStreaming"}

# Each linear layer's outputs and inputs, in the order of use.
LINEARS = {
    "in_linear1": (140, 400),
    "in_linear2": (250, 140),
    **{
        f"fsmn.{block}.{name}": shape
        for block in range(BLOCKS)
        for name, shape in (("linear", (PROJECTION, 250)), ("affine", (250, PROJECTION)))
    },
    "out_linear1": (140, 250),
    "out_linear2": (CLASSES, 140),
}
SHAPES = {
    **{f"encoder.{name}.linear.weight": shape for name, shape in LINEARS.items()},
    **{f"encoder.{name}.linear.bias": shape[:1] for name, shape in LINEARS.items() if shape[0] != PROJECTION},
    **{
        f"encoder.fsmn.{block}.fsmn_block.conv_left.weight": (PROJECTION, 1, TAPS, 1)
        for block in range(BLOCKS)
    },
}


@dataclass(frozen=True)
class Folder:
    tensors: dict[str, np.ndarray]  # named and shaped as in model.pt
    network: onnx.ModelProto
    config: dict[str, Any]
    shift: np.ndarray  # for each spliced column, the network sees (x + shift) * scale
    scale: np.ndarray

    @cached_property
    def _session(self) -> Any:
        return one_thread_session(self.network.SerializeToString())

    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """Return [frames, classes] for 16-bit samples, by funasr-onnx's filterbank and runtime."""
        options = kaldi_native_fbank.FbankOptions()
        options.frame_opts.dither, options.frame_opts.window_type = 0, "hamming"
        options.mel_opts.num_bins = BINS
        bank = kaldi_native_fbank.OnlineFbank(options)
        bank.accept_waveform(RATE, samples.tolist())
        frames = np.array([bank.get_frame(index) for index in range(bank.num_frames_ready)])
        around = np.arange(len(frames))[:, None] + np.arange(-SPLICE, SPLICE + 1)
        spliced = frames.take(around, axis=0, mode="clip").reshape(1, len(frames), -1)
        caches = {f"in_cache{block}": np.zeros(CACHE, np.float32) for block in range(BLOCKS)}
        speech = np.float32((spliced + self.shift) * self.scale)
        return self._session.run(["logits"], {"speech": speech, **caches})[0][0]


def build_network(tensors: dict[str, np.ndarray]) -> onnx.ModelProto:
    """An ONNX model with the inputs, outputs and tensor names of FunASR's own export."""
    nodes, constants = [], []

    def op(kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [output or f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(name: str, values: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(values, name))
        return name

    def linear(name: str, x: str) -> str:
        weight, bias = f"encoder.{name}.linear.weight", f"encoder.{name}.linear.bias"
        y = op("MatMul", x, constant(f"{weight}.transposed", tensors[weight].T))
        return op("Add", y, constant(bias, tensors[bias])) if bias in tensors else y

    def declared(main: str, width: int, cache: str) -> list[onnx.ValueInfoProto]:
        shapes = {main: (1, "feats_length", width)} | {f"{cache}{block}": CACHE for block in range(BLOCKS)}
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shapes[name]) for name in shapes]

    numbers = {"start": 1 - TAPS, "end": np.iinfo(np.int64).max, "time_axis": 2, "last_axis": 3}
    start, end, time_axis, last_axis = (constant(name, np.int64([value])) for name, value in numbers.items())
    x = op("Relu", linear("in_linear2", linear("in_linear1", "speech")))
    for block in range(BLOCKS):
        taps = f"encoder.fsmn.{block}.fsmn_block.conv_left.weight"
        x = op("Unsqueeze", op("Transpose", linear(f"fsmn.{block}.linear", x), perm=[0, 2, 1]), last_axis)
        with_past = op("Concat", f"in_cache{block}", x, axis=2)  # [1, width, frames, 1]
        op("Slice", with_past, start, end, time_axis, output=f"out_cache{block}")
        x = op("Add", x, op("Conv", with_past, constant(taps, tensors[taps]), group=PROJECTION))
        x = op("Transpose", op("Squeeze", x, last_axis), perm=[0, 2, 1])
        x = op("Relu", linear(f"fsmn.{block}.affine", x))
    op("Softmax", linear("out_linear2", linear("out_linear1", x)), output="logits", axis=2)
    ends = declared("speech", LINEARS["in_linear1"][1], "in_cache"), declared("logits", CLASSES, "out_cache")
    graph = helper.make_graph(nodes, "fsmn-vad", *ends, constants)
    return helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 14)])


def _first_file(folder: Path, *patterns: str) -> Path | None:
    """Quantized files have lost their weights' precision, so they never count."""
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if "quant" not in path.name)
        if len(found) > 1:
            raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one")
        if found:
            return found[0]
    return None


def _read_onnx(path: Path) -> tuple[dict[str, np.ndarray], onnx.ModelProto]:
    try:
        network = onnx.load(path)
        named, matrices = onnx_weights(network)
        weights = zip(LINEARS, matrices, strict=True)
        return named | {f"encoder.{name}.linear.weight": matrix.T for name, matrix in weights}, network
    except (DecodeError, KeyError, ValueError):
        raise InputError(f"{path} is not FSMN-VAD's ONNX file; was it downloaded in full?") from None


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    if not importlib.util.find_spec("torch"):
        raise InputError(f"reading {path} needs PyTorch; install it, or use the folder of fsmn-vad-onnx")
    import torch

    if torch.__version__ < "2.6":  # where `weights_only` does not keep a pickle from running code
        raise InputError(f"reading {path} safely needs PyTorch 2.6 or later; upgrade, or use fsmn-vad-onnx")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return {name: values.float().numpy() for name, values in saved.get("state_dict", saved).items()}
    except (pickle.UnpicklingError, AttributeError, EOFError, IndexError, KeyError, RuntimeError):
        raise InputError(f"{path} is not a file of PyTorch's tensors; was it downloaded in full?") from None


def _read_normalization(path: Path) -> np.ndarray:
    """The shift and the scale, from two components of a network in the text form of Kaldi's nnet1."""
    text = path.read_text("utf-8", errors="replace")
    try:
        rows = [
            re.findall(rf"<{name}>[^\[]*\[([^\]]*)\]", text)[0].split() for name in ("AddShift", "Rescale")
        ]
        frames = np.array(rows, float).reshape(2, 2 * SPLICE + 1, BINS)
    except (IndexError, ValueError):
        raise InputError(f"{path} needs an <AddShift> and a <Rescale> of 400 numbers each") from None
    if not (frames == frames[:, :1]).all():
        raise InputError(f"{path} does not normalize the five spliced frames alike, as nnlm would")
    return frames.reshape(2, -1)


def _read_config(path: Path | None) -> dict[str, Any]:
    """Return it in today's layout, with the published model's settings for those that it lacks."""
    try:
        given = yaml.safe_load(path.read_bytes()) if path else {}
        given.setdefault("model_conf", given.get("vad_post_conf", {}))  # its name in vad.yaml
        config = {name: FIXED[name] | DEFAULTS.get(name, {}) | given.get(name, {}) for name in FIXED}
    except (yaml.YAMLError, AttributeError, TypeError):
        raise InputError(f"{path} is not a YAML file with the sections {', '.join(FIXED)}") from None
    for section, settings in FIXED.items():
        for key, value in settings.items():
            if (found := config[section][key]) != value:
                raise InputError(f"{path}: {section}.{key} is {found!r}, and this recipe needs {value!r}")
    return CLASS_NAMES | config


def read_folder(folder: Path) -> Folder:
    weights = _first_file(folder, "model.onnx", "model.pt", "*.onnx")
    normalization = _first_file(folder, "am.mvn", "vad.mvn")
    if not weights or not normalization:
        missing = "am.mvn or vad.mvn" if weights else "model.pt or model.onnx (a quantized one will not do)"
        raise InputError(f"{folder} has no {missing}; give the folder of funasr/fsmn-vad or fsmn-vad-onnx")
    config = _read_config(_first_file(folder, "config.yaml", "vad.yaml"))
    found, network = _read_onnx(weights) if weights.suffix == ".onnx" else (_read_torch(weights), None)
    for name, shape in SHAPES.items():
        if name not in found or found[name].shape != shape:
            raise InputError(f"{weights} is not FSMN-VAD's: it has no {name} of shape {shape}")
    tensors = {name: found[name] for name in SHAPES}
    return Folder(tensors, network or build_network(tensors), config, *_read_normalization(normalization))


def write_folder(folder: Folder, path: Path) -> None:
    """funasr-onnx reads model.onnx. FunASR itself reads model.pt, which only PyTorch can write."""
    width, has_torch = len(folder.shift), importlib.util.find_spec("torch") is not None
    lines = ["<Nnet>", f"<Splice> {width} {width}", "[ 0 ]"]
    for name, values in ("AddShift", folder.shift), ("Rescale", folder.scale):
        lines += f"<{name}> {width} {width}", f"<LearnRateCoef> 0 [ {' '.join(map(str, values))} ]"
    with open_folder(path, ["model.onnx", "config.yaml", "am.mvn"] + ["model.pt"] * has_torch) as files:
        files["model.onnx"].write(folder.network.SerializeToString())
        files["config.yaml"].write(yaml.safe_dump(folder.config, sort_keys=False).encode())
        files["am.mvn"].write("\n".join([*lines, "</Nnet>\n"]).encode())
        if has_torch:
            import torch

            torch.save(
                {name: torch.tensor(values) for name, values in folder.tensors.items()}, files["model.pt"]
            )
