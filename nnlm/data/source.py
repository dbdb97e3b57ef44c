"""Data as the user names it: a corpus, or text to be prepared."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnlm.data.corpus import Corpus
from nnlm.data.prepare_text import prepare_text
from nnlm.data.vocabulary import VocabularyRule
from nnlm.files import is_hdf5


def is_corpus(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5", ".hdf") or is_hdf5(path)


@contextmanager
def open_data(path: Path, rule: VocabularyRule | None = None) -> Iterator[Corpus]:
    """Text is prepared into a temporary folder."""
    if is_corpus(path):
        with Corpus(path) as corpus:
            yield corpus
        return
    with tempfile.TemporaryDirectory(prefix="nnlm-") as folder:
        prepare_text([path], Path(folder, "text.h5"), rule or VocabularyRule())
        with Corpus(Path(folder, "text.h5")) as corpus:
            yield corpus
