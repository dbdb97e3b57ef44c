"""What the recipes for other toolkits' detectors share: saving converted weights, and checking them."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx.numpy_helper import to_array
from safetensors.numpy import save_file

from nnlm.config.run import Config
from nnlm.network.checkpoint import Checkpoint, save_checkpoint
from nnlm.network.graph import Graph
from nnlm.training.adapt import check_fit, load_source

TOLERANCE = 1e-4


def onnx_weights(network: onnx.ModelProto) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The tensors by name, and the matrices, which lose theirs in PyTorch's export, in the order of use."""
    named = {each.name: to_array(each) for each in network.graph.initializer}
    return named, [named[node.input[1]] for node in network.graph.node if node.op_type == "MatMul"]


def save_converted(weights: dict[str, np.ndarray], model: Any, facts: dict[str, Any], output: Path) -> None:
    """Write a checkpoint, and beside it the same as a safetensors file."""
    tensors, metadata = output.with_suffix(".safetensors"), {"config": {"model": model}, **facts}
    weights = {name: np.ascontiguousarray(values, np.float32) for name, values in weights.items()}
    save_file(weights, tensors, {key: json.dumps(value) for key, value in metadata.items()})

    # A checkpoint holds a whole config, so it names training data, which this one never reads.
    config = Config(model=model, data={"train": "unknown"}, init_from=tensors, output=output.parent)
    source = load_source(config)
    graph = Graph(config.model, source.schema)
    check_fit(source, graph)
    save_checkpoint(Checkpoint(config, graph, source.parameters), output)


def one_thread_session(network: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(network, options, ["CPUExecutionProvider"])


def require_equal(ours: np.ndarray, theirs: np.ndarray, what: str, tolerance: float = TOLERANCE) -> None:
    """Print how far the frames' probabilities differ, and stop if that is too far."""
    difference = np.abs(ours - theirs).max()
    print(f"{what}: probabilities differ by at most {difference:.1e} over {len(ours):,} frames")
    if not difference <= tolerance:
        sys.exit(f"{what}: one differs from the other by more than {tolerance}")
