"""What all ONNX formats share: the weights that go in, and writing the checked file."""

import logging
from pathlib import Path
from typing import final

from nnlm.backend.ops import Ops
from nnlm.errors import InputError
from nnlm.export.int8 import matrices, rounded
from nnlm.export.onnx_check import relative_change
from nnlm.network.checkpoint import Checkpoint
from nnlm.outputs import open_output
from nnlm.runtime.runtime import Runtime

_HARMFUL = 0.05  # of the outputs' spread

log = logging.getLogger(__name__)


def _harmlessly_rounded(checkpoint: Checkpoint, ops: Ops) -> tuple[Checkpoint, str]:
    """The matrices that rounding harms most stay float32, as many as need to. Also a line for the log."""
    exact = Runtime(checkpoint.place(ops))

    def change(names: list[str]) -> float:
        return relative_change(exact, Runtime(rounded(checkpoint, names).place(ops)))

    names, kept = matrices(checkpoint), list[str]()
    if (moved := change(names)) > _HARMFUL:
        names.sort(key=lambda name: change([name]))
    while moved > _HARMFUL:
        kept.append(names.pop())
        if not names:
            raise InputError(
                f"rounding any of this model's matrices to int8 moves its outputs by over {_HARMFUL:.0%} "
                "of their spread; leave out --int8"
            )
        moved = change(names)
    finding = f"on random input, rounding to int8 moves the outputs by {moved:.1%} of their spread"
    if kept:
        finding += f"; to hold that within {_HARMFUL:.0%}, these stay float32: {', '.join(kept)}"
    return rounded(checkpoint, names), finding


@final
class Job:
    """One model on its way into an ONNX file. `runtime` is nnlm's side of the check."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, int8: bool = False) -> None:
        exported, self._finding = _harmlessly_rounded(checkpoint, ops) if int8 else (checkpoint, "")
        self.int8, self.config = int8, checkpoint.config
        self.graph, self.parameters = checkpoint.graph.for_inference(), exported.parameters
        self.runtime = Runtime(exported.place(ops))

    def write(self, model: bytes, path: Path, difference: float) -> None:
        with open_output(path) as file:
            file.write(model)
        reference = "nnlm with the same rounded weights" if self.int8 else "nnlm"
        log.info(
            "%s: checked in onnxruntime; the largest difference from %s is %.1e", path, reference, difference
        )
        if self._finding:
            log.info("%s", self._finding)
