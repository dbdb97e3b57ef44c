"""Fetching a recipe's sources, from a mirror in a folder."""

import hashlib
import importlib
import io
import lzma
import tarfile
from pathlib import Path

import pytest

from nnlm.errors import InputError


@pytest.fixture
def sources(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "recipes")
    monkeypatch.setenv("PATH", "")  # no apt
    monkeypatch.setenv("DEBIAN_MIRROR", (tmp_path / "mirror").as_uri())
    return importlib.import_module("sources")


def publish(mirror, files):
    contents = io.BytesIO()
    with tarfile.open(fileobj=contents, mode="w:xz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))
    package = b"!<arch>\n"
    for name, body in {
        "debian-binary": b"2.0\n",
        "control.tar": b"odd",
        "data.tar.xz": contents.getvalue(),
    }.items():
        package += f"{name:48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
    index = mirror / "dists/bookworm/main/binary-all/Packages.xz"
    index.parent.mkdir(parents=True)
    entry = f"Package: tunes\nFilename: tunes.deb\nSHA256: {hashlib.sha256(package).hexdigest()}\n"
    index.write_bytes(lzma.compress(f"Package: tunes-extra\nFilename: other.deb\n\n{entry}".encode()))
    (mirror / "tunes.deb").write_bytes(package)
    return mirror / "tunes.deb"


def test_a_package_is_fetched_once_without_apt(sources, tmp_path):
    package = publish(tmp_path / "mirror", {"./usr/share/a.ogg": b"la"})
    folder = sources.debian_package("tunes", tmp_path / "data")
    assert (tmp_path / "data/debian/tunes/usr/share/a.ogg").read_bytes() == b"la"
    package.unlink()
    assert sources.debian_package("tunes", tmp_path / "data") == folder
    with pytest.raises(InputError, match=r"no package tune$"):
        sources.debian_package("tune", tmp_path / "data")


def test_without_apt_it_asks_for_a_mirror(sources, tmp_path, monkeypatch):
    monkeypatch.delenv("DEBIAN_MIRROR")
    with pytest.raises(InputError, match="Set DEBIAN_MIRROR"):
        sources.debian_package("tunes", tmp_path / "data")


@pytest.mark.parametrize("fault", ["SHA-256", "Cannot download", "Cannot unpack"])
def test_a_failed_fetch_leaves_nothing(sources, tmp_path, fault):
    package = publish(tmp_path / "mirror", {"a": b"la", "../b" if fault == "Cannot unpack" else "b": b"la"})
    if fault == "SHA-256":
        package.write_bytes(package.read_bytes()[:-9])
    elif fault == "Cannot download":
        package.unlink()
    with pytest.raises(InputError, match=fault):
        sources.debian_package("tunes", tmp_path / "data")
    assert not list(tmp_path.glob("data/debian/*"))
