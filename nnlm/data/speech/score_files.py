"""Another recognizer's output: a matrix of scores for each utterance, and the list of its symbols."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nnlm.data.corpus.reader import Corpus
from nnlm.data.speech.hdf5_layouts import holds_foreign_features
from nnlm.data.speech.sources import SourceKind, open_sources, read_matrices
from nnlm.data.text.units import tags_among
from nnlm.data.text.vocabulary import read_recognizer_symbols
from nnlm.errors import InputError, option
from nnlm.files import READ_ERRORS, format_suffix, scratch_folder
from nnlm.formats.problems import Problems
from nnlm.formats.text import read_blocks
from nnlm.outputs import note_input

Matrices: TypeAlias = Iterator[tuple[str, str, NDArray[Any]]]  # a key, where it is, and its matrix

_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json")
_NPZ_DAMAGE = (
    *READ_ERRORS,
    zipfile.BadZipFile,
    ValueError,
    RuntimeError,
    MemoryError,
    TokenError,
    SyntaxError,
)


class SymbolList(NamedTuple):
    """A symbol for each column, and the blank and the word boundary if the files name them."""

    symbols: list[str]
    blank: str | None = None
    word_boundary: str | None = None


def read_tokens(path: Path, language: str | None = None) -> SymbolList:
    """Read `symbol id` or `symbol` lines, or Hugging Face's vocab.json with the files beside it."""
    if format_suffix(path) != ".json":
        if language:
            raise InputError(f"{path} holds no languages; leave out {option('target_lang')}")
        return SymbolList(read_recognizer_symbols(path))
    try:
        ids = _of_language(_read_json(path), language, path)
        if sorted(ids.values()) == list(range(len(ids))) and "".join(ids).encode():
            symbols = sorted(ids, key=ids.__getitem__)
            return _with_tokenizer_files(symbols, path) if path.name == "vocab.json" else SymbolList(symbols)
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError):
        pass
    raise InputError(f'{path} should give each symbol an id from 0 up, as in {{"<pad>": 0, "a": 1}}')


def _read_json(path: Path) -> Any:
    text = b"".join(read_blocks(path))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply or holds an endless number; check the file") from None


def _of_language(vocabulary: dict[str, Any], language: str | None, path: Path) -> dict[str, int]:
    """MMS nests a vocabulary under each language. Which of several made the scores, no file says."""
    if not vocabulary or not all(isinstance(each, dict) for each in vocabulary.values()):
        if language:
            raise InputError(f"{path} holds no languages; leave out {option('target_lang')}")
        return vocabulary
    if language is None and len(vocabulary) == 1:
        (language,) = vocabulary
    if language not in vocabulary:
        raise InputError(
            f"{path} holds the symbols of {', '.join(vocabulary):.100}; "
            f"give {option('target_lang')} with the language of the scores"
        )
    return dict(vocabulary[language])


def _with_tokenizer_files(symbols: list[str], path: Path) -> SymbolList:
    """Added tokens follow the vocabulary. The padding token is the blank."""
    files = [path.with_name(name) for name in _TOKENIZER_FILES]
    saved: list[Any] = [_read_json(file) if file.is_file() else {} for file in files]
    added, special, config = saved

    def content(token: Any) -> str | None:
        return None if token is None else str(token["content"] if isinstance(token, dict) else token)

    try:
        config = special | config
        later = {int(at): str(symbol) for symbol, at in added.items()}
        later |= {int(at): str(content(each)) for at, each in config.get("added_tokens_decoder", {}).items()}
        "".join(later.values()).encode()
        named = [content(config.get(name)) for name in ("pad_token", "word_delimiter_token")]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise InputError(
            f"beside {path}, one of {', '.join(_TOKENIZER_FILES)} is not as a tokenizer saves it; "
            "save them again"
        ) from None
    listed = set(symbols)
    while len(symbols) in later and later[len(symbols)] not in listed:
        symbols.append(later[len(symbols)])
    if config.get("do_lower_case"):
        whole = tags_among(symbols).union(named)
        symbols = [symbol if symbol in whole else symbol.lower() for symbol in symbols]
    return SymbolList(symbols, *(name if name in listed else None for name in named))


def read_scores(paths: Sequence[Path], problems: Problems, allow_pipes: bool) -> Matrices:
    """Read matrices from .npz, Kaldi's ark and scp, or HDF5. Those that cannot be read go to `problems`."""
    for path in paths:
        if path.suffix.lower() == ".npz":
            yield from _npz(path, problems)
            continue
        if path.suffix.lower() == ".npy":
            raise InputError(
                f"{path} holds an array without a key; save it with numpy.savez(FILE, KEY=scores)"
            )
        with open_sources([path], "features", allow_pipes) as (source,), scratch_folder() as scratch:
            if not source.kind.is_features:
                raise InputError(
                    f"{source.name} holds no scores; with {option('tokens')}, give .npz, ark, scp or HDF5"
                )
            if source.kind is SourceKind.FEATURE_HDF5 and not holds_foreign_features(Path(source.location)):
                yield from _predictions(Path(source.location))
            else:
                found = read_matrices(source, problems, allow_pipes, scratch)
                yield from ((key, where, matrix) for key, where, matrix in found if matrix is not None)


def _npz(path: Path, problems: Problems) -> Matrices:
    note_input(path)
    try:
        archive = zipfile.ZipFile(path)
    except _NPZ_DAMAGE as error:
        cause = getattr(error, "strerror", None) or "it is truncated, or not what numpy.savez writes"
        raise InputError(f"cannot read {path}: {cause}") from None
    with archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            try:
                with archive.open(member) as file:
                    matrix = np.lib.format.read_array(file, allow_pickle=False)
            except _NPZ_DAMAGE as error:
                problems.add(key, str(path), f"damaged, or not an array of numbers ({error!s:.100})")
            else:
                yield key, str(path), matrix


def _predictions(path: Path) -> Matrices:
    """Read a corpus such as `nnlm predict` writes."""
    with Corpus(path) as corpus:
        streams = [stream for stream in corpus.streams.values() if stream.width]
        if len(streams) != 1:
            raise InputError(
                f"{path} has {len(streams)} streams of numbers; give a file with only the scores"
            )
        keys = chain(corpus.keys() or (), map(str, range(corpus.sequences)))
        for key, (start, stop) in zip(keys, pairwise(streams[0].offsets.tolist()), strict=False):
            yield key, str(path), streams[0].take(np.arange(start, stop))
