import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest

from nnlm import info
from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.writer import CorpusWriter
from nnlm.data.text.vocabulary import Vocabulary
from nnlm.errors import InputError

TOKENS = {
    "tokens/data": [0, 1, 2, 3, 0],
    "tokens/offsets": [0, 2, 2, 5],
    "tokens/vocabulary": ["a", "é", "<unk>", "c"],
}


def by_hand(path, datasets, **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for name, value in datasets.items():
            if value is not None:
                file[name] = value
    return path


def digest(path, changes):
    with Corpus(by_hand(path, TOKENS | changes)) as corpus:
        return corpus.digest()


def test_what_is_written_is_read(tmp_path):
    features = np.arange(15, dtype=np.float32).reshape(5, 3)
    with CorpusWriter(tmp_path / "c.h5", {"source": "é"}) as writer:
        stream = writer.add_stream("features", np.float32, width=3)
        stream.append(features[:3], ends=[2, 2])
        stream.append(features[3:])
        targets = writer.add_stream("targets", np.int16, vocabulary=["no", "yes"])
        for key, label in {"u1": 1, "u2": -1, "ü3": 0}.items():
            targets.append(np.array([label]))
            writer.append_keys([key])
    with Corpus(tmp_path / "c.h5") as corpus:
        assert corpus.keys() == ["u1", "u2", "ü3"]
        assert corpus.streams["features"].offsets.tolist() == [0, 2, 2, 5]
        np.testing.assert_array_equal(*corpus.streams["features"].blocks(), features, strict=True)
        assert corpus.streams["targets"].take(np.array([1, 0])).tolist() == [-1, 1]
        assert json.loads(json.dumps(info(tmp_path / "c.h5"))) == {
            "kind": "corpus",
            "sequences": 3,
            "attributes": {"source": "é"},
            "streams": {
                "features": {
                    "frames": 5,
                    "longest_sequence": 3,
                    "width": 3,
                    "columns": None,
                    "vocabulary_size": None,
                },
                "targets": {
                    "frames": 3,
                    "longest_sequence": 1,
                    "width": None,
                    "columns": None,
                    "vocabulary_size": 2,
                },
            },
        }


@pytest.mark.parametrize("buffer_bytes", [1, 200, 1 << 20])
@pytest.mark.parametrize(
    ("dtype", "row"), [("u1", ()), (">i8", ()), ("?", ()), ("f2", ()), ("f8", (9,)), ("i2", (3,))]
)
def test_take_is_indexing(tmp_path, monkeypatch, buffer_bytes, dtype, row):
    monkeypatch.setattr("nnlm.data.corpus.reader.PAGE_BYTES", 32)
    monkeypatch.setattr("nnlm.data.corpus.reader.BUFFER_BYTES", buffer_bytes)
    rng = np.random.default_rng(0)
    data = rng.integers(0, 100, (301, *row)).astype(dtype)
    with Corpus(by_hand(tmp_path / "c.h5", {"x/data": data, "x/offsets": [0, 301]})) as corpus:
        stream = corpus.streams["x"]
        expected = data[:, None] if dtype == "f2" else data
        assert stream.width == (expected.shape[1] if expected.ndim == 2 else None)
        for count in (0, 1, 10, 1000):
            indices = rng.integers(0, 301, count)
            np.testing.assert_array_equal(stream.take(indices), expected[indices])


@pytest.fixture
def numbered(tmp_path, monkeypatch):
    """A stream whose frames hold their own indices, in pages of eight."""
    monkeypatch.setattr("nnlm.data.corpus.reader.PAGE_BYTES", 64)
    with Corpus(by_hand(tmp_path / "c.h5", {"x/data": np.arange(4000), "x/offsets": [0, 4000]})) as corpus:
        yield corpus.streams["x"]


def test_lanes_that_read_on_read_each_page_once(numbered, monkeypatch):
    read, frames_read = h5py.Dataset.__getitem__, []

    def counting_read(dataset, rows):
        frames_read.extend(values := read(dataset, rows))
        return values

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counting_read)
    for time in range(0, 200, 2):
        indices = (np.arange(0, 4000, 200)[:, None] + [time, time + 1]).ravel()
        np.testing.assert_array_equal(numbered.take(indices), indices)
    assert sorted(frames_read) == list(range(4000))


def test_threads_may_take_from_one_stream_at_once(numbered):
    requests = np.random.default_rng(0).integers(0, 4000, (400, 30))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(numbered.take, requests)), requests)


def test_a_failed_read_spoils_no_later_one(numbered, monkeypatch):
    first, second = np.arange(0, 800, 8), np.arange(800, 1600, 8)
    numbered.take(first)
    with monkeypatch.context() as patch:
        patch.setattr(h5py.Dataset, "__getitem__", Mock(side_effect=OSError("bad sector")))
        with pytest.raises(InputError, match=r"c\.h5, stream 'x' is damaged \(bad sector\)"):
            numbered.take(second)
    for indices in (second, first):
        np.testing.assert_array_equal(numbered.take(indices), indices)


