"""How fast the host prepares chunks, at the batch sizes of a GPU. No model runs."""

import itertools
import time
from dataclasses import replace

import numpy as np

from bench.remote import medians
from bench.workloads import WORKLOADS
from nnlm.data.batching.chunker import Position, ReadAhead
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import Weighted
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.training.start import Start
from nnlm.training.step import training_chunker

TOKENS = 40_000_000
WORDS = 10_000
LANES, FRAMES = 2000, 32
UTTERANCES, UTTERANCE_LANES = 10_000, 256
MOST_ROUNDS = 3  # an epoch takes seconds


def write_long_text(path):
    """Random words, in sentences of 5 to 35."""
    generator = np.random.default_rng(0)
    with CorpusWriter(path) as writer:
        vocabulary = ["</s>", "<unk>", *(f"w{index}" for index in range(2, WORDS))]
        stream = writer.add_stream("tokens", np.int32, vocabulary=vocabulary)
        for _ in range(TOKENS // 1_000_000):
            ends = np.cumsum(generator.integers(5, 36, 50_000))
            stream.append(generator.integers(1, WORDS, ends[-1]), ends)


def write_long_utterances(path):
    """Random features, with a label a frame, in utterances of 1 to 7 seconds."""
    generator = np.random.default_rng(0)
    with CorpusWriter(path) as writer:
        features = writer.add_stream("features", np.float32, 40)
        targets = writer.add_stream("targets", np.int32)
        for _ in range(UTTERANCES // 100):
            ends = np.cumsum(generator.integers(100, 700, 100))
            features.append(generator.random((ends[-1], 40), np.float32), ends)
            targets.append(generator.integers(10, size=ends[-1]), ends)


def _time_epochs(chunks, seconds):
    """Whole epochs, so that shuffling and first reads count."""
    start, frames = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for chunk in itertools.islice(chunks, chunks.chunks_in_epoch()):
            frames += int(chunk.advance.sum())
    return frames / (time.perf_counter() - start)


def frames_a_second(name, settings, corpus_path, options):
    workload = replace(WORKLOADS[name], settings=tuple(f"training.{each}" for each in settings))
    config = workload.load(corpus_path)
    with Corpus(corpus_path) as corpus:
        graph = Start(config).graph([Weighted(corpus)])
        source = training_chunker(graph, graph.examples(corpus), config.training)
        next(source.epoch(0))  # loads compiled code
        with ReadAhead(source, Position()) as chunks:
            rounds = min(options.rounds, MOST_ROUNDS)
            return medians(rounds, lambda: [_time_epochs(chunks, options.seconds)])[0]


def feeding(options):
    text = options.folder / "long-text.h5"
    write_long_text(text)
    for mode in ("streamed", "unordered"):
        settings = f"mode={mode}", f"batch_size={LANES}", f"chunk_size={FRAMES}"
        speed = frames_a_second("ptb-nce", settings, text, options)
        yield f"{mode}: {speed:,.0f} tokens/s, at {LANES * FRAMES:,} a step from {TOKENS:,} words"
    text.unlink()

    speech = options.folder / "long-utterances.h5"
    write_long_utterances(speech)
    for label, corpus in (("its own corpus", options.corpus("dfsmn")), ("11 hours of features", speech)):
        speed = frames_a_second("dfsmn", [f"batch_size={UTTERANCE_LANES}"], corpus, options)
        yield f"dfsmn: {speed:,.0f} frames/s, at {UTTERANCE_LANES} utterances a step from {label}"
    speech.unlink()
