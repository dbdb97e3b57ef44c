"""A file that is given in place of text is called what it is."""

import gzip
import io
import lzma
import struct
import wave
from pathlib import Path

import h5py
import pytest
from runs import ONE_CORE, nnlm, refusal

pytestmark = pytest.mark.usefixtures("project")


def recording():
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(200)))
    return content.getvalue()


def hdf5():
    h5py.File(content := io.BytesIO(), "w").close()
    return content.getvalue()


OPENFST = struct.pack("<ii", 2125659606, 6) + b"vector"
CONTENTS = {
    "a binary Kaldi lattice": b"u1 " + OPENFST,
    "a binary Kaldi file": b"u1 \0BFM " + struct.pack("<bibif", 4, 1, 4, 1, -0.5),
    "a recording": recording(),
    "an HDF5 file": hdf5(),
    "compressed with gzip": gzip.compress(b"a b\n"),
    "compressed with xz": lzma.compress(b"a b\n"),
    "binary data": OPENFST,
}


@pytest.mark.parametrize("cause", CONTENTS)
def test_binary_input_is_named(trained, cause):
    Path("given").write_bytes(CONTENTS[cause])
    messages = [
        refusal("prepare", "text", "given", "-o", "out.h5"),
        refusal("prepare", "text", "train.txt", "--vocab", "given", "-o", "out.h5"),
        refusal("prepare", "table", "given", "-o", "out.h5"),
        nnlm("score", "run", *ONE_CORE, stdin=CONTENTS[cause], code=2).stderr,
    ]
    if "lattice" not in cause:
        messages.append(refusal("rescore", "run", "given", *ONE_CORE))
    for message in messages:
        assert cause in message and "iconv" not in message


def test_text_in_another_encoding_is_to_be_converted():
    Path("given").write_bytes("今天天气很好\n".encode("gb18030"))
    assert "iconv" in refusal("prepare", "text", "given", "-o", "out.h5")
