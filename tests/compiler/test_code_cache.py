"""Whose compiled code is run, where it is kept, and how jobs take turns to make it."""

import errno
import fcntl
import grp
import os
import pwd
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from nnlm.compiler import cache

STRANGER = 54321
LEVELS = ["top", "top/chosen", "top/chosen/nnlm", "top/chosen/nnlm/f.o"]
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "top/chosen")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(cache, "_BESIDE_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(cache, "_is_own_group", lambda group: False)
    monkeypatch.setattr(cache, "_yielding", False)


def assert_refused_and_replaced():
    assert cache.read("f.o") is None
    cache.write("f.o", b"new")
    assert cache.read("f.o") == b"new"


@pytest.mark.parametrize("bit", [stat.S_IWGRP, stat.S_IWOTH])
@pytest.mark.parametrize("level", LEVELS)
def test_code_that_others_can_change_is_not_read(level, bit):
    cache.write("f.o", b"old")
    assert cache.read("f.o") == b"old"
    Path(level).chmod(0o755 | bit)
    assert_refused_and_replaced()


@as_root
@pytest.mark.parametrize("level", LEVELS)
def test_another_users_code_is_not_read(level):
    cache.write("f.o", b"old")
    os.chown(level, STRANGER, -1)
    assert_refused_and_replaced()


def test_a_sticky_folder_may_lie_above_the_cache_but_not_be_it(caplog):
    cache.write("f.o", b"old")
    Path("top/chosen").chmod(0o1777)
    assert cache.read("f.o") == b"old"
    Path("top/chosen/nnlm").chmod(0o1777)
    assert_refused_and_replaced()
    assert f"others can write to {Path.cwd()}/top/chosen/nnlm" in caplog.text


@pytest.mark.parametrize("fault", ["open target", "loop", pytest.param("stranger's link", marks=as_root)])
@pytest.mark.parametrize("level", LEVELS)
def test_links_are_followed_and_checked(level, fault):
    cache.write("f.o", b"old")
    Path("elsewhere").mkdir(0o755)
    link, target = Path(level), Path(level).rename("elsewhere/target")
    link.symlink_to(os.path.relpath(target, link.parent))
    assert cache.read("f.o") == b"old"
    if fault == "open target":
        target.parent.chmod(0o777)
    elif fault == "loop":
        target.rename("away")
        target.symlink_to(link.absolute())
    else:
        os.lchown(link, STRANGER, -1)
    assert_refused_and_replaced()


def test_code_under_another_name_is_not_read():
    cache.write("g.o", b"old")
    Path("top/chosen/nnlm/g.o").rename("top/chosen/nnlm/f.o")
    assert_refused_and_replaced()


@pytest.mark.parametrize("mask", [0o002, 0o000, 0o077])
def test_any_umask_gives_a_cache(mask):
    before = os.umask(mask)
    try:
        cache.write("f.o", b"code")
    finally:
        os.umask(before)
    assert cache.read("f.o") == b"code"
    assert [Path(level).stat().st_mode & 0o777 for level in LEVELS] == [0o755 & ~mask] * 3 + [0o644 & ~mask]


def test_a_group_of_the_user_alone_may_write_unless_a_list_names_others(monkeypatch):
    cache.write("f.o", b"old")
    Path("top").chmod(0o775)
    monkeypatch.setattr(cache, "_is_own_group", lambda group: True)
    assert cache.read("f.o") == b"old"
    monkeypatch.setattr(os, "listxattr", lambda path: ["system.posix_acl_access"], raising=False)
    assert_refused_and_replaced()


@pytest.mark.parametrize(
    ("name", "number", "members", "is_own"),
    [
        ("me", 7, [], True),
        ("me", 7, ["me"], True),
        ("me", 7, ["you"], False),
        ("staff", 7, [], False),  # those whose first group it is are not listed
        ("me", 8, [], False),
    ],
)
def test_which_group_is_the_users_own(monkeypatch, name, number, members, is_own):
    monkeypatch.undo()
    monkeypatch.setattr(pwd, "getpwuid", lambda _: Mock(pw_name="me", pw_gid=7))
    monkeypatch.setattr(grp, "getgrgid", lambda _: Mock(gr_name=name, gr_mem=members))
    assert cache._is_own_group.__wrapped__(number) == is_own


def test_a_read_only_install_is_read_and_added_to_elsewhere(monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    cache.write("f.o", b"shared")
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "package")  # root may write anywhere
    cache.write("g.o", b"own")
    assert (cache.read("f.o"), cache.read("g.o")) == (b"shared", b"own")
    assert sorted(map(str, Path().rglob("*.o"))) == ["home/nnlm/g.o", "package/f.o"]


def test_folders_that_a_team_shares_leave_the_temporary_one():
    for name, mode in {"top": 0o775, "package": 0o775, "home": 0o775, "tmp": 0o1777}.items():
        Path(name).mkdir()
        Path(name).chmod(mode)
    assert_refused_and_replaced()
    assert list(Path().rglob("*.o")) == [Path(f"tmp/nnlm-cache-{os.geteuid()}/f.o")]


def test_a_chosen_folder_is_the_only_one(monkeypatch):
    cache.write("f.o", b"old")
    Path("top/chosen/nnlm").rename("package")
    assert cache.read("f.o") is None
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    assert cache.read("f.o") == b"old"


@pytest.fixture
def other_job():
    """It has the turn, and keeps it."""
    code = "with cache.turn_to_compile(bool): print(flush=True); input()"
    command = [sys.executable, "-c", f"from nnlm.compiler import cache\n{code}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        yield job
        job.kill()


@pytest.fixture
def clock(monkeypatch):
    """Each pause takes one of its seconds."""
    clock = Mock()
    clock.monotonic = lambda: clock.sleep.call_count
    monkeypatch.setattr(cache, "time", clock)
    return clock


def test_a_job_waits_while_code_is_added_and_then_yields_once(other_job, clock):
    def is_done():
        os.utime("top/chosen/nnlm", (0, clock.monotonic()))
        return clock.monotonic() == 500

    with cache.turn_to_compile(is_done):
        assert clock.monotonic() == 500
    other_job.kill(), other_job.wait()
    for _ in range(2):
        with cache.turn_to_compile(lambda: False):
            assert clock.monotonic() == 502


def test_a_killed_job_frees_the_others(other_job, clock):
    clock.sleep.side_effect = lambda _: (other_job.kill(), other_job.wait())
    with cache.turn_to_compile(lambda: False):
        assert clock.monotonic() == 1


def test_a_job_that_hangs_is_waited_for_once(other_job, clock):
    for _ in range(2):
        with cache.turn_to_compile(lambda: False):
            assert clock.monotonic() == 61


def test_without_locks_nobody_waits(other_job, clock, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with cache.turn_to_compile(lambda: False):
        assert clock.monotonic() == 0
