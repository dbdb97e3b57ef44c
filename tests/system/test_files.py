import errno
import resource
import subprocess
import sys
import tempfile
import tracemalloc

import h5py
import numpy as np
import pytest

from nnlm.errors import InputError, RunError
from nnlm.files import atomic_path, atomic_write, remove_leftovers, scratch_folder
from nnlm.hdf5 import is_hdf5, read_hdf5, write_hdf5

FILL_THE_DISK = """
import resource, sys
from pathlib import Path
import h5py, numpy as np
from nnlm.errors import RunError
from nnlm.hdf5 import write_hdf5

for limit in (0, 100, 3_000, 50_000, 1_000_000, 3_000_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    try:
        with write_hdf5(Path(sys.argv[1])) as file:
            file["plain"] = np.ones(100_000)
            file.create_dataset("words", data=[str(n) for n in range(30_000)], dtype=h5py.string_dtype())
            file.create_dataset("chunked", data=np.ones(300_000), chunks=(100,))
    except RunError as error:
        print(error)
"""

INTERRUPT_A_WRITE = """
import signal, sys
from pathlib import Path
import numpy as np
from nnlm import hdf5

def press_ctrl_c(frame, event, argument):
    if frame.f_code is hdf5.ErrorKeepingFile.write.__code__:
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with hdf5.write_hdf5(Path(sys.argv[1])) as file:
        sys.settrace(press_ctrl_c)
        file.create_dataset("chunked", data=np.ones(1000), chunks=(100,))
except KeyboardInterrupt:
    sys.settrace(None)
    print("interrupted", signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


def test_a_file_appears_only_when_complete(tmp_path):
    path = tmp_path / "new" / "folder" / "file"
    with atomic_write(path) as file:
        file.write(b"whole")
        assert not path.exists()
    assert path.read_bytes() == b"whole"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("writer", [atomic_path, atomic_write, write_hdf5])
def test_a_failure_keeps_the_old_file(tmp_path, writer):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), writer(path):
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_disk_is_an_error_and_not_a_crash(tmp_path):
    path = tmp_path / "file.h5"
    path.write_text("old")
    result = subprocess.run([sys.executable, "-c", FILL_THE_DISK, path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [f"cannot write {path}: File too large"] * 6
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_disk_that_is_full_is_the_one_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output, limits = tmp_path / "output", resource.getrlimit(resource.RLIMIT_FSIZE)

    def failure(write):
        with pytest.raises(RunError) as raised, atomic_write(output), scratch_folder() as folder:
            write(folder / "temporary")
        return str(raised.value)

    def write_atomically(path):
        with atomic_write(path) as file:
            file.write(bytes(600_000))

    def fail_elsewhere(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        messages = {failure(write_atomically), failure(lambda path: path.write_bytes(bytes(600_000)))}
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert messages == {
        f"cannot write temporary files in {tmp_path}: File too large; set TMPDIR to a folder with room"
    }
    assert failure(fail_elsewhere) == f"cannot write {output}: No space left on device"
    assert not list(tmp_path.iterdir())


def test_ctrl_c_inside_a_write_is_not_a_crash(tmp_path):
    command = [sys.executable, "-c", INTERRUPT_A_WRITE, tmp_path / "file.h5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "interrupted True\n", "")
    assert not list(tmp_path.iterdir())


def test_impossible_outputs_are_named(tmp_path):
    with pytest.raises(InputError, match="is a folder"), atomic_write(tmp_path):
        pass
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"cannot write .*below"), atomic_write(tmp_path / "file" / "below"):
        pass


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "target").read_bytes() == b"new"


def test_only_leftovers_are_removed(tmp_path):
    kept = {tmp_path / "best.h5", tmp_path / ".notes.tmp"}
    with atomic_path(tmp_path / "best.h5") as temporary:
        temporary.touch()
    for path in [*kept, temporary]:
        path.touch()
    remove_leftovers(tmp_path)
    assert set(tmp_path.iterdir()) == kept


def test_hdf5_is_not_held_in_memory(tmp_path):
    values = np.arange(1_000_000)
    tracemalloc.start()
    with write_hdf5(tmp_path / "file.h5") as file:
        file["values"] = values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 8
    with read_hdf5(tmp_path / "file.h5", "corpus") as file:
        np.testing.assert_array_equal(file["values"], values)


def test_unreadable_hdf5_is_explained(tmp_path):
    with write_hdf5(tmp_path / "cut") as file:
        file["values"] = np.arange(1000)
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:3000])
    (tmp_path / "text").write_text("some words")
    (tmp_path / "folder").mkdir()
    causes = {"cut": "truncated", "text": "not an HDF5", "missing": "No such file", "folder": "directory"}
    for name, cause in causes.items():
        assert is_hdf5(tmp_path / name) == (name == "cut")
        with pytest.raises(InputError, match=f"checkpoint .*{name}: .*{cause}"):
            read_hdf5(tmp_path / name, "checkpoint")


def test_a_heap_entry_without_room_is_refused_and_does_not_hang(tmp_path):
    with write_hdf5(tmp_path / "file.h5") as file:
        file["text"] = "some words"
    data = bytearray((tmp_path / "file.h5").read_bytes())
    entry = data.index(b"GCOL") + 16
    data[entry : entry + 16] = bytes(16)
    (tmp_path / "file.h5").write_bytes(data)
    command = [sys.executable, "-m", "nnlm", "info", tmp_path / "file.h5"]
    assert "is damaged" in subprocess.run(command, capture_output=True, text=True, timeout=120).stderr


def test_hdf5_that_the_program_has_open_is_read_unless_it_is_being_written(tmp_path):
    with write_hdf5(path := tmp_path / "file.h5") as file:
        file["values"], file["text"] = np.arange(1000), "some words"
    with h5py.File(path) as theirs:
        with read_hdf5(path, "corpus") as file:
            assert (file["values"][-1], file["text"][()]) == (999, b"some words")
        assert theirs["values"][5] == 5
    with h5py.File(path, "r+"), pytest.raises(InputError, match="has it open for writing"):
        read_hdf5(path, "corpus")
