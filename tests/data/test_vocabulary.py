from pathlib import Path

import numpy as np
import pytest

from nnlm.data.text.vocabulary import Vocabulary, VocabularyRule, read_symbols
from nnlm.errors import InputError


def test_a_table_whose_symbol_is_a_space_has_that_between_words(tmp_path):
    (tmp_path / "tokens.txt").write_text("  0\na 1\n<blk> 2\n")
    assert read_symbols(tmp_path / "tokens.txt") == ["<space>", "a", "<blk>"]


def test_markers_are_appended_and_unseen_words_are_negative():
    vocabulary = Vocabulary(["<unk>", "a"])
    assert vocabulary.words == ["<unk>", "a", "</s>"]
    assert (len(vocabulary), vocabulary.end, vocabulary.unknown) == (3, 2, 0)
    np.testing.assert_array_equal(vocabulary.ids(["a", "b"]), np.int32([1, -1]), strict=True)
    with pytest.raises(InputError, match="repeats 'a'"):
        Vocabulary(["a", "b", "a"])


@pytest.mark.parametrize(
    "text", ["b\n7\né", "\ufeffb \r\n\r\n7\r\né\r\n", "b 0\n7 1\né 2\n", "é\t2\nb\t0\n\n7\t1\n"]
)
def test_lists_and_tables_keep_their_ids(tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    assert Vocabulary(read_symbols(tmp_path / "words")).words == ["b", "7", "é", "</s>", "<unk>"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "lists no words"),
        ("a\nb\n\na\n", "line 4: 'a' is also on line 1"),
        ("the 50\ncat 2\n", "line 1: 'the' has id 50.*counts"),
        ("a 1\nb 1\n", "line 2: 'b' has id 1"),
        ("a 1\nb 2\n", "line 2: .*must be 0 to 1"),
        ("a\nnew york\n", "line 2: found 'new york'"),
        ("a 0\nb\n", "line 2: found 'b'"),
        ("50 the\n", "line 1: found '50 the'"),
    ],
)
def test_doubtful_lists_are_refused(tmp_path, text, message):
    (tmp_path / "words").write_text(text)
    with pytest.raises(InputError, match=message):
        read_symbols(tmp_path / "words")


@pytest.mark.parametrize("rule", [{"size": 2}, {"min_count": 0}, {"size": 9, "file": Path("words")}])
def test_impossible_rules_are_refused(rule):
    with pytest.raises(InputError, match="give"):
        VocabularyRule(**rule)
