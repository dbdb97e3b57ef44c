"""ONNX files with the signatures that sherpa-onnx loads: two language models, and a streaming recognizer.

The recognizer has the signature of a one-layer Zipformer2 CTC model. Of sherpa-onnx's others, NeMo's gets
librosa's features since version 2, and WeNet's is missing from the C API that phones use.
"""

import json
import logging
import math
import os
from pathlib import Path
from string import digits

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES, TOKENS, StreamSpec
from nnlm.data.speech.frontend import INT16_SCALE, Frontend
from nnlm.data.text.cleaning import speller
from nnlm.data.text.units import SPACE, tags_among
from nnlm.errors import InputError, option
from nnlm.export.onnx import check
from nnlm.export.onnx.model import OnnxJob
from nnlm.export.onnx.scopes import Main, TensorShape
from nnlm.formats.text import END, as_one_word
from nnlm.layers.output import Task
from nnlm.outputs import check_suffix, is_stream, open_output
from nnlm.requests.inference import ExportRequest
from nnlm.runtime.runtime import Runtime

# sherpa-onnx's samples lie within ±1, and nnlm's on the 16-bit scale. This is what each log energy loses.
OFFSET = 2 * math.log(INT16_SCALE)
FLOOR = math.log(np.finfo(np.float32).eps)  # of its log energies; samples of zero give it in every bin
# nnlm's floor is far lower. If the energies under sherpa-onnx's are spread evenly, this is their mean log.
UNDER_FLOOR = FLOOR - 1

# The filterbank's settings that not all of sherpa-onnx's interfaces can change.
_FIXED = {
    "frame_length": 25,
    "frame_shift": 10,
    "low_frequency": 20,
    "high_frequency": -400,
    "preemphasis": 0.97,
    "window": "povey",
}
_CHUNK = 16  # input frames a call, before rounding up to whole rows
_BLANK, _SPACE = "<blk>", "\u2581"  # as sherpa-onnx spells them
_UNLIKELY = -100.0  # a log-probability

# All of the state rides in the first cache. These sizes make the others as small as they can be.
_SIZES = {
    "num_encoder_layers": 1,
    "num_heads": 1,
    "left_context_len": 1,
    "value_head_dims": 1,
    "encoder_dims": 2,
    "cnn_module_kernels": 3,
}
_UNUSED: dict[str, TensorShape] = {
    "cached_nonlin_attn_0": [1, "N", 1, 1],
    "cached_val1_0": [1, "N", 1],
    "cached_val2_0": [1, "N", 1],
    "cached_conv1_0": ["N", 2, 1],
    "cached_conv2_0": ["N", 2, 1],
    "embed_states": ["N", 128, 3, 19],
    "processed_lens": ["N"],
}

log = logging.getLogger(__name__)


def _next_token_output(job: OnnxJob) -> str:
    """Return the output that sherpa-onnx gets, and refuse a language model that it cannot use."""
    graph = job.graph
    output = next((name for name, layer in graph.outputs.items() if layer.stream == TOKENS), None)
    if not output or job.interface.inputs != [TOKENS] or graph.lookahead:
        raise InputError("sherpa-onnx takes a causal language model that reads only 'tokens'; use plain ONNX")
    spec = graph.schema[TOKENS]
    if spec.backward:
        raise InputError("sherpa-onnx takes a forward model, and this one was trained with data.reverse")
    if (first := spec.symbols[0]) in (END, spec.units.unknown):  # a transducer's id 0 is its blank
        raise InputError(
            f"this model's id 0 is {first}, so its ids are not a sherpa-onnx recognizer's; prepare its "
            f"training text with the recognizer's {option('vocab')} or {option('sentencepiece')}, "
            "or use plain ONNX"
        )
    if unseen := _cleaned_away(spec):
        raise InputError(
            f"sherpa-onnx cannot clean text, so this model would suppress the recognizer's "
            f"{' '.join(unseen[:5])}, which cleaning kept out of its training; "
            "train it with a data.text that keeps those, or use plain ONNX"
        )
    return output


def _cleaned_away(spec: StreamSpec) -> list[str]:
    """The recognizer's symbols that are in another case, digits that are spelled, or dropped marks."""
    text = spec.units.text
    lost = set(",.?!\uff0c\u3002" * (text.punctuation == "remove") + digits * (text.numbers == "spell"))
    in_case = speller(text).in_case if text.cleans else str
    symbols = [each for each in spec.symbols if not tags_among([each]) and each != spec.units.unknown]
    return [each for each in symbols if each.lstrip(_SPACE) in lost or in_case(each) != each]


