"""The filterbanks that sherpa-onnx computes, and whether a model was trained on their like."""

import logging
import math

import numpy as np

from nnlm.data.corpus.schema import StreamSpec
from nnlm.data.speech.frontend import INT16_SCALE, Frontend
from nnlm.errors import InputError

# Its samples lie within ±1, and nnlm's on the 16-bit scale. That lowers each log energy by this much.
OFFSET = 2 * math.log(INT16_SCALE)
FLOOR = math.log(np.finfo(np.float32).eps)  # of its log energies; samples of zero give it in every bin
# nnlm's floor is far lower. If the energies under sherpa-onnx's are spread evenly, this is their mean log.
UNDER_FLOOR = FLOOR - 1

# What not all of its interfaces can change.
_FIXED = {
    "frame_length": 25,
    "frame_shift": 10,
    "low_frequency": 20,
    "high_frequency": -400,
    "preemphasis": 0.97,
    "window": "povey",
}

log = logging.getLogger(__name__)


def matching_frontend(features: StreamSpec) -> Frontend:
    """The model's frontend, if sherpa-onnx can stand in for it."""
    if not features.frontend:
        raise InputError(
            "sherpa-onnx computes its own features, and this model's did not come from audio; "
            "train on a corpus from `nnlm prepare audio --high-frequency -400 --no-snip-edges`"
        )
    frontend = Frontend.model_validate_json(features.frontend)
    own = frontend.model_dump()
    if frontend.sample_rate and frontend.high_frequency == frontend.sample_rate / 2 - 400:
        own["high_frequency"] = -400
    if differing := [name for name, value in _FIXED.items() if own[name] != value]:
        trained, wanted = (
            " ".join(f"--{name.replace('_', '-')} {settings[name]}".removesuffix(".0") for name in differing)
            for settings in (own, _FIXED)
        )
        raise InputError(
            f"sherpa-onnx cannot compute this model's features, which were made with {trained}; "
            f"train on a corpus from `nnlm prepare audio {wanted} --no-snip-edges`, or use plain ONNX"
        )
    if frontend.snip_edges:
        log.warning(
            "sherpa-onnx's frames start 7.5 ms before this model's, so it gives nnlm's result for a "
            "recording that starts that much earlier; for the same frames, prepare with --no-snip-edges"
        )
    return frontend
