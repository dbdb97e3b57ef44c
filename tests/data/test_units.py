import h5py
import numpy as np
import pytest

from nnlm.data.text import prepare as preparing
from nnlm.data.text.units import Units, UnitSettings
from nnlm.data.text.vocabulary import VocabularyRule

WORDS = ["a", "Café", "no\u00a0break", "日本語", "<unk>", "<space>", "\ufb01n", "1,000"]
CHARS = UnitSettings(type="chars")


def prepared(folder, lines, units, **rule):
    (folder / "in.txt").write_text("\n".join(lines), "utf-8")
    summary = preparing.write_text_corpus(
        [folder / "in.txt"], folder / "out.h5", VocabularyRule(**rule), units=units
    )
    with h5py.File(folder / "out.h5") as file:
        symbols = file["tokens/vocabulary"].asstr()[:][file["tokens/data"][:]]
        sentences = [each.tolist() for each in np.split(symbols, file["tokens/offsets"][1:-1])]
        assert int(file.attrs["words"]) == summary.words
        return sentences, Units(file["tokens"].attrs["frontend"]), summary


@pytest.mark.parametrize(
    "settings", [CHARS, UnitSettings(type="sentencepiece", size=40)], ids=["chars", "pieces"]
)
def test_a_corpus_is_split_as_a_line_is_and_loses_nothing(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(preparing, "SPOOL_BLOCK_BYTES", 12)
    random = np.random.default_rng(0)
    texts = [random.choice(WORDS, random.integers(1, 6)).tolist() for _ in range(50)]
    sentences, units, summary = prepared(tmp_path, map(" ".join, texts), settings)
    assert sentences == [units.encode(words) for words in texts]
    assert list(map(units.decode, sentences)) == list(map(" ".join, texts))
    assert (summary.words, summary.oov) == (sum(map(len, texts)), 0)


def test_rare_characters_become_unk(tmp_path):
    sentences, _, summary = prepared(tmp_path, ["ab a", "", "b ax"], CHARS, min_count=2)
    assert sentences == [["a", "b", "<space>", "a"], ["b", "<space>", "a", "<unk>"]]
    expected = "2 sentences, 4 words in 8 units, 5 symbols, 1 units (12.50%) replaced by <unk>"
    assert summary.summary() == f"{tmp_path / 'out.h5'}: {expected}"
