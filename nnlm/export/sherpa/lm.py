"""Language models with sherpa-onnx's signatures: one scores whole hypotheses, and one a symbol at a time."""

import json
from pathlib import Path

import numpy as np

from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, option
from nnlm.export.onnx.check import (
    compare,
    numeric_metadata,
    open_session,
    own_outputs,
    rows_to_check,
    run_by_position,
)
from nnlm.export.onnx.model import OnnxJob
from nnlm.export.onnx.scopes import Main
from nnlm.export.onnx.translation import Interface, Translation
from nnlm.formats.text import END
from nnlm.network.graph import Graph
from nnlm.runtime.runtime import Runtime


def _check_offline(model: bytes, runtime: Runtime, output: str, end: int) -> float:
    """Run the model as sherpa-onnx does, and return its largest difference from nnlm."""
    lengths, spec = np.array([9, 20, 0, 1]), runtime.graph.schema[TOKENS]
    x = np.random.default_rng(0).integers(spec.width, size=(len(lengths), lengths.max()))
    texts = [np.array([end, *row[:length], end]) for row, length in zip(x, lengths, strict=True)]
    own = own_outputs(runtime, [{TOKENS: text[:-1]} for text in texts], output)
    expected = [
        -np.take_along_axis(each, text[1:, None], 1).sum() for each, text in zip(own, texts, strict=True)
    ]
    with open_session(model) as session:
        (found,) = run_by_position(session, x, lengths)
    return compare("nll", found[:, None], np.array(expected)[:, None], spec)


def _check_online(model: bytes, runtime: Runtime, output: str) -> float:
    spec, found = runtime.graph.schema[TOKENS], []
    text = np.random.default_rng(0).integers(spec.width, size=rows_to_check(runtime.graph))
    with open_session(model) as session:
        facts = numeric_metadata(session)
        text[0] = facts["sos_id"]
        h = c = np.zeros((facts["num_layers"], 1, facts["hidden_size"]), np.float32)
        for symbol in text:
            log_probs, h, c = run_by_position(session, np.array([[symbol]]), h, c)
            found.append(log_probs[0])
    (expected,) = own_outputs(runtime, [{TOKENS: text}], output)
    return compare("log_probs", np.array(found), expected, spec)


def _next_token_output(graph: Graph) -> str:
    interface = Interface(graph)
    output = next((name for name, layer in graph.outputs.items() if layer.stream == TOKENS), None)
    if not output or [*interface.streams, *interface.initial] != [TOKENS] or graph.lookahead:
        raise InputError("sherpa-onnx takes a causal language model that reads only 'tokens'; use plain ONNX")
    if graph.schema[TOKENS].backward:
        raise InputError("sherpa-onnx takes a forward model, and this one was trained with data.reverse")
    spec = graph.schema[TOKENS]
    if (first := spec.symbols[0]) in (END, spec.units.unknown):  # a transducer's id 0 is its blank
        raise InputError(
            f"this model's id 0 is {first}, so its ids are not a sherpa-onnx recognizer's; prepare its "
            f"training text with the recognizer's {option('vocab')} or {option('sentencepiece')}, "
            "or use plain ONNX"
        )
    return output


def _metadata(graph: Graph, **more: int) -> dict[str, str]:
    spec = graph.schema[TOKENS]
    facts = {"vocabulary": spec.symbols, "units": spec.units.kind, "unknown": spec.units.unknown, **more}
    return {key: json.dumps(value) for key, value in facts.items()}


def export_offline_lm(job: OnnxJob, path: Path) -> float:
    graph, main = job.graph, Main(stateful=False)
    output = _next_token_output(graph)
    op, end = main.op, graph.schema[TOKENS].symbols.index(END)
    x, lengths = main.input("x", ["N", "L"], integer=True), main.input("x_lens", ["N"], integer=True)
    longer = op("Pad", x, [0, 0, 0, 1])
    places = op("Range", 0, op("Gather", op("Shape", longer), 1), 1)
    lengths = op("Unsqueeze", lengths, [1])
    targets = op("Where", op("Less", places, lengths), longer, end)
    tokens = main.cut(op("Pad", targets, [0, 1, 0, 0], end), 0, -1, axis=1)
    log_probs = Translation(main, graph, job.parameters, {TOKENS: tokens}).output(output)
    scores = op("Squeeze", op("GatherElements", log_probs, op("Unsqueeze", targets, [2]), axis=2), [2])
    scored = op("Where", op("LessOrEqual", places, lengths), scores, 0.0)
    main.output("nll", op("Neg", op("ReduceSum", scored, [1], keepdims=0)), ["N"])
    model = main.finish(_metadata(graph), job.int8)
    return job.write(model, path, _check_offline(model, job.runtime, output, end))


def export_online_lm(job: OnnxJob, path: Path) -> float:
    """sherpa-onnx carries an LSTM's `h` and `c`. All of the state rides in `h`, and `c` is handed back."""
    graph, main = job.graph, Main(stateful=True)
    output, spec = _next_token_output(graph), graph.schema[TOKENS]
    main.unpack_state(main.op("Squeeze", "h", [0]))
    # Without fusion, sherpa-onnx feeds several symbols, and would misread the answer. This stops it instead.
    token = main.op("Reshape", "x", [0, 1], label="this LM needs shallow fusion, a symbol at a time")
    log_probs = Translation(main, graph, job.parameters, {TOKENS: token}).output(output)
    state, size = main.pack_state()
    main.input("x", ["N", "L"], integer=True)
    main.output("log_probs", main.op("Squeeze", log_probs, [1]), ["N", spec.width])
    for name, value in ("h", main.op("Unsqueeze", state, [0])), ("c", "c"):
        main.input(name, [1, "N", size])
        main.output(f"next_{name}", value, [1, "N", size])
    metadata = _metadata(
        graph, num_layers=1, hidden_size=size, sos_id=spec.symbols.index(END), vocab_size=spec.width
    )
    model = main.finish(metadata, job.int8)
    return job.write(model, path, _check_online(model, job.runtime, output))
