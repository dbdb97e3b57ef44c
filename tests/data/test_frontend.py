"""The filterbank against kaldi-native-fbank, which earlier models and sherpa-onnx get their features from."""

import kaldi_native_fbank as knf
import numpy as np
import pytest

from nnlm.data.speech.frontend import Filterbank, Frontend


def library_blocks(frontend, blocks):
    """The frames that each block completes, and then those that the end does."""
    options = knf.FbankOptions()
    frame, mel = options.frame_opts, options.mel_opts
    frame.samp_freq, frame.snip_edges, frame.dither = frontend.sample_rate, frontend.snip_edges, 0
    frame.frame_length_ms, frame.frame_shift_ms = frontend.frame_length, frontend.frame_shift
    frame.preemph_coeff, frame.window_type = frontend.preemphasis, frontend.window
    mel.num_bins, mel.high_freq = frontend.mel_bins, frontend.high_frequency
    extractor, ready = knf.OnlineFbank(options), []
    for block in blocks:
        extractor.accept_waveform(frontend.sample_rate, (block * 32768).tolist())
        ready.append(extractor.num_frames_ready)
    extractor.input_finished()
    frames = [extractor.get_frame(index) for index in range(extractor.num_frames_ready)]
    return np.split(np.reshape(frames, (-1, frontend.mel_bins)), ready)


@pytest.mark.parametrize("snip_edges", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"sample_rate": 16_000, "mel_bins": 80},
        {"sample_rate": 22_050, "window": "hamming", "preemphasis": 0.5, "high_frequency": -400},
        {"sample_rate": 44_100, "mel_bins": 23},
        {"sample_rate": 8000, "window": "rectangular", "frame_length": 32, "frame_shift": 3.2},
    ],
)
def test_frames_are_the_librarys_and_come_as_soon_with_the_same_bits_in_any_blocks(settings, snip_edges):
    frontend, random = Frontend(**settings, snip_edges=snip_edges), np.random.default_rng(0)
    filterbank = Filterbank(frontend)
    for count in 0, *range(1, 1300, 37), 30_000:
        samples = np.float32(random.integers(-3000, 10_000, count) / 32768)
        samples[2000:4000] = 0
        blocks = np.split(samples, np.sort(random.integers(0, count + 1, 30)))
        found = list(filterbank.extract(blocks, filterbank.rate, 0))
        for own, expected in zip(found, library_blocks(frontend, blocks), strict=True):
            np.testing.assert_allclose(own, expected, atol=2e-3)
        whole = list(filterbank.extract([samples], filterbank.rate, 0))
        assert np.array_equal(np.concatenate(found), np.concatenate(whole))
