"""What another recognizer's files tell: its symbols and, in a Hugging Face folder, its frames and n-gram."""

import json
import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nnlm.data.text.units import tags_among
from nnlm.data.text.vocabulary import BLANKS, read_recognizer_symbols
from nnlm.errors import InputError, option
from nnlm.files import format_suffix
from nnlm.formats.protobuf import fields
from nnlm.formats.text import UNKNOWN, each_line, open_reading, read_blocks
from nnlm.outputs import note_input

log = logging.getLogger(__name__)

# In a folder, the first that is there lists the symbols. alphabet.json is that of its decoder with an n-gram.
_LISTS = ("alphabet.json", "tokenizer.json", "vocab.json", "tokens.txt", "tokens.json", "*.model", "*.vocab")
_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json")
_NGRAM_FOLDER, _NGRAM_SUFFIXES = "language_model", (".arpa", ".bin", ".binary", ".klm")
_PYCTCDECODE_NAMES = {"": BLANKS[0], "\u2047": UNKNOWN, "\u2581\u2047\u2581": f"\u2581{UNKNOWN}\u2581"}
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)  # of unexpected JSON


class SymbolList(NamedTuple):
    """A symbol for each column, and the blank and the word boundary if the files name them."""

    symbols: list[str]
    blank: str | None = None
    word_boundary: str | None = None


def read_tokens(path: Path, language: str | None = None) -> SymbolList:
    """Read `symbol id` or `symbol` lines, a tokenizer's file with those beside it, or a model's folder."""
    if path.is_dir():
        return _read_folder(path, language)
    suffix = format_suffix(path)
    if suffix == ".json":
        return _read_json_list(path, language)
    _refuse_language(language, path)
    if suffix == ".model":
        return SymbolList(_sentencepiece_model(path))
    pieces = _sentencepiece_vocabulary(path) if suffix == ".vocab" else None
    return SymbolList(pieces or read_recognizer_symbols(path))


def _files(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.is_file())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None


def _only(files: list[Path], kind: str, field: str) -> Path:
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} may each be the {kind}; give one as {option(field)}")
    return files[0]


def _read_folder(folder: Path, language: str | None) -> SymbolList:
    files = _files(folder)
    for file in files + (_files(folder / _NGRAM_FOLDER) if (folder / _NGRAM_FOLDER).is_dir() else []):
        if file.stat().st_size:  # an empty one may be the shell's, for this command's output
            note_input(file)  # so that no output replaces it, though it may not be read
    for pattern in ("vocab.json", *_LISTS) if language else _LISTS:
        if found := [file for file in files if file.match(pattern) and not file.name.startswith(".")]:
            path = _only(found, "list of symbols", "tokens")
            break
    else:
        raise InputError(f"{folder} lists no symbols; it should hold one of {', '.join(_LISTS)}")
    log.info("the symbols are those of %s", path)
    listed = read_tokens(path, language)
    config = _settings(folder / "config.json")
    with suppress(*_MALFORMED):  # as in NeMo's models, the blank may follow the tokenizer's symbols
        if not listed.blank and config["pad_token_id"] == len(listed.symbols):
            return listed._replace(symbols=[*listed.symbols, BLANKS[0]], blank=BLANKS[0])
    return listed


def _refuse_language(language: str | None, path: Path) -> None:
    if language:
        raise InputError(f"{path} holds no languages; leave out {option('target_lang')}")


def _sentencepiece_model(path: Path) -> list[str]:
    """Field 1 of the model is each piece, and field 1 of that is its text."""
    with open_reading(path) as file:
        model = file.read()
    with suppress(ValueError):
        pieces = (piece for number, _, piece in fields(model) if number == 1)
        if symbols := [text.decode() for piece in pieces for number, _, text in fields(piece) if number == 1]:
            return symbols
    raise InputError(f"{path} is not a SentencePiece model, or is damaged; give the list of its symbols")


def _sentencepiece_vocabulary(path: Path) -> list[str] | None:
    """Return the pieces if each line has one, with a score. Unlike ids, scores are never positive."""
    rows = [line.split() for line in each_line(path) if line.strip()] if path.is_file() else []
    with suppress(ValueError):
        if all(float(score) <= 0 for _, score in rows):
            return [piece for piece, _ in rows]
    return None


