import gzip
import itertools
import lzma
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner

from nnlm.cli.main import prepare
from nnlm.data.corpus.reader import Corpus
from nnlm.data.text.prepare import TextCorpusReport, write_text_corpus
from nnlm.data.text.vocabulary import VocabularyRule
from nnlm.errors import InputError
from nnlm.outputs import guarding_inputs

TEXT = "the cat sat\nthe café\u00a0noir\nthe <unk> cat\n"
SENTENCES = [["the", "cat", "sat"], ["the", "café\u00a0noir"], ["the", "<unk>", "cat"]]


def prepared(folder, content, name="in.txt", **rule):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    summary = write_text_corpus([folder / name], folder / "out.h5", VocabularyRule(**rule))
    return summary, *read_back(folder / "out.h5")


def read_back(path):
    """The sentences, the vocabulary and the OOV marks."""
    with Corpus(path) as corpus:
        values = {
            name: [value for block in stream.blocks() for value in block]
            for name, stream in corpus.streams.items()
        }
        tokens = corpus.streams["tokens"]
        words = [tokens.vocabulary[index] for index in values["tokens"]]
        return (
            [words[a:b] for a, b in itertools.pairwise(tokens.offsets)],
            tokens.vocabulary,
            values.get("oov"),
        )


def naive_sentences(text):
    for line in re.split("[\r\n]", text):
        words = re.findall("[^ \t\f\v]+", line)
        words = words[words[:1] == ["<s>"] :]
        if words := words[: len(words) - (words[-1:] == ["</s>"])]:
            yield words


@pytest.mark.parametrize("seed", range(30))
def test_random_text_matches_a_naive_reader(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("nnlm.formats.text.BLOCK_CHARACTERS", rng.choice([1, 2, 7, 1000]))
    monkeypatch.setattr("nnlm.data.text.prepare.SPOOL_BLOCK_BYTES", rng.choice([4, 20, 1000]))
    words = ["a", "bb", "é", "語", "x\u2028y", "\x1c\x85", "<s>", "</s>", "<unk>", "<s>a"]
    gaps = [" ", " ", "\t", "\f", "\n", "\r\n", "\r", " \n\n"]
    text = "a" + "".join(rng.choice(gaps) + rng.choice(words) for _ in range(40)) + rng.choice(["", "\n"])
    size, min_count = rng.choice([None, 4, 6]), rng.choice([1, 3])
    summary, sentences, vocabulary, oov = prepared(tmp_path, text, size=size, min_count=min_count)

    expected = list(naive_sentences(text))
    counts = Counter(word for sentence in expected for word in sentence)
    allowed = [n for word, n in counts.most_common() if n >= min_count and word not in ("</s>", "<unk>")]
    assert vocabulary[:2] == ["</s>", "<unk>"]
    assert [counts[word] for word in vocabulary[2:]] == allowed[: size and size - 2]
    assert sentences == [[word if word in vocabulary else "<unk>" for word in line] for line in expected]
    unseen = [word not in vocabulary for sentence in expected for word in sentence]
    assert oov == (unseen if any(unseen) else None)
    assert summary == TextCorpusReport(
        tmp_path / "out.h5", len(expected), len(unseen), len(vocabulary), sum(unseen)
    )


SAME_TEXT = {
    "plain.txt": TEXT,
    "windows.txt": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "joined.txt": TEXT.replace("the", "\ufeffthe"),
    "mac.txt": TEXT.replace("\n", "\r"),
    "loose.txt": "\n \n" + TEXT.replace(" ", " \t ").replace("\n", " \n\n").rstrip(),
    "marked.txt": "".join(f"<s> {line} </s>\n<s> </s>\n" for line in TEXT.splitlines()),
    "text.gz": gzip.compress(TEXT.encode()),
    "text.xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_the_way_text_is_saved_does_not_matter(tmp_path, name):
    _, sentences, vocabulary, _ = prepared(tmp_path, SAME_TEXT[name], name)
    assert sentences == SENTENCES
    assert vocabulary == ["</s>", "<unk>", "the", "cat", "sat", "café\u00a0noir"]


BAD_TEXT = {
    "latin.txt": (b"one\r\ntwo\r\ncaf\xe9 noir\n", "line 3: byte 0xe9 is not UTF-8; .*iconv"),
    "cut.txt": (b"one\n\xc3", "line 2: byte 0xc3"),
    "wide.txt": (TEXT.encode("utf-16"), "line 1: .*UTF-16"),
    "empty.txt": (b"", "is empty"),
    "blank.txt": (b" \n<s> </s>\n", "is empty"),
    "solid.txt": (b"a\n" + b"x" * 200, "line 2: .*without a space"),
    "cut.gz": (gzip.compress(TEXT.encode())[:-9], "is damaged"),
    "plain.gz": (TEXT.encode(), "is damaged"),
    "plain.xz": (TEXT.encode(), "is damaged"),
}


@pytest.mark.parametrize("name", BAD_TEXT)
def test_bad_text_is_explained_and_overwrites_nothing(tmp_path, monkeypatch, name):
    monkeypatch.setattr("nnlm.formats.text.BLOCK_CHARACTERS", 5)
    monkeypatch.setattr("nnlm.formats.text.MAX_WORD_CHARACTERS", 100)
    content, message = BAD_TEXT[name]
    (tmp_path / "out.h5").write_text("old")
    with pytest.raises(InputError, match=f"{name},? {message}"):
        prepared(tmp_path, content, name)
    assert (tmp_path / "out.h5").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {name, "out.h5"}


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("missing", "out.h5", "does not exist"),
        (".", "out.h5", "is a folder"),
        ("in.txt", "./in.txt", "also an input"),
        ("in.txt", "-", "standard output"),
    ],
)
def test_bad_paths_are_explained(tmp_path, monkeypatch, source, output, message):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("a b")
    with pytest.raises(InputError, match=message), guarding_inputs():
        write_text_corpus([Path(source)], Path(output))
    assert Path("in.txt").read_text() == "a b"


def test_markers_inside_a_line_draw_a_warning(tmp_path, caplog):
    assert prepared(tmp_path, "<s> a </s> <s> b </s>")[1] == [["a", "</s>", "<s>", "b"]]
    assert "2 <s> or </s> stand inside lines" in caplog.text


def test_a_list_that_matches_nothing_is_refused(tmp_path):
    (tmp_path / "words.csv").write_text("the,3\ncat,2\n")
    with pytest.raises(InputError, match="lists none of the text's words"):
        prepared(tmp_path, TEXT, file=tmp_path / "words.csv")


def test_the_command_joins_files_and_standard_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("a b")
    Path("words.txt").write_text("b 1\nz 0\na 2\n")
    arguments = ["text", "in.txt", "-", "--vocab", "words.txt", "-o", "out.h5"]
    result = CliRunner().invoke(prepare, arguments, input="c a\n")
    assert result.stdout == "out.h5: 2 sentences, 4 words, 5 symbols, 1 words (25.00%) replaced by <unk>\n"
    assert read_back("out.h5") == (
        [["a", "b"], ["<unk>", "a"]],
        ["z", "b", "a", "</s>", "<unk>"],
        [0, 0, 1, 0],
    )
