"""The loss on a corpus and its exact gradients, for optimizers and analyses outside nnlm."""

from dataclasses import dataclass
from typing import final

import numpy as np

from nnlm.backend.codes import Status
from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import longest_transcript
from nnlm.data.batching.chunker import Chunker
from nnlm.data.corpus.reader import Corpus
from nnlm.errors import InputError
from nnlm.network.gradient_methods import Bptt
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters

_FRAMES_AT_ONCE = 4096


@final
@dataclass(frozen=True)
class Gradient:
    loss: float
    parameters: HostArray  # laid out like Model.parameters
    inputs: dict[str, HostArray]  # of each real-valued input, in the user's units, shaped like its data


def loss_and_gradient(parameters: Parameters, corpus: Corpus) -> Gradient:
    """The training loss without dropout, differentiated through whole sequences, each taken alone."""
    ops, schema = parameters.ops, parameters.graph.schema
    graph = parameters.graph.for_inference(dense=True)  # a new one, so it can be changed
    graph.switch_off_regularizers()
    parameters = parameters.shared_with(graph)
    examples = graph.examples(corpus)
    lanes = min(corpus.sequences, max(1, _FRAMES_AT_ONCE // int(np.diff(examples.offsets).max())))
    chunker = Chunker(examples, lanes=lanes, frames=None, mode="unordered", seed=None)
    gradients = Gradients(parameters, chunker.frames * lanes)
    status = ops.zeros(len(Status), dtype=np.float64)
    labels = longest_transcript(examples)
    network = Network(parameters, chunker.frames, lanes, gradients, labels=labels, input_errors=True)
    bptt = Bptt(network, status, update=lambda _: None)

    real = [name for name in graph.needs.inputs if not schema[name].symbolic]
    inputs = {name: np.zeros((corpus.streams[name].frames, schema[name].width)) for name in real}
    for chunk in chunker.epoch(0):
        bptt.run(chunk, random=(0, 0), update=True)
        sequence, frame = chunk.sequence[chunk.mask], chunk.position[chunk.mask].astype(np.int64)
        for name, total in inputs.items():
            errors = ops.read(network.space.streams[name].error(network.span))[chunk.mask.ravel()]
            rows = examples.rows(name, sequence, frame)
            np.add.at(total, rows[rows >= 0], errors.reshape(*rows.shape, -1)[rows >= 0])
    loss, count = ops.read(status)[[Status.LOSS, Status.COUNT]]
    if not count:
        raise InputError(f"{corpus.path} has no target that counts, so there is no loss")
    for name, total in inputs.items():
        total /= count * (1 if (scale := schema[name].scale) is None else scale)
        total[:, examples.columns(name)] = total.copy()  # in the corpus's order
    taken = gradients.take()
    flat = np.concatenate([taken[name].ravel() for name in graph.parameters])
    return Gradient(loss / count, flat / count, inputs)
