import tracemalloc

import numpy as np
import pytest

from nnlm.data.batching.chunker import Chunker
from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.text.prepare import write_text_corpus
from nnlm.data.text.vocabulary import Vocabulary

# Buffers small enough that a small corpus already fills them all.
LIMITS = {
    "formats.text.BLOCK_CHARACTERS": 1 << 12,
    "data.text.prepare.SPOOL_BLOCK_BYTES": 1 << 14,
    "data.corpus.reader.BLOCK_BYTES": 1 << 14,
    "data.corpus.reader.BUFFER_BYTES": 1 << 16,
    "data.batching.lanes.BLOCK_FRAMES": 1 << 10,
    "data.batching.lanes.WINDOW_BLOCKS": 8,
    "data.batching.chunker.SLAB_BYTES": 1 << 18,
}


def peak_bytes(folder, words, mode, line_end):
    (folder / "in.txt").write_text((" ".join(map(str, range(100))) + line_end) * (words // 100))
    tracemalloc.start()
    try:
        write_text_corpus([folder / "in.txt"], folder / "out.h5")
        with Corpus(folder / "out.h5") as corpus:
            corpus.digest()
            examples = TextExamples(corpus, Vocabulary(corpus.streams["tokens"].vocabulary))
            chunks = Chunker(examples, lanes=4, frames=500, mode=mode, seed=0).epoch(0)
            assert sum(np.sum(chunk.advance) for chunk in chunks) == examples.counts().sum() > words
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "line_end"), [("unordered", "\n"), ("streamed", " ")])
def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch, mode, line_end):
    for name, value in LIMITS.items():
        monkeypatch.setattr(f"nnlm.{name}", value)
    peak_bytes(tmp_path, 100, mode, line_end)  # loads compiled code
    small, large = (peak_bytes(tmp_path, words, mode, line_end) for words in (30_000, 330_000))
    assert large - small < 150_000  # half a byte for each added word
