"""How a run's training texts become corpora: in which units, and with which words."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from nnlm.config.run import Config, DataSettings
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.source import is_corpus
from nnlm.data.text.units import Units, UnitSettings, tags_among
from nnlm.data.text.vocabulary import UNKNOWN, VocabularyRule, read_symbols
from nnlm.errors import InputError
from nnlm.formats.text import BREAK_ID, WordNumbering
from nnlm.training.source_model import SourceModel

log = logging.getLogger(__name__)


def preparation(config: Config, source: SourceModel | None) -> tuple[VocabularyRule, Units | UnitSettings]:
    """With a source or several corpora, each corpus keeps every word, and the model chooses among them."""
    data, rule = config.data, config.data.vocabulary.rule()
    inherited = source.graph.schema.get(TOKENS) if source and config.init_from else None
    if data.vocabulary.extend and not inherited:
        raise InputError(
            "data.vocabulary.extend adds words to a model's, so it needs init_from with a language model"
        )
    given = None
    if data.vocabulary.chooses_words and not inherited and not data.is_mixture:
        given = "data.vocabulary"
    elif rule.unknown != UNKNOWN:
        given = "data.vocabulary.unknown"
    elif data.units != UnitSettings():
        given = "data.units"
    prepared = next(filter(is_corpus, (each.path for each in data.training.values())), None)
    if given and prepared:
        raise InputError(f"{given} applies to text, but {prepared} is a corpus; set it when you prepare that")
    if inherited:
        if given:
            log.info("%s is not used: the units and the unknown word are those of init_from", given)
        return VocabularyRule(), inherited.units
    if data.is_mixture or config.init_from:
        return VocabularyRule(), _units_of(prepared) if prepared else _shared_units(data)
    return rule, data.units


def units_of(corpus: Corpus) -> Units:
    tokens = corpus.streams.get(TOKENS)
    return Units(tokens.frontend if tokens else None)


def _units_of(path: Path) -> Units:
    with Corpus(path) as corpus:
        return units_of(corpus)


def _shared_units(data: DataSettings) -> Units:
    rule = data.vocabulary
    listed = read_symbols(rule.file) if rule.file else None
    counts = _word_counts(data) if data.units.size else Counter()
    units = data.units.for_list(listed, rule.file).learn(list(counts), counts.values(), rule.unknown)
    return units.keeping_whole(tags_among(listed or ()))


def _word_counts(data: DataSettings) -> Counter[str]:
    """Over all the texts, to learn pieces from."""
    numbering, counts = WordNumbering(), Counter[int]()
    lightest = min(each.weight for each in data.training.values())
    for key, each in data.training.items():
        if each.path.exists() and not each.path.is_file():
            raise InputError(
                f"data.{key}: pieces are learned from all the texts first, and a pipe can be read only once; "
                "give a file, or data.units.model"
            )
        for block in numbering.read(each.path):
            ids, times = np.unique(block[block != BREAK_ID], return_counts=True)
            weighted = np.rint(times * (each.weight / lightest)).astype(np.int64)
            counts.update(dict(zip(ids.tolist(), weighted.tolist(), strict=True)))
    words = numbering.words()
    return Counter({words[index]: count for index, count in counts.items()})
