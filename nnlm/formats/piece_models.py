"""Taking the paths out of a SentencePiece model, which records the files that it was trained from.

Its own parser for Python needs protobuf, which SentencePiece does not install.
"""

import io
from collections.abc import Iterator

# By the field numbers of sentencepiece_model.proto: the trainer's input, model_prefix and
# seed_sentencepieces_file, and the normalizer's and denormalizer's normalization_rule_tsv.
_PATHS = {2: (1, 2, 54), 3: (6,), 5: (6,)}
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def without_file_names(model: bytes) -> bytes:
    """It splits text as before. A damaged model is a ValueError."""
    parts = []
    for number, whole, content in _fields(model):
        if number in _PATHS:
            kept = b"".join(field for inner, field, _ in _fields(content) if inner not in _PATHS[number])
            parts.append(_varint(number << 3 | _SIZED) + _varint(len(kept)) + kept)
        else:
            parts.append(whole)
    return b"".join(parts)


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's number, all of its bytes, and those after its length."""
    file = io.BytesIO(message)
    while (start := file.tell()) < len(message):
        number, kind = divmod(_read_varint(file), 8)
        size = _read_varint(file) if kind in (_VARINT, _SIZED) else _FIXED_BYTES.get(kind, len(message))
        if kind != _VARINT and file.tell() + size > len(message):
            raise ValueError("a field overruns the model")
        content = b"" if kind == _VARINT else file.read(size)
        yield number, message[start : file.tell()], content


def _read_varint(file: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1) or b"\xff"
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
