"""What is trained in the benchmark: a config, its PyTorch twin, and data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnlm.config.load import load_config
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.prepare import write_text_corpus

OWN_CONFIGS = Path(__file__).resolve().parent / "configs"
CONFIGS = OWN_CONFIGS.parents[2] / "configs"


def write_words(path, words, tokens=1_000_000):
    """Words drawn by Zipf's law, in sentences of 20."""
    frequencies = 1 / np.arange(1, words)
    ids = 1 + np.random.default_rng(0).choice(words - 1, tokens, p=frequencies / frequencies.sum())
    with CorpusWriter(path) as writer:
        vocabulary = ["</s>", "<unk>", *(f"w{index}" for index in range(2, words))]
        writer.add_stream("tokens", np.int32, vocabulary=vocabulary).append(
            ids, np.arange(20, len(ids) + 1, 20)
        )


def write_utterances(path):
    """Random features and labels, in utterances about as long as spoken digits."""
    generator = np.random.default_rng(0)
    ends = np.cumsum(generator.lognormal(3.7, 0.33, 2700).astype(int))
    with CorpusWriter(path) as writer:
        writer.add_stream("features", np.float32, 40).append(generator.normal(size=(ends[-1], 40)), ends)
        writer.add_stream("targets", np.int32).append(
            generator.integers(10, size=len(ends)), np.arange(len(ends)) + 1
        )


@dataclass(frozen=True)
class Workload:
    config: Path
    rival: str  # a class in bench.rivals
    words: int | None = 10_000  # None for speech
    settings: tuple[str, ...] = ()

    def load(self, corpus):
        return load_config(self.config, [f"data.train={corpus}", *self.settings])

    def corpus(self, folder, text, speech):
        """The user's data if it suits this workload, and otherwise made-up data."""
        path = Path(folder, f"{self.words}.h5")
        if self.words is None and speech:
            return speech
        if path.exists():
            return path
        if self.words is None:
            write_utterances(path)
        elif text and self.words == 10_000:
            write_text_corpus([text], path)
        else:
            write_words(path, self.words)
        return path


WORKLOADS = {
    "ptb-softmax": Workload(OWN_CONFIGS / "ptb-softmax.yaml", "Fsmn"),
    "ptb-nce": Workload(OWN_CONFIGS / "ptb-nce.yaml", "Fsmn"),
    "80k-nce": Workload(OWN_CONFIGS / "80k-nce.yaml", "Fsmn", words=80_000),
    "ptb-gated": Workload(OWN_CONFIGS / "ptb-gated.yaml", "Gated"),
    "ptb-fast": Workload(CONFIGS / "ptb-fast.yaml", "Gated"),
    "ptb-quick": Workload(CONFIGS / "ptb-quick.yaml", "Gated"),
    "ptb-lstm": Workload(CONFIGS / "ptb-lstm.yaml", "Lstm"),
    "dfsmn": Workload(OWN_CONFIGS / "dfsmn.yaml", "Dfsmn", words=None),
}