def _finish_lm(job: OnnxJob, main: Main, **more: int) -> bytes:
    spec = job.graph.schema[TOKENS]
    facts = {"vocabulary": spec.symbols, "units": spec.units.kind, "unknown": spec.units.unknown, **more}
    cleaning = {"text": spec.units.text.plain()} if spec.units.cleans else {}
    return main.finish(
        {key: json.dumps(value) for key, value in (facts | cleaning).items()}, job.request.int8
    )


def _check_offline(model: bytes, runtime: Runtime, output: str, end: int) -> float:
    """Run the model as sherpa-onnx does, and return its largest difference from nnlm."""
    lengths, spec = np.array([9, 20, 0, 1]), runtime.graph.schema[TOKENS]
    x = np.random.default_rng(0).integers(spec.width, size=(len(lengths), lengths.max()))
    texts = [np.array([end, *row[:length], end]) for row, length in zip(x, lengths, strict=True)]
    own = check.own_outputs(runtime, [{TOKENS: text[:-1]} for text in texts], output)
    expected = [
        -np.take_along_axis(each, text[1:, None], 1).sum() for each, text in zip(own, texts, strict=True)
    ]
    with check.open_session(model) as session:
        (found,) = check.run_by_position(session, x, lengths)
    return check.compare("nll", found[:, None], np.array(expected)[:, None], spec)


def export_offline_lm(job: OnnxJob) -> float:
    """Write a language model that scores whole hypotheses."""
    output, main = _next_token_output(job), Main(stateful=False)
    op, end = main.op, job.graph.schema[TOKENS].symbols.index(END)
    x, lengths = main.input("x", ["N", "L"], integer=True), main.input("x_lens", ["N"], integer=True)
    longer = op("Pad", x, [0, 0, 0, 1])
    places = op("Range", 0, op("Gather", op("Shape", longer), 1), 1)
    lengths = op("Unsqueeze", lengths, [1])
    targets = op("Where", op("Less", places, lengths), longer, end)
    tokens = main.cut(op("Pad", targets, [0, 1, 0, 0], end), 0, -1, axis=1)
    log_probs = job.translate(main, {TOKENS: tokens}).output(output)
    scores = op("Squeeze", op("GatherElements", log_probs, op("Unsqueeze", targets, [2]), axis=2), [2])
    scored = op("Where", op("LessOrEqual", places, lengths), scores, 0.0)
    main.output("nll", op("Neg", op("ReduceSum", scored, [1], keepdims=0)), ["N"])
    model = _finish_lm(job, main)
    return job.write(model, _check_offline(model, job.runtime, output, end))


def _check_online(model: bytes, runtime: Runtime, output: str) -> float:
    spec, found = runtime.graph.schema[TOKENS], []
    text = np.random.default_rng(0).integers(spec.width, size=check.rows_to_check(runtime.graph))
    with check.open_session(model) as session:
        facts = check.numeric_metadata(session)
        text[0] = facts["sos_id"]
        h = c = np.zeros((facts["num_layers"], 1, facts["hidden_size"]), np.float32)
        for symbol in text:
            log_probs, h, c = check.run_by_position(session, np.array([[symbol]]), h, c)
            found.append(log_probs[0])
    (expected,) = check.own_outputs(runtime, [{TOKENS: text}], output)
    return check.compare("log_probs", np.array(found), expected, spec)


def export_online_lm(job: OnnxJob) -> float:
    """Write a language model that takes one symbol at a time, for shallow fusion.

    sherpa-onnx carries an LSTM's `h` and `c`. All of the state rides in `h`, and `c` is handed back.
    """
    output, main = _next_token_output(job), Main(stateful=True, packed_in="h")
    spec = job.graph.schema[TOKENS]
    # Without fusion, sherpa-onnx feeds several symbols, and would misread the answer. This stops it instead.
    token = main.op("Reshape", "x", [0, 1], label="this LM needs shallow fusion, a symbol at a time")
    log_probs = job.translate(main, {TOKENS: token}).output(output)
    state, size = main.pack_state()
    main.input("x", ["N", "L"], integer=True)
    main.output("log_probs", main.op("Squeeze", log_probs, [1]), ["N", spec.width])
    for name, value in ("h", main.op("Unsqueeze", state, [0])), ("c", "c"):
        main.input(name, [1, "N", size])
        main.output(f"next_{name}", value, [1, "N", size])
    start = spec.symbols.index(END)
    model = _finish_lm(job, main, num_layers=1, hidden_size=size, sos_id=start, vocab_size=spec.width)
    return job.write(model, _check_online(model, job.runtime, output))