def _read_json_list(path: Path, language: str | None) -> SymbolList:
    saved = _read_json(path)
    try:
        if isinstance(saved, list) or isinstance(saved.get("labels"), list):
            _refuse_language(language, path)
            labels: list[str] = saved if isinstance(saved, list) else saved["labels"]
            "".join(labels).encode()
            return SymbolList([_PYCTCDECODE_NAMES.get(each, each) for each in labels])
        is_tokenizer = isinstance(saved.get("model"), dict) and "vocab" in saved["model"]
        ids = _of_language(_tokenizer_ids(saved) if is_tokenizer else saved, language, path)
        if sorted(ids.values()) == list(range(len(ids))) and "".join(ids).encode():
            symbols = sorted(ids, key=ids.__getitem__)
            if is_tokenizer or path.name == "vocab.json":
                return _with_tokenizer_files(symbols, path)
            return SymbolList(symbols)
    except InputError:
        raise
    except _MALFORMED:
        pass
    raise InputError(f'{path} should give each symbol an id from 0 up, as in {{"<pad>": 0, "a": 1}}')


def _tokenizer_ids(saved: dict[str, Any]) -> dict[str, int]:
    """In a tokenizer.json, a unigram model lists its pieces with their scores."""
    listed = saved["model"]["vocab"]
    ids = listed if isinstance(listed, dict) else {piece: at for at, (piece, _) in enumerate(listed)}
    return ids | {each["content"]: each["id"] for each in saved.get("added_tokens") or ()}


def _read_json(path: Path) -> Any:
    text = b"".join(read_blocks(path, whole_words=False))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply or holds an endless number; check the file") from None


def _settings(path: Path) -> Any:
    return _read_json(path) if path.is_file() else {}


def _of_language(vocabulary: dict[str, Any], language: str | None, path: Path) -> dict[str, int]:
    """MMS nests a vocabulary under each language. Which of several made the scores, no file says."""
    if not vocabulary or not all(isinstance(each, dict) for each in vocabulary.values()):
        _refuse_language(language, path)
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
    added, special, config = (_settings(path.with_name(name)) for name in _TOKENIZER_FILES)

    def content(token: Any) -> str | None:
        return None if token is None else str(token["content"] if isinstance(token, dict) else token)

    try:
        config = special | config
        later = {int(at): str(symbol) for symbol, at in added.items()}
        later |= {int(at): str(content(each)) for at, each in config.get("added_tokens_decoder", {}).items()}
        "".join(later.values()).encode()
        named = [content(config.get(name)) for name in ("pad_token", "word_delimiter_token")]
    except _MALFORMED:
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


def stated_frame_shift(tokens: Path) -> float | None:
    """Return the milliseconds between frames, if the configs in the folder or beside its list tell them."""
    if not tokens.is_dir() and tokens.name not in _LISTS:
        return None
    folder = tokens if tokens.is_dir() else tokens.parent
    names = "config.json", "preprocessor_config.json", "processor_config.json"
    config, features, processor = (_settings(folder / name) for name in names)
    with suppress(*_MALFORMED):
        features = features or processor["feature_extractor"]
        if "conv_stride" in config:  # wav2vec2 and its kin
            samples = math.prod(map(float, config["conv_stride"]))
        elif config["model_type"] == "wav2vec2-bert":  # it stacks filterbanks that are 160 samples apart
            samples = 160 * int(features["stride"])
        else:  # Parakeet
            samples = int(features["hop_length"]) * int(config["encoder_config"]["subsampling_factor"])
        if config.get("add_adapter"):
            samples *= math.pow(config["adapter_stride"], config["num_adapter_layers"])
        if 0 < (shift := float(1000 * samples / features["sampling_rate"])) < math.inf:
            return shift
    return None


def folder_ngram(tokens: Path) -> Path | None:
    """Return the n-gram that `Wav2Vec2ProcessorWithLM` saved in this folder, if it is one and has any."""
    folder = tokens / _NGRAM_FOLDER
    if not folder.is_dir():
        return None
    files = [each for each in _files(folder) if format_suffix(each) in _NGRAM_SUFFIXES]
    if files := [each for each in files if not each.name.startswith(".")]:
        return _only(files, "n-gram", "ngram")
    raise InputError(
        f"{folder} holds no n-gram ({', '.join(_NGRAM_SUFFIXES)}); download it, "
        f"or give {option('folder_ngram', False)}"
    )
