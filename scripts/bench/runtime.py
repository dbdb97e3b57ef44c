"""The benchmark's measurements of using a model."""

import gc
import os
import re
import time
from pathlib import Path

import numpy as np

import nnlm
from bench.remote import Remote, medians
from bench.workloads import CONFIGS
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.writer import CorpusWriter

HYPOTHESES, WANTED = 64, 8  # in a step, and the words that each asks about
HELD = 30_000  # hypotheses, when their memory is measured
NEW_LENGTHS = [unit * step for unit in (4, 8, 16) for step in range(16, 32)][:40]  # none is padded to another


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_kilobytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Searcher:
    """A beam whose histories are longer than the model's memory, so that every step reads all of it."""

    def __init__(self, corpus_path, device, threads):
        settings = [f"data.train={corpus_path}"]
        self.model = nnlm.build(CONFIGS / "ptb-fast.yaml", settings, device=device, threads=threads)
        with Corpus(corpus_path) as corpus:
            tokens = corpus.streams["tokens"]
            words = np.array(tokens.vocabulary, object)[tokens.take(np.arange(tokens.offsets[1000]))]
            self.lines = [" ".join(line) for line in np.split(words, tokens.offsets[1:1000])]
        self.random, self.words = np.random.default_rng(0), len(self.model.vocabulary)
        self.beam = [None] * HYPOTHESES
        self.step(300, normalized=False)

    def step(self, steps, normalized, wanted=WANTED, keep=None):
        """Seconds a hypothesis. Each has a history of its own: a beam that shared more would be faster."""
        symbols = self.random.integers(self.words, size=(steps, HYPOTHESES))
        targets = self.random.integers(self.words, size=(HYPOTHESES, wanted)) if wanted else None
        start = time.perf_counter()
        for each in symbols:
            _, self.beam = self.model.step_many(each, self.beam, targets, normalized)
            if keep is not None:
                keep += self.beam
        return (time.perf_counter() - start) / symbols.size

    def score(self, normalized):
        """Seconds a token."""
        start = time.perf_counter()
        self.model.score(self.lines, normalized=normalized)
        return (time.perf_counter() - start) / sum(len(line.split()) + 1 for line in self.lines)

    def bytes_a_hypothesis(self):
        before, held = resident_bytes(), []
        self.step(HELD // HYPOTHESES, normalized=False, keep=held)
        return (resident_bytes() - before) / len(held)


def stepping(options):
    with Remote(
        "bench.runtime:Searcher", options.corpus("ptb-fast"), options.device, options.threads
    ) as model:
        for label, normalized, wanted in [
            (f"unnormalized, {WANTED} words each", False, WANTED),
            (f"normalized, {WANTED} words each", True, WANTED),
            ("normalized, all words", True, None),
        ]:

            def turn(normalized=normalized, wanted=wanted):
                return model("step", 200, normalized, wanted), model("score", normalized)

            turn()
            step, score = medians(options.rounds, turn)
            costs = f"step_many {1e6 * step:.1f} us a hypothesis, score {1e6 * score:.1f} us a token"
            yield f"{label}: {costs}; {step / score:.2f} times as much"
        if options.device == "cpu":
            yield f"a hypothesis holds {model('bytes_a_hypothesis') / 1000:.1f} KB"


class Transcriber:
    """A small bidirectional LSTM, which takes whole utterances."""

    def __init__(self, folder, device, threads):
        self.folder, self.options = folder, {"device": device, "threads": threads}
        layers = "[{type: lstm, size: 8, bidirectional: true}, {type: softmax}]"
        training = "{batch_size: 1, epochs: 1, checkpoint_every: null}"
        (folder / "bilstm.yaml").write_text(f"model: {{layers: {layers}}}\ntraining: {training}\n")

    def train(self, lengths, name):
        """Seconds for a whole run of one epoch, and the process's peak memory in kilobytes after it."""
        path, ends, random = self.folder / f"{name}.h5", np.cumsum(lengths), np.random.default_rng(0)
        with CorpusWriter(path) as writer:
            writer.add_stream("features", np.float32, 8).append(random.normal(size=(ends[-1], 8)), ends)
            writer.add_stream("targets", np.int32).append(random.integers(4, size=ends[-1]), ends)
        start = time.perf_counter()
        nnlm.train(
            self.folder / "bilstm.yaml", [f"data.train={path}"], output=self.folder / name, **self.options
        )
        return time.perf_counter() - start, peak_kilobytes()


def lengths(options):
    """Training on 40 utterances of one length, and then on 40 of a length each."""
    with Remote("bench.runtime:Transcriber", options.folder, options.device, options.threads) as trainer:
        alike = [max(NEW_LENGTHS)] * len(NEW_LENGTHS)
        trainer("train", alike, "warm-up")
        alike_seconds, alike_peak = trainer("train", alike, "alike")
        seconds, peak = trainer("train", NEW_LENGTHS, "different")
    yield f"one length: {alike_seconds:.2f} s"
    yield f"{len(NEW_LENGTHS)} lengths: {seconds:.2f} s, and {peak - alike_peak:,} KB more memory at the peak"
