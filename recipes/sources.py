"""Fetch public data into a data folder, unless it is there. A failed fetch leaves nothing behind."""

import argparse
import hashlib
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

from nnlm.errors import InputError

DEBIAN_RELEASE = "bookworm"
_SUFFIXES = {".flac", ".g722", ".ogg", ".opus", ".wav"}


@contextmanager
def completing(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or folder. It becomes `target` if the block succeeds."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-")
    except OSError as error:
        raise InputError(f"{target} is missing, and cannot be written: {error.strerror}") from error
    with scratch:
        yield Path(scratch.name, target.name)
        if not target.exists():  # another run may have been faster
            Path(scratch.name, target.name).rename(target)


def download(url: str, target: Path, sha256: str | None = None) -> Path:
    if target.exists():
        return target
    print(f"Downloading {url}", file=sys.stderr)
    with completing(target) as partial:
        try:
            with urllib.request.urlopen(url, timeout=300) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
                if file.tell() < int(response.headers.get("Content-Length", 0)):
                    raise OSError("the connection closed early")
        except (OSError, HTTPException) as error:
            raise InputError(f"Cannot download {url}: {error}") from error
        with partial.open("rb") as file:
            if sha256 and hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise InputError(f"{url} is not the expected file: its SHA-256 differs")
    return target


def unpack(archive: Path | io.BytesIO, folder: Path) -> Path:
    """Extracts the plain files of a tar archive into a new folder. Links are left out."""
    if not folder.exists():
        with completing(folder) as partial:
            partial.mkdir()
            try:
                with (
                    tarfile.open(archive)
                    if isinstance(archive, Path)
                    else tarfile.open(fileobj=archive) as tar
                ):
                    tar.extractall(partial, (member for member in tar if member.isfile()), filter="data")
            except (tarfile.TarError, EOFError) as error:
                raise InputError(f"Cannot unpack {archive}: {error}") from error
    return folder


def find(folder: Path, wanted: str = "", unwanted: str = "^$") -> list[Path]:
    """The recordings whose paths below the folder match one regular expression and not the other."""
    files = (path for path in folder.rglob("*") if path.suffix in _SUFFIXES and not path.is_symlink())
    names = {path: f"/{path.relative_to(folder)}" for path in files}
    found = [
        path for path in names if re.search(wanted, names[path]) and not re.search(unwanted, names[path])
    ]
    if not found:
        raise InputError(
            f"{folder} lacks the recordings that this recipe expects. Remove it to fetch them again"
        )
    return sorted(found)


def debian_package(name: str, data: Path) -> Path:
    """The folder DATA/debian/NAME with the files of a package for all architectures. Nothing is installed."""
    folder = data / "debian" / name
    if folder.exists():
        return folder
    with tempfile.TemporaryDirectory() as scratch:
        contents = _contents_by_apt(name, Path(scratch)) or _contents_from_mirror(name, Path(scratch))
    return unpack(io.BytesIO(contents), folder)


def _contents_by_apt(name: str, scratch: Path) -> bytes | None:
    """None where there is no apt, or its sources lack the package."""
    if not shutil.which("apt-get"):
        return None
    print(f"Downloading Debian's {name}", file=sys.stderr)
    subprocess.run(["apt-get", "download", "-qq", "--", name], cwd=scratch, capture_output=True)
    for package in scratch.glob("*.deb"):
        return subprocess.run(["dpkg-deb", "--fsys-tarfile", package], capture_output=True, check=True).stdout
    return None


def _contents_from_mirror(name: str, scratch: Path) -> bytes:
    if not (mirror := os.environ.get("DEBIAN_MIRROR", "").rstrip("/")):
        raise InputError(
            f"Debian's package {name} is needed, and apt cannot fetch it here. "
            "Set DEBIAN_MIRROR to the address of a mirror of Debian, the folder that holds dists/ and pool/"
        )
    index = download(f"{mirror}/dists/{DEBIAN_RELEASE}/main/binary-all/Packages.xz", scratch / "index")
    for entry in lzma.decompress(index.read_bytes()).decode().split("\n\n"):
        if entry.startswith(f"Package: {name}\n"):
            fields = dict(line.split(": ", 1) for line in entry.splitlines() if ": " in line)
            package = download(f"{mirror}/{fields['Filename']}", scratch / "package", fields["SHA256"])
            break
    else:
        raise InputError(f"Debian {DEBIAN_RELEASE} has no package {name}")
    # An ar archive: a signature, then members of even length. Their headers hold a name and a decimal size.
    with package.open("rb") as file:
        file.seek(8)
        while header := file.read(60):
            size = int(header[48:58])
            if header.startswith(b"data.tar"):
                return file.read(size)
            file.seek(size + size % 2, os.SEEK_CUR)
    raise InputError(f"Debian's {name} holds no files")


@contextmanager
def reporting_input_errors() -> Iterator[None]:
    """Ends a recipe's script as nnlm's commands end on wrong input: with a message and status 2."""
    try:
        yield
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Unpack Debian packages into DATA/debian/PACKAGE.")
    parser.add_argument("data", type=Path)
    parser.add_argument("packages", nargs="+")
    arguments = parser.parse_args()
    with reporting_input_errors():
        for package_name in arguments.packages:
            debian_package(package_name, arguments.data)
