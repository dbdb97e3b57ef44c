"""What all ONNX formats share: the weights that go in, and writing the checked file."""

import logging
from pathlib import Path
from typing import final

from nnlm.backend.ops import Ops
from nnlm.export.int8 import rounded
from nnlm.export.onnx_check import relative_change
from nnlm.network.checkpoint import Checkpoint
from nnlm.outputs import open_output
from nnlm.runtime.runtime import Runtime

_HARMFUL = 0.05  # of the outputs' spread

log = logging.getLogger(__name__)


@final
class Job:
    """One model on its way into an ONNX file. `runtime` is nnlm's side of the check."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, int8: bool = False) -> None:
        exported = rounded(checkpoint) if int8 else checkpoint
        self.int8, self.config = int8, checkpoint.config
        self.graph, self.parameters = checkpoint.graph.for_inference(), exported.parameters
        self.runtime = Runtime(exported.place(ops))
        self._unrounded = Runtime(checkpoint.place(ops)) if int8 else None

    def write(self, model: bytes, path: Path, difference: float) -> None:
        change = relative_change(self._unrounded, self.runtime) if self._unrounded else None
        with open_output(path) as file:
            file.write(model)
        reference = "nnlm with the same rounded weights" if self.int8 else "nnlm"
        log.info(
            "%s: checked in onnxruntime; the largest difference from %s is %.1e", path, reference, difference
        )
        if change is None:
            return
        finding = f"on random input, rounding to int8 moves the outputs by {change:.1%} of their spread"
        if change > _HARMFUL:
            log.warning("%s; measure the file on your own data, or leave out --int8", finding)
        else:
            log.info("%s", finding)
