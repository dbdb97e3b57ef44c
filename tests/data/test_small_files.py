"""A small file whose header, shape or compression misleads is refused."""

import gzip
import io
import lzma
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from runs import nnlm, refusal, report

from nnlm import InputError
from nnlm.files import open_bytes
from nnlm.formats.ark import read_matrix
from nnlm.formats.problems import BadUtterance
from nnlm.formats.text import read_blocks

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("name", ["x.gz", "x.XZ"])
def test_a_file_may_unpack_to_8_mib_or_200_times_its_size(name):
    compress = gzip.compress if name == "x.gz" else lambda content: lzma.compress(content, preset=0)
    noise, same = (
        compress(np.random.default_rng(0).bytes(50_000).hex().encode()),
        compress(b"a\n" * (1 << 19)),
    )
    for content, size in (8 * same, 8 << 20), (noise + 9 * same, 100_000 + (9 << 20)):
        Path(name).write_bytes(content)
        assert sum(map(len, read_blocks(Path(name)))) == size
    Path(name).write_bytes(9 * same)
    with pytest.raises(InputError, match=f"{name} unpacks to over 200 times"):
        list(read_blocks(Path(name)))


def test_a_compressed_archive_has_the_same_limit():
    matrix = b"key \0BFM " + struct.pack("<bibi", 4, 1 << 20, 4, 3) + bytes(12 << 20)
    Path("x.ark.gz").write_bytes(gzip.compress(matrix))
    assert "unpacks to over 200 times" in refusal("prepare", "kaldi", "x.ark.gz", "-o", "x.h5")


def test_a_compressed_file_can_be_sought():
    Path("x.gz").write_bytes(gzip.compress(bytes(range(250)) * 100))
    with open_bytes(Path("x.gz")) as file:
        for place in 20_003, 7:
            file.seek(place)
            assert (file.read(1)[0], file.tell()) == (place % 250, place + 1)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("keys", {"shape": (10**10,), "dtype": h5py.string_dtype()}),
        ("keys", {"shape": (10**6,), "dtype": h5py.string_dtype(), "fillvalue": b"x" * 3000}),
        ("x/offsets", {"shape": (10**9,), "dtype": "i8"}),
        ("x/data", {"shape": (10**9, 0), "dtype": "f4"}),
        ("x/data", {"shape": (2,), "maxshape": (None,), "chunks": (5 * 10**8,), "dtype": "f4"}),
    ],
)
def test_hdf5_that_claims_what_it_does_not_hold_is_refused(name, layout):
    with h5py.File("small.h5", "w") as file:
        file.create_dataset(name, **layout)
    assert f"with '/{name}'" in refusal("info", "small.h5")


def test_hdf5_that_gzip_packs_well_is_read():
    with h5py.File("zeros.h5", "w") as file:
        file.create_dataset("x/data", data=np.zeros((9000, 1000), "f4"), chunks=(1000, 1000), compression=4)
        file["x/offsets"] = [0, 9000]
    assert report("info", "zeros.h5")["streams"]["x"]["frames"] == 9000


@pytest.mark.parametrize("shape", [(2**31 - 1, 0), (0, 2**31 - 1)])
def test_a_kaldi_matrix_of_no_bytes_has_no_size(shape):
    plain, packed = struct.pack("<bibi", 4, shape[0], 4, shape[1]), struct.pack("<ffii", 0, 1, *shape)
    for content in b"FM " + plain, b"CM2 " + packed, b"CM " + packed:
        with pytest.raises(BadUtterance, match=r"damaged|truncated"):
            read_matrix(io.BytesIO(b"\0B" + content))


def test_rows_that_end_in_cr_alone_are_not_joined():
    with pytest.raises(BadUtterance, match="CR alone"):
        read_matrix(io.BytesIO(b"[\r1 2\r3 4 ]\r"))
    assert read_matrix(io.BytesIO(b"[\r\n1 2\r\n3 4 ]\r\n")).tolist() == [[1, 2], [3, 4]]


def test_short_rows_under_a_huge_header_are_refused(monkeypatch):
    monkeypatch.setattr("nnlm.formats.table.MOST_PADDING", 10_000)
    header, command = ",".join(f"c{n}" for n in range(300)), ["prepare", "table", "t.csv", "--features=c0"]
    Path("t.csv").write_text(header + "\n1,2" * 200)
    assert "lack nearly all 300 columns" in refusal(*command, "-o", "t.h5")
    Path("t.csv").write_text(header + "\n1,2,3" * 200)
    nnlm(*command, "-o", "t.h5")
