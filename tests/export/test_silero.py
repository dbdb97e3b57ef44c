"""The stand-in for Silero VAD's file, in the programs that load that file."""

import json
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import sherpa_onnx
import soxr
import torch
from manual import GUIDES, example
from pytest import approx
from recorded import RATE
from runs import nnlm, refusal, snapshot, train
from scipy.special import logit
from silero_vad import VADIterator, get_speech_timestamps
from silero_vad.utils_vad import OnnxWrapper
from test_export_command import saved, speech_model
from test_sherpa import babble
from tones import FSMN, TONES, audio, write_model

from nnlm import Detector, build, load
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.export.onnx import audio as operators
from nnlm.export.onnx.scopes import Main

pytestmark = pytest.mark.usefixtures("project")

CPU = {"device": "cpu", "threads": 1}
EXPORT = "export", "model.h5", "vad.onnx", "--format", "silero"
BLOCKS = "--frame-length=32", "--frame-shift=32"
GRU = "{type: gru, size: 128}"
DELAY = 0.064  # of FSMN
SAMPLES = np.float32(np.rint(babble(0, 32) * 32768) / 32768)  # 50 blocks


def tones(rate):
    """They are followed by noise, so that a delayed detector also ends the last event."""
    samples = audio(rate, seed=1)
    return np.float32(np.concatenate([samples, *[samples[: rate // 4]] * 2]) / 32768)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A detector that calls either tone speech, and its export."""
    with chdir(folder := tmp_path_factory.mktemp("silero")):
        write_model(FSMN)
        Path("regions").write_text("".join(f"tones {start} {end} speech\n" for start, end, _ in TONES))
        Path("tones.h5").unlink()
        frontend = "--mel-bins=8", "--high-frequency=3400", *BLOCKS
        nnlm("prepare", "audio", "tones.wav", *frontend, "--regions=regions", "-o", "tones.h5")
        train("output=run", epochs=20, batch_size=1, schedule="constant", optimizer="{learning_rate: 0.05}")
        nnlm("export", "run", "vad.onnx", "--format", "silero")
    return load(folder / "run", **CPU), str(folder / "vad.onnx")


def untrained(*arguments, **options):
    write_model(*arguments, **options)
    model = build("config.yaml", **CPU)
    model.save("model.h5")
    return model


def through_wrapper(samples, rate=RATE):
    return OnnxWrapper("vad.onnx").audio_forward(torch.from_numpy(samples), rate).numpy()


def call(session, samples, state, rate=RATE):
    return session.run(None, {"input": samples, "state": state, "sr": np.array(rate, np.int64)})


@pytest.mark.parametrize("rate", [16000, 8000])
def test_silero_vad_finds_nnlms_events(trained, rate):
    model, file = trained
    samples, wrapper, block = tones(rate), OnnxWrapper(file), rate * 32 // 1000
    events = Detector(model, min_gap=0.1 + 0.032).detect(samples, rate)
    expected = [round((time + DELAY) * rate) for event in events for time in event[:2]]
    assert len(events) == len(TONES)
    settings = {"sampling_rate": rate, "min_silence_duration_ms": 100, "speech_pad_ms": 0}
    found = get_speech_timestamps(samples, wrapper, min_speech_duration_ms=0, **settings)
    assert [time for each in found for time in each.values()] == expected
    listen = VADIterator(wrapper, **settings)
    heard = [listen(samples[at : at + block]) for at in range(0, len(samples) - block, block)]
    assert [time for each in heard if each for time in each.values()] == expected


def by_sherpa(file, samples, **settings):
    """Return each segment's first sample, and the one after its last."""
    vad, found = sherpa_onnx.SileroVadModelConfig(file, **settings), []
    detector = sherpa_onnx.VoiceActivityDetector(sherpa_onnx.VadModelConfig(vad, sample_rate=RATE), 30)
    for at in range(0, len(samples), 512):
        detector.accept_waveform(samples[at : at + 512])
    while not detector.empty():
        found.append((detector.front.start, detector.front.start + len(detector.front.samples)))
        detector.pop()
    return found


def test_sherpa_onnx_finds_nnlms_events(trained):
    """Its first block is not padded, so its frames start 64 samples later. It pads the events itself."""
    (model, file), samples = trained, tones(RATE)
    found = np.ravel(by_sherpa(file, samples, min_silence_duration=0.03, min_speech_duration=0.03)) / RATE
    events = Detector(model, min_gap=0.064).detect(samples[64:], RATE)
    assert len(events) == len(TONES)
    # It decides an edge at the end of the second block, and goes back by 30 ms; for a start, 72 more.
    edges = [(start - 0.072, end) for start, end, *_ in events]
    assert found == approx(np.ravel(edges) + DELAY + 0.064 - 0.03, abs=1e-3)


def by_the_manuals_rules(probabilities, min_speech, min_silence):
    """What docs/reference/export.md says of sherpa-onnx. Times are in samples."""
    found, start, pause, above = [], None, None, 0
    for block, probability in enumerate(probabilities, 1):
        now, above = 512 * block, above + 1 if probability > 0.5 else 0
        if above:
            pause = None
            if start is None and 512 * (above - 1) >= min_speech:
                start = max(now - min_speech - 1152, found[-1][1] if found else 0)
        elif start is not None and probability < 0.35:
            pause = pause or now
            if now - pause >= min_silence:
                found.append((start, now - min_silence))
                start = None
    return found


def test_on_wavering_probabilities_sherpa_onnx_differs_only_by_its_own_rules():
    model, random = untrained("{type: linear, size: 4}", *BLOCKS), np.random.default_rng(0)
    samples = np.float32(random.normal(0, 1, 15 * RATE) * np.repeat(10 ** random.uniform(-3, -1, 375), 640))
    values = random.normal(0, 0.2, len(model.parameters))
    values[-3:] = 0, 0, -99  # the biases of <none>, low and high
    model.parameters = values
    values[-2] -= np.median(logit(Detector(model).probabilities(samples, RATE)[:, 0]))
    model.parameters = values
    model.export("vad.onnx", format="silero", label="low")
    own = Detector(model).probabilities(samples[64:], RATE)[:, 0]
    assert np.mean((own > 0.35) & (own < 0.5)) > 0.05
    for speech, silence in (250, 0), (500, 1000), (1000, 2000):
        seconds = {"min_speech_duration": speech / RATE, "min_silence_duration": silence / RATE or 1e-5}
        found = by_sherpa("vad.onnx", samples, **seconds)
        assert len(found) >= 5
        assert found == by_the_manuals_rules(own, speech, silence)


def test_the_guides_example(trained):
    Path("vad.onnx").write_bytes(Path(trained[1]).read_bytes())
    exec(example(GUIDES / "export.md", "python", "silero_vad"), names := {"samples": tones(RATE)})
    assert len(names["speech"]) == len(TONES)


@pytest.mark.parametrize(
    ("layers", "length", "shift", "framing", "rate", "delay"),
    [
        (f"{FSMN}, {{type: gru, size: 6}}", 36, 32, "subsample: 1", 16000, 2),
        (FSMN, 32, 16, "subsample: 1", 16000, 2),
        (FSMN, 25, 10, "subsample: 1", 16000, 2),
        ("{type: lstm, size: 6}", 25, 10, "subsample: 3, splice: {left: 2, right: 4}", 8000, 1),
        ("{type: linear, size: 6}", 25, 10, "subsample: 4", 16000, 0),
    ],
)
def test_a_block_gives_the_latest_frame_that_is_decided(layers, length, shift, framing, rate, delay):
    frames = f"--frame-length={length}", f"--frame-shift={shift}"
    model = untrained(layers, *frames, framing=framing, rate=rate)
    report = model.export("vad.onnx", format="silero", label="high")
    step = shift * model.graph.framing.subsample
    assert report.delay == approx(delay * step / 1000)
    own = Detector(model).probabilities(np.pad(SAMPLES, ((length - shift) * rate // 1000, 0)), rate)[:, 1]
    (found,) = through_wrapper(SAMPLES, rate)
    rows = np.arange(1, len(found) + 1) * 32 // step - 1 - delay
    assert found == approx(np.where(rows < 0, 0, own[rows]), rel=2e-3, abs=1e-30)


def test_a_row_of_a_batch_starts_anew_when_its_state_is_zeroed():
    """With frames 10 ms apart, it then has three or four in other calls than its neighbour."""
    untrained(FSMN).export("vad.onnx", format="silero", label="low")
    session, state = onnxruntime.InferenceSession("vad.onnx"), np.zeros((2, 2, 128), np.float32)
    blocks, found = SAMPLES.reshape(-1, 512), []
    for index in range(20):
        if index == 7:
            state[:, 1] = 0
        probabilities, state = call(session, blocks[[index, index - 7]], state)
        found.append(probabilities[:, 0])
    (alone,), (first, second) = through_wrapper(SAMPLES), np.transpose(found)
    assert first == approx(alone[:20], rel=1e-3, abs=1e-30)
    assert second[7:] == approx(alone[:13], rel=1e-3, abs=1e-30)


@pytest.mark.parametrize("layers", [f"{GRU}, {GRU}", FSMN])
def test_a_state_that_fits_has_sileros_signature(layers):
    untrained(layers, "--frame-length=36", "--frame-shift=32")
    assert "warning" not in nnlm(*EXPORT, "--label", "low").stderr
    onnx.checker.check_model("vad.onnx", full_check=True)
    session = onnxruntime.InferenceSession("vad.onnx")
    assert [(each.name, each.shape) for each in [*session.get_inputs(), *session.get_outputs()]] == [
        ("input", ["batch", "samples"]),
        ("state", [2, "batch", 128]),
        ("sr", []),
        ("output", ["batch", 1]),
        ("stateN", [2, "batch", 128]),
    ]
    for length, rate in (512, 16000), (576, 8000), (288, 16000), (576, 48000), (1536, 16000):
        with pytest.raises(Exception, match="give 576 samples a call"):
            call(session, SAMPLES[None, :length], np.zeros((2, 1, 128), np.float32), rate)


def test_a_larger_state_is_reported_and_fails_in_a_caller_that_cuts_it():
    untrained(f"{GRU}, {{type: gru, size: 131}}", *BLOCKS)
    assert "warning: its state grows to [2, batch, 130]" in nnlm(*EXPORT, "--label", "low").stderr
    session = onnxruntime.InferenceSession("vad.onnx")
    _, state = call(session, SAMPLES[None, :576], np.zeros((2, 1, 128), np.float32))
    assert state.shape == (2, 1, 130)
    with pytest.raises(Exception, match="pass all of stateN back"):
        call(session, SAMPLES[None, :576], state.ravel()[:256].reshape(2, 1, 128))


def test_several_labels_add_up_also_in_int8():
    model = untrained(GRU, *BLOCKS)
    nnlm(*EXPORT, "--label", "low", "--label", "high", "--int8")
    own = Detector(model).probabilities(SAMPLES, RATE).sum(1)
    assert through_wrapper(SAMPLES)[0] == approx(own, abs=0.03)
    metadata = onnxruntime.InferenceSession("vad.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["low", "high"]
    assert Path("vad.onnx").stat().st_size < 4 * len(model.parameters)


def computed(function, x, shape):
    main = Main(stateful=False)
    main.output("y", function(main, main.input("x", x.shape)), shape)
    return onnxruntime.InferenceSession(main.finish({}, False)).run(None, {"x": x})[0]


@pytest.mark.parametrize("seed", range(6))
def test_the_operators_make_nnlms_features(seed):
    rng = np.random.default_rng(seed)
    frontend = Frontend(
        sample_rate=int(rng.choice([8000, 16000])),
        mel_bins=int(rng.integers(3, 24)),
        frame_length=rng.uniform(10, 70),
        window=str(rng.choice(["povey", "hamming", "rectangular"])),
        preemphasis=rng.uniform(0.5, 1),
        round_samples=bool(seed % 2),
    )
    bank = Filterbank(frontend)
    frames = np.float32(rng.normal(0.5, 1, (4, 1, bank.length)) * np.reshape([0.2, 1e-3, 3e-5, 0], (4, 1, 1)))
    found = computed(lambda main, x: operators.features(main, x, bank), frames, [4, 1, bank.width])
    own = [next(bank.extract(each, bank.rate, 0)) for each in frames]
    np.testing.assert_allclose(found, own, atol=1e-3)


def test_dither_becomes_its_mean_energy():
    bank = Filterbank(Frontend(sample_rate=RATE, mel_bins=8, dither=3))
    silence = np.zeros((1, 1, bank.length), np.float32)
    found = computed(lambda main, x: operators.features(main, x, bank), silence, [1, 1, 8])
    own = next(bank.extract([np.zeros(10 * RATE, np.float32)], RATE, 1))
    assert found[0, 0] == approx(np.log(np.exp(own).mean(0)), abs=0.1)
    assert untrained(FSMN, "--dither=3").export("vad.onnx", format="silero", label="low").difference < 1e-4


@pytest.mark.parametrize(("given", "own"), [(8000, 16000), (16000, 8000)])
def test_resampling_is_nnlms_but_for_a_blocks_ends(given, own):
    bank, block, margin = Filterbank(Frontend(sample_rate=own)), given * 36 // 1000, own * 12 // 1000

    def errors(samples):
        x = np.float32(samples[None, block : 2 * block])
        found = computed(lambda main, x: operators.resampled(main, x, bank, given), x, [1, "samples"])
        return np.abs(found[0] - np.split(soxr.resample(samples[: 3 * block], given, own), 3)[1])

    assert errors(SAMPLES)[margin:-margin].max() < 1e-6
    assert errors(np.sin(np.arange(3 * block) * 2 * np.pi * 200 / given)).max() < 0.01


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("features", lambda scope, x: scope.op("Mul", x, 1.01), "at 16000 Hz"),
        ("resampled", lambda scope, x: scope.op("Mul", x, 2.0), "at 8000 Hz"),
    ],
)
def test_a_wrong_file_is_not_written(monkeypatch, name, fault, cause):
    untrained(FSMN, *BLOCKS)
    right, before = getattr(operators, name), snapshot()
    monkeypatch.setattr(operators, name, lambda scope, *rest: fault(scope, right(scope, *rest)))
    assert cause in nnlm(*EXPORT, "--label", "low", code=1).stderr
    assert snapshot() == before


@pytest.mark.parametrize(
    ("make", "labels", "cause"),
    [
        (saved, [], "is for a detector"),
        (speech_model, [], "is for a detector"),
        (lambda: untrained(FSMN), [], "the labels low, high; give --label"),
        (lambda: untrained(FSMN), ["lo"], "did you mean 'low'?"),
        (lambda: untrained(FSMN), ["low", "high", "<none>"], "no label is left"),
        (lambda: untrained(FSMN, rate=22050), ["low"], "this model is for 22,050"),
        (lambda: untrained("{type: gru, size: 4, bidirectional: true}"), ["low"], "needs whole recordings"),
        (lambda: untrained(", ".join([FSMN] * 4), *BLOCKS), ["low"], "looks 256 ms ahead"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(make, labels, cause):
    make()
    assert cause in refusal(*EXPORT, *(f"--label={label}" for label in labels))


def test_features_from_elsewhere_are_refused():
    write_model(FSMN)
    with h5py.File("tones.h5", "r+") as file:
        del file["features"].attrs["frontend"]
    saved()
    assert "did not make from them" in refusal(*EXPORT, "--label=low")


def test_other_formats_take_no_label():
    saved()
    assert "--label is not for onnx" in refusal("export", "model.h5", "model.onnx", "--label=low")
