"""The files for sherpa-onnx, in sherpa-onnx itself."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import sherpa_onnx
import soundfile
from manual import GUIDES, example
from runs import nnlm, refusal, snapshot
from test_export_command import saved, speech_model

from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.export import sherpa
from nnlm.layers.softmax import collapse

pytestmark = pytest.mark.usefixtures("project")

RATE, BINS = 16000, 80
DFSMN = "{type: dfsmn, size: 16, projection: 8, order: 2, lookahead: 2}"
CTC = ("export", "model.h5", "asr.onnx", "--format", "sherpa-ctc")


def babble(seed, pieces):
    """Noise whose loudness and colour change every 50 ms."""
    rng = np.random.default_rng(seed)
    parts = [np.convolve(rng.normal(size=800), rng.normal(size=4), "same") for _ in range(pieces)]
    return np.float32(np.concatenate([part * rng.uniform(0.01, 0.1) for part in parts]))


def recognizer_model(*options, layers=DFSMN, units="chars", splice=3):
    soundfile.write("a.wav", babble(0, 20), RATE)
    Path("text").write_text("a no é on\n", "utf-8")
    options = (
        "--mel-bins",
        BINS,
        "--units",
        units,
        *(options or ("--high-frequency", -400, "--no-snip-edges")),
    )
    nnlm("prepare", "audio", "a.wav", "--transcripts", "text", "-o", "speech.h5", "--threads", 1, *options)
    Path("speech.yaml").write_text(
        f"model: {{layers: [{layers}, {{type: ctc}}]}}\n"
        f"data: {{train: speech.h5, normalize: mean-variance, splice: {{right: {splice}}}, subsample: 3}}\n"
    )
    return saved(config="speech.yaml")


def metadata(path):
    return {each.key: each.value for each in onnx.load(path).metadata_props}


def streams_through(recognizer, recordings):
    """All at once, so that sherpa-onnx stacks their states."""
    streams = [recognizer.create_stream() for _ in recordings]
    for stream, samples in zip(streams, recordings, strict=True):
        stream.accept_waveform(RATE, samples)
        stream.input_finished()
    while ready := list(filter(recognizer.is_ready, streams)):
        recognizer.decode_streams(ready)
    return streams


def transcripts(recordings, tokens="asr.tokens.txt"):
    recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(tokens, "asr.onnx", 1, RATE, BINS)
    return [recognizer.get_result(stream).split() for stream in streams_through(recognizer, recordings)]


def with_tail(samples):
    return np.pad(samples, (0, int(metadata("asr.onnx")["tail_padding_ms"]) * RATE // 1000))


def own_transcript(model, samples, symbols, snip_edges=False):
    frontend = Frontend(sample_rate=RATE, mel_bins=BINS, high_frequency=-400, snip_edges=snip_edges)
    features = np.concatenate(list(Filterbank(frontend).extract([samples], RATE, 0)))
    features = features[features.max(1) > -15]  # without the tail
    features[features < np.log(128)] = np.log(128) - 1  # sherpa-onnx's floor, on the 16-bit scale
    (log_probs,) = model.predict({"features": features})
    return "".join(symbols[index] for index in collapse(log_probs.argmax(1))).split()


@pytest.mark.parametrize(
    ("layers", "units", "options"),
    [(DFSMN, "chars", ()), (f"{DFSMN}, {{type: lstm, size: 16}}", "words", ("--chunk-size", 3))],
    ids=["dfsmn", "lstm"],
)
def test_sherpa_transcribes_as_nnlm_does(layers, units, options):
    model = recognizer_model("--high-frequency", 7600, "--no-snip-edges", layers=layers, units=units)
    nnlm(*CTC, *options)
    symbols = [
        f" {each}" if units == "words" else each.replace("<space>", " ") for each in model.vocabulary[1:]
    ]
    recordings = [with_tail(babble(pieces, pieces)) for pieces in range(30, 36)]
    expected = [own_transcript(model, samples, symbols) for samples in recordings]
    assert sum(map(len, expected)) > len(expected)  # so there are spaces
    assert transcripts(recordings) == expected
    exec(example(GUIDES / "export.md", "python", "sherpa_onnx"), names := {"samples": recordings[0]})
    assert names["text"].split() == expected[0]


def test_digital_silence_is_blank_and_spoils_no_state():
    recognizer_model("--high-frequency", -400, layers="{type: fofe}", splice=0)  # nothing resets its state
    assert "--no-snip-edges" in nnlm(*CTC, "--int8", "--write-tokens", "tokens.txt").stderr
    silence, sound = np.zeros(RATE, np.float32), with_tail(babble(1, 20))
    nothing, once, twice = transcripts(
        [silence, sound, np.concatenate([sound, silence, sound])], "tokens.txt"
    )
    assert nothing == []
    assert len("".join(twice)) > 1.5 * len("".join(once)) > 0


def test_snipped_edges_give_the_result_for_a_recording_that_starts_earlier():
    model = recognizer_model("--high-frequency", -400)
    nnlm(*CTC)
    samples, symbols = (
        with_tail(babble(3, 30)),
        [each.replace("<space>", " ") for each in model.vocabulary[1:]],
    )
    earlier = np.pad(samples, (120, 0), "symmetric")  # 7.5 ms
    assert transcripts([samples]) == [own_transcript(model, earlier, symbols, snip_edges=True)] != [[]]


def test_features_that_sherpa_cannot_compute_are_refused():
    recognizer_model("--window", "hamming", "--frame-shift", 20)
    assert "audio --frame-shift 10 --high-frequency -400 --window povey --no-snip" in refusal(*CTC)
    speech_model()
    assert "did not come from audio" in refusal(*CTC)


def test_other_models_are_refused():
    saved()
    assert "'ctc' output" in refusal(*CTC)
    recognizer_model(layers="{type: gru, size: 2, bidirectional: true}")
    assert "bidirectional" in refusal(*CTC)
    assert "language model" in refusal("export", "model.h5", "lm.onnx", "--format", "sherpa-online")


def test_wrong_options_are_refused():
    recognizer_model()
    assert "multiple of 3" in refusal(*CTC, "--chunk-size", 10)
    assert "also OUT" in refusal(*CTC, "--write-tokens", "./asr.onnx")
    assert "also an input" in refusal(*CTC, "--write-tokens", "model.h5")
    assert "--write-tokens" in refusal("export", "model.h5", "-", "--format", "sherpa-ctc")
    assert "sherpa-ctc" in refusal("export", "model.h5", "asr.onnx", "--chunk-size", 3)
    assert "--int8" in refusal("export", "model.h5", "model.safetensors", "--int8")


@pytest.mark.parametrize("constant", ["OFFSET", "UNDER_FLOOR"])
def test_a_recognizer_that_fails_its_check_writes_neither_file(monkeypatch, constant):
    recognizer_model()
    right = sherpa._features

    def features_with_another_constant(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sherpa, constant, getattr(sherpa, constant) + 0.1)
            return right(*arguments)

    monkeypatch.setattr(sherpa, "_features", features_with_another_constant)
    before = snapshot()
    assert "failed its check" in nnlm(*CTC, code=1).stderr
    assert snapshot() == before


# The smallest transducer: its six logits are the largest features of each ten frames.
TRANSDUCER = {
    "encoder": (
        "(float[N,10,6] x, float[1,N,1] h, float[1,N,1] c)"
        " => (float[N,1,6] y, float[1,N,1] h2, float[1,N,1] c2)"
        "{ y = ReduceMax<axes=[1]>(x)  h2 = Identity(h)  c2 = Identity(c) }",
        {"num_encoder_layers": 1, "T": 10, "decode_chunk_len": 10, "rnn_hidden_size": 1, "d_model": 1},
    ),
    "decoder": (
        "(int64[N,1] x) => (float[N,1] y) { y = Cast<to=1>(x) }",
        {"vocab_size": 6, "context_size": 1},
    ),
    "joiner": ("(float[N,6] x, float[N,1] context) => (float[N,6] y) { y = Identity(x) }", {}),
}


def test_sherpa_fuses_the_online_lms_own_scores():
    Path("tokens.txt").write_text("<blk> 0\nd 1\né 2\nc 3\nb 4\na 5\n", "utf-8")
    model = saved("data.vocabulary.file=tokens.txt")
    nnlm("export", "model.h5", "lm.onnx", "--format", "sherpa-online")
    for name, (graph, facts) in TRANSDUCER.items():
        part = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {name} {graph}')
        onnx.helper.set_model_props(part, {key: str(value) for key, value in facts.items()})
        onnx.save(part, f"{name}.onnx")
    recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(
        "tokens.txt",
        *(f"{name}.onnx" for name in TRANSDUCER),
        num_threads=1,
        feature_dim=6,
        model_type="lstm",
        decoding_method="modified_beam_search",
        lm="lm.onnx",
        lm_scale=0.5,
    )
    (stream,) = streams_through(recognizer, [babble(2, 40)])
    words, state, expected = recognizer.tokens(stream), None, []
    assert len(words) > 8 and len(set(words)) > 1
    for before, word in zip(["</s>", *words], words, strict=False):
        log_probs, state = model.step([before], state)
        expected.append(log_probs[0, model.vocabulary.index(word)])
    np.testing.assert_allclose(recognizer.lm_probs(stream), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["sherpa", "sherpa-online"])
def test_a_language_model_with_ids_of_its_own_is_refused(kind):
    saved()
    assert "id 0 is </s>" in refusal("export", "model.h5", "lm.onnx", "--format", kind)


def test_the_online_lm_stops_a_caller_that_does_not_fuse():
    Path("tokens.txt").write_text("<blk> 0\na 1\nb 2\n")
    stateless = "model.layers=[{type: embedding, size: 2}, {type: softmax}]"
    saved(stateless, "data.vocabulary.file=tokens.txt")
    nnlm("export", "model.h5", "lm.onnx", "--format", "sherpa-online")
    zeros = np.zeros((1, 1, 1), np.float32)
    with pytest.raises(Exception, match="needs shallow fusion"):
        onnxruntime.InferenceSession("lm.onnx").run(None, {"x": [[1, 2]], "h": zeros, "c": zeros})