def _matching_frontend(features: StreamSpec) -> Frontend:
    """Return the model's frontend, and refuse one that sherpa-onnx cannot stand in for."""
    if not features.frontend:
        raise InputError(
            "sherpa-onnx computes its own features, and this model's did not come from audio; "
            "train on a corpus from `nnlm prepare audio --high-frequency -400 --no-snip-edges`"
        )
    frontend = Frontend.model_validate_json(features.frontend)
    if frontend.encoder:
        raise InputError(
            f"the model reads the encoder {frontend.encoder}, and sherpa-onnx makes only filterbanks; "
            f"train on a corpus that is prepared without {option('encoder')}"
        )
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
            "recording that starts that much earlier; for the same frames, "
            "train on a corpus from `nnlm prepare audio --no-snip-edges`"
        )
    return frontend


def _zipformer_caches(facts: dict[str, int], batch: int) -> list[HostArray]:
    left, heads, width = facts["left_context_len"], facts["num_heads"], facts["encoder_dims"]
    key, value = ((left, batch, heads * facts[f"{name}_head_dims"]) for name in ("query", "value"))
    convolution = batch, width, facts["cnn_module_kernels"] // 2
    layer = [key, (1, batch, left, 3 * width // 4), value, value, convolution, convolution]
    shapes = [*layer * facts["num_encoder_layers"], (batch, 128, 3, 19)]
    return [*(np.zeros(shape, np.float32) for shape in shapes), np.zeros(batch, np.int64)]


def _above_floor(features: HostArray) -> HostArray:
    """Mirror the features to lie above sherpa-onnx's floor, and put a few under it."""
    lowest = FLOOR + OFFSET + 0.01
    mirrored: HostArray = lowest + np.abs(features - lowest)
    mirrored[::3, 0] = UNDER_FLOOR + OFFSET
    return mirrored


def _check_ctc(model: bytes, runtime: Runtime, output: str) -> float:
    """The utterances end apart, in the silence that users append. A row for no frame must be a blank."""
    graph, chunks = runtime.graph, []
    features = [_above_floor(each[FEATURES]) for each in check.random_sequences(graph)]
    sequences = [{FEATURES: each} for each in features]
    with check.open_session(model) as session:
        facts, batch = check.numeric_metadata(session), len(features)
        window = facts["T"]
        frames = max(map(len, features)) + facts["delay"] * facts["subsampling_factor"] + window
        x = np.full((batch, frames, facts["feature_dim"]), FLOOR, np.float32)
        for lane, utterance in zip(x, features, strict=True):
            lane[: len(utterance)] = np.maximum(utterance - OFFSET, FLOOR)
        caches = _zipformer_caches(facts, batch)
        for start in range(0, frames - window, facts["decode_chunk_len"]):
            log_probs, *caches = check.run_by_position(session, x[:, start : start + window], *caches)
            chunks.append(log_probs)
    spec, differences = graph.target(output), []
    expected = check.own_outputs(runtime, sequences, output)
    for found, own in zip(np.concatenate(chunks, 1), expected, strict=True):
        before, during, after = np.split(found, [facts["delay"], facts["delay"] + len(own)])
        differences.append(check.compare("logprobs", during, own, spec))
        if not (np.concatenate([before, after])[:, 0] == 0).all():
            raise check.failure("a row that stands for no frame is not a blank")
    return max(differences)


def _ctc_output(job: OnnxJob) -> str:
    output = next((name for name in job.graph.outputs if job.graph.task(name) is Task.TRANSCRIPT), None)
    if not output or job.interface.inputs != [FEATURES]:
        raise InputError(
            "sherpa-ctc takes a model with a 'ctc' output that reads only 'features'; use plain ONNX"
        )
    if not job.interface.streaming:
        raise InputError("sherpa-ctc streams, and this model is bidirectional; use plain ONNX")
    return output


def tokens_path(request: ExportRequest) -> Path:
    """Return where a recognizer's list of tokens goes."""
    output = Path(request.output)
    if request.write_tokens is None and is_stream(output):
        raise InputError(
            f"sherpa-ctc also writes a list of tokens; with a stream as OUT, give {option('write_tokens')}"
        )
    tokens = Path(request.write_tokens or output.parent / f"{output.stem}.tokens.txt")
    if os.path.realpath(tokens) == os.path.realpath(output):
        raise InputError(f"{option('write_tokens', tokens)} is also OUT; give it another name")
    check_suffix(tokens, "a list of tokens", ".txt")
    return tokens


def _tokens(target: StreamSpec) -> str:
    """sherpa-onnx joins the symbols as they are, and turns a leading ▁ into a space."""

    def spelled(symbol: str) -> str:
        if target.transcript_units.kind == "words" or symbol == _BLANK:
            return _SPACE + as_one_word(symbol)
        return _SPACE if symbol == SPACE else as_one_word(symbol) or _SPACE

    symbols = [_BLANK, *map(spelled, target.symbols)]
    return "".join(f"{symbol} {index}\n" for index, symbol in enumerate(symbols))


def _features(main: Main, x: str) -> str:
    """sherpa-onnx never says that a stream has ended; its users feed zeros. So those are no frames."""
    op, audible = main.op, FLOOR + 1e-4
    restored = op("Add", op("Where", op("Less", x, audible), UNDER_FLOOR, x), OFFSET)
    return op("Where", op("Less", op("ReduceMax", x, axes=[2]), audible), np.nan, restored)


def _recognizer(job: OnnxJob, output: str, chunk: int, facts: dict[str, int]) -> bytes:
    graph, main = job.graph, Main(stateful=True, packed_in="cached_key_0")
    x, classes = main.input("x", ["N", "T", graph.schema[FEATURES].width]), graph.nodes[output].width
    network = job.translate(main, {FEATURES: _features(main, x)})
    blank = np.where(np.arange(classes), _UNLIKELY, 0.0)
    main.output("log_probs", network.output(output, no_frame=blank), ["N", "rows", classes])
    state, size = main.pack_state()
    main.input("cached_key_0", [1, "N", size])
    main.output("new_cached_key_0", main.op("Unsqueeze", state, [0]), [1, "N", size])
    for name, shape in _UNUSED.items():
        integer = name == "processed_lens"
        main.output(f"new_{name}", main.input(name, shape, integer), shape, integer)
    numbers = facts | _SIZES | {"query_head_dims": size, "T": chunk, "decode_chunk_len": chunk}
    metadata = {key: str(value) for key, value in numbers.items()} | {"model_type": "zipformer2"}
    metadata["vocabulary"] = json.dumps(graph.outputs[output].columns(graph.schema))
    return main.finish(metadata, job.request.int8)


def export_ctc(job: OnnxJob, tokens: Path) -> float:
    """Write a streaming recognizer, and its list of tokens."""
    graph, interface = job.graph, job.interface
    output, every = _ctc_output(job), interface.subsample
    chunk = job.request.chunk_size or _CHUNK + -_CHUNK % every
    if chunk % every:
        raise InputError(f"{option('chunk_size', chunk)}: the model subsamples; give a multiple of {every}")
    frontend = _matching_frontend(graph.schema[FEATURES])
    # The delayed rows must come out, and sherpa-onnx holds a chunk back until a frame follows it.
    tail = round((interface.delay * every + chunk + 3) * frontend.frame_shift)
    rate, bins = frontend.sample_rate or 0, frontend.mel_bins
    facts = {"sample_rate": rate, "feature_dim": bins, "tail_padding_ms": tail}
    facts |= {"delay": interface.delay, "subsampling_factor": every}
    model = _recognizer(job, output, chunk, facts)
    difference = _check_ctc(model, job.runtime, output)
    with open_output(tokens) as file:  # so that it appears only if the model does
        file.write(_tokens(graph.target(output)).encode())
        job.write(model, difference)
    log.info(
        "load it as zipformer2_ctc, with tokens=%s, sample_rate=%d and feature_dim=%d", tokens, rate, bins
    )
    log.info("end each stream with at least %d ms of zeros, which bring out its last words", tail)
    return difference
