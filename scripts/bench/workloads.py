"""What is trained in the benchmark: a config, its PyTorch twin, and data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnlm.config.load import load_config
from nnlm.config.run import Config
from nnlm.data.prepare_text import prepare_text
from nnlm.data.writer import CorpusWriter

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


@dataclass(frozen=True)
class Workload:
    config: str
    rival: str  # a class in bench.rivals
    settings: tuple[str, ...] = ()
    words: int = 10_000

    def load(self, corpus: Path) -> Config:
        return load_config(CONFIGS / self.config, [f"data.train={corpus}", *self.settings])

    def write_corpus(self, path: Path, text: Path | None) -> None:
        """The text, if there is one; otherwise words drawn by Zipf's law, in sentences of 20."""
        if text:
            prepare_text([text], path)
            return
        frequencies = 1 / np.arange(1, self.words)
        ids = 1 + np.random.default_rng(0).choice(
            self.words - 1, 1_000_000, p=frequencies / frequencies.sum()
        )
        with CorpusWriter(path) as writer:
            vocabulary = ["</s>", "<unk>", *(f"w{index}" for index in range(2, self.words))]
            writer.add_stream("tokens", np.int32, vocabulary=vocabulary).append(
                ids, np.arange(20, len(ids) + 1, 20)
            )


WORKLOADS = {"ptb-gated": Workload("ptb-fast.yaml", "Gated"), "ptb-lstm": Workload("ptb-lstm.yaml", "Lstm")}