def test_the_digest_follows_values_and_not_storage(tmp_path, monkeypatch):
    path = tmp_path / "c.h5"
    floats = {"x/data": np.float32([0.5, np.nan]), "x/offsets": [0, 1, 1, 2]}
    original = digest(path, floats)
    monkeypatch.setattr("nnlm.data.corpus.reader.BLOCK_BYTES", 2)
    for same in (
        {"tokens/data": np.uint8(TOKENS["tokens/data"]), "tokens/offsets": [0.0, 2.0, 2.0, 5.0]},
        {"tokens/vocabulary": np.array([word.encode() for word in TOKENS["tokens/vocabulary"]])},
        {"x/data": [[0.5], [-np.nan]]},
    ):
        assert digest(path, floats | same) == original
    for different in (
        {"tokens/data": [0, 1, 2, 3, 1]},
        {"tokens/offsets": [0, 2, 3, 5]},
        {"tokens/vocabulary": ["a", "b", "<unk>", "c"]},
        {"x/data": [0.5, 0.0]},
    ):
        assert digest(path, floats | different) != original


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict.fromkeys(TOKENS), "no streams"),
        ({"tokens/offsets": None}, "no dataset 'offsets'"),
        ({"tokens/offsets": [2, 5]}, "run from 2 to 5"),
        ({"tokens/offsets": [0, 2]}, "run from 0 to 2"),
        ({"tokens/offsets": np.uint8([0, 3, 2, 5])}, "fall after entry 1"),
        ({"tokens/offsets": [0, 2.5, 5]}, "not whole"),
        ({"tokens/offsets": 5}, "have shape"),
        ({"tokens/data": list("abcde")}, "store integers or floats"),
        ({"tokens/data": np.zeros((5, 2, 2))}, "has shape"),
        ({"tokens/data": np.zeros(5)}, "as integers"),
        ({"tokens/data": [0, 1, 4, 0, 0]}, "id 4 is out of range"),
        ({"tokens/data": [0, 1, -1, 0, 0]}, "id -1 is out of range"),
        ({"tokens/vocabulary": list("abcb")}, "repeats 'b'"),
        ({"tokens/vocabulary": [1, 2, 3, 4]}, "not a list of strings"),
        ({"tokens/vocabulary": np.array([b"\xe9"])}, "not UTF-8"),
        ({"keys": ["one"]}, "'tokens' has 3, 'keys' has 1"),
        ({"x/data": [1], "x/offsets": [0, 1]}, "'tokens' has 3, 'x' has 1"),
        ({"x": h5py.SoftLink("/nowhere")}, "is damaged"),
    ],
)
def test_bad_corpora_are_explained(tmp_path, changes, message):
    with pytest.raises(InputError, match=rf"c\.h5.*{message}"):
        digest(tmp_path / "c.h5", changes)


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(InputError, match="format version 4"):
        Corpus(by_hand(tmp_path / "c.h5", TOKENS, version=4))


@pytest.mark.parametrize("replaced", [False, True])
def test_text_examples_match_words_by_string(tmp_path, replaced):
    marks = {"oov/data": [0, 0, 1, 0, 0], "oov/offsets": TOKENS["tokens/offsets"]} if replaced else {}
    vocabulary = Vocabulary(["c", "unused", "a"])
    with Corpus(by_hand(tmp_path / "c.h5", TOKENS | marks)) as corpus:
        examples = TextExamples(corpus, vocabulary)
        streams = examples.fetch(np.array([0, 0, 0, 2, 2, 2, 2]), np.array([0, 1, 2, 0, 1, 2, 3]))
        assert examples.counts().tolist() == [1, 0, 2, 2, 2]
    assert examples.offsets.tolist() == [0, 3, 3, 7]
    words = np.array(vocabulary.words)
    assert " ".join(words[streams["tokens"]]) == "</s> a <unk> </s> <unk> c a"
    assert " ".join(words[streams["next"]]) == "a <unk> </s> <unk> c a </s>"
    assert streams["oov"].tolist() == [0, 1, 0, replaced, 0, 0, 0]
    assert [values.dtype for values in streams.values()] == [np.int32, np.int32, np.bool_]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens/vocabulary": None}, "no stream 'tokens' with a vocabulary"),
        ({"tokens/data": np.zeros(0, int), "tokens/offsets": [0, 0]}, "no words"),
        ({"oov/data": [0], "oov/offsets": [0, 0, 0, 1]}, "one integer for each"),
    ],
)
def test_text_examples_need_text(tmp_path, changes, message):
    with (
        Corpus(by_hand(tmp_path / "c.h5", TOKENS | changes)) as corpus,
        pytest.raises(InputError, match=message),
    ):
        TextExamples(corpus, Vocabulary([]))


def test_the_manual_writes_a_valid_corpus(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/reference/corpus.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1], {})
    with Corpus("tiny.h5") as corpus:
        assert TextExamples(corpus, Vocabulary(["the", "cat"])).counts().tolist() == [2, 1, 2, 2]
