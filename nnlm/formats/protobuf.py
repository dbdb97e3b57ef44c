"""The little of protobuf's wire format that SentencePiece's models and TensorBoard's events need."""

import io
from collections.abc import Iterator

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # the wire types


def fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each one's number, all of its bytes, and those after its length."""
    file = io.BytesIO(message)
    while (start := file.tell()) < len(message):
        number, kind = divmod(read_varint(file), 8)
        size = read_varint(file) if kind in (_VARINT, _SIZED) else _FIXED_BYTES.get(kind, len(message))
        if kind != _VARINT and file.tell() + size > len(message):
            raise ValueError("a field overruns the model")
        content = b"" if kind == _VARINT else file.read(size)
        yield number, message[start : file.tell()], content


def read_varint(file: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1) or b"\xff"
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number has no end")


def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def sized_field(number: int, content: bytes) -> bytes:
    """A field that holds a string or a message."""
    return varint(number << 3 | _SIZED) + varint(len(content)) + content
