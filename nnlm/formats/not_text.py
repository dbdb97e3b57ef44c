"""What to tell a user whose file could not be read as text."""

import re

HEAD_BYTES = 256  # as much of a file's start as is looked at

# How a file starts, and what it then is.
_KINDS = (
    (rb"\S+ (\0B)?\xd6\xfd\xb2\x7e", "a binary Kaldi lattice, not text; `nnlm rescore` reads those"),
    (rb"(\S+ )?\0B[\x04A-Z<]", "a binary Kaldi file, not text; have Kaldi write it with ark,t:"),
    (rb"RIFF.{4}WAVE|fLaC|OggS|ID3|NIST_1A", "a recording, not text; give a text file"),
    (rb"\x89HDF", "an HDF5 file, as corpora and checkpoints are, not text; give a text file"),
    (rb"\x1f\x8b", "compressed with gzip; end its name in .gz, or pipe it through zcat"),
    (rb"\xfd7zXZ", "compressed with xz; end its name in .xz, or pipe it through xzcat"),
)


def explain(name: str, line: int, byte: int, head: bytes) -> str:
    """The message for a NUL, or a `byte` that is not UTF-8, in a file that starts with `head`."""
    for start, kind in _KINDS:
        if re.match(start, head, re.DOTALL):
            return f"{name} is {kind}"
    if not byte or b"\0" in head:
        cause = "a NUL byte, so this is binary data or UTF-16; give text in UTF-8"
    else:
        cause = (
            f"byte 0x{byte:02x} is not UTF-8; if this is text, convert it from its encoding, as in: "
            "iconv -f WINDOWS-1252 -t UTF-8, or -f GB18030 for Chinese"
        )
    return f"{name}, line {line}: {cause}"
