"""Object code on disk, safe for shared, full and read-only file systems.

What is read here is run, so it must lie where only this user or root can have put it.
"""

import fcntl
import functools
import grp
import hashlib
import logging
import os
import pwd
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nnlm.errors import InputError, RunError
from nnlm.files import atomic_path

log = logging.getLogger(__name__)

_BESIDE_PACKAGE = Path(__file__).parent / "__pycache__"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_POLL_SECONDS = 0.05
_HEAD_START_SECONDS = 2.0
_PATIENCE_SECONDS = 60.0  # with a job that holds the lock and adds nothing to the cache

_yielding = False  # to a job whose compilers are running already
_stuck: set[Path] = set()  # the folders whose lock is no longer waited for


@functools.cache
def _is_own_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and a umask of 002."""
    try:
        user, entry = pwd.getpwuid(os.geteuid()), grp.getgrgid(group)
    except KeyError:
        return False
    return user.pw_gid == group and {entry.gr_name, *entry.gr_mem} == {user.pw_name}


def _others_can_write(path: Path, status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    # With an access control list, the group's bits stand for all whom it names.
    has_list = hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    return has_list or not _is_own_group(status.st_gid)


def _check(path: Path, create: bool = False, may_be_sticky: bool = False) -> None:
    """Raise OSError if another user can change what this absolute path leads to.

    It goes from the root down, so no part that has passed can be swapped afterwards.
    """
    for part in (*reversed(path.parents), path):
        if create and not os.path.lexists(part):
            part.mkdir(0o755, exist_ok=True)
        status, is_above = part.lstat(), may_be_sticky or part != path
        if status.st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{part} belongs to another user")
        if stat.S_ISLNK(status.st_mode):
            part.stat()  # fails on a loop of links
            _check(part.parent / part.readlink(), may_be_sticky=is_above)
        elif is_above and status.st_mode & stat.S_ISVTX:
            continue  # as in /tmp, where others can add entries but not replace ours
        elif _others_can_write(part, status):
            raise PermissionError(f"others can write to {part}")


def _prepare(folder: Path) -> None:
    """Make the folder, or raise OSError if code can't be kept in it."""
    _check(folder, create=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is read-only")


def _chosen_folder() -> Path | None:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen, "nnlm").absolute() if chosen else None


def _folders() -> Iterator[Path]:
    """Where code may lie, best first. A chosen folder that can be written is the only one."""
    if chosen := _chosen_folder():
        yield chosen
        with suppress(OSError):
            _prepare(chosen)
            return
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    temporary = Path(os.environ.get("TMPDIR") or "/tmp", f"nnlm-cache-{os.geteuid()}")
    yield from filter(Path.is_absolute, (_BESIDE_PACKAGE, Path(own, "nnlm"), temporary))


def _writable_folders() -> Iterator[Path]:
    for folder in _folders():
        try:
            _prepare(folder)
        except OSError as error:
            if folder == _chosen_folder():
                log_once(logging.WARNING, f"compiled code is not kept in NUMBA_CACHE_DIR: {error}")
        else:
            yield folder


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            _check(folder)  # alone too, since in a sticky one others could add links to our files
            _check(folder / name)
            stored = (folder / name).read_bytes()
            checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if _checksum(name, code) == checksum:
                return code
    return None


def write(name: str, code: bytes) -> None:
    for folder in _writable_folders():
        with suppress(InputError, RunError, OSError):
            (folder / name).unlink(missing_ok=True)  # a refused entry must not pass on its owner and mode
            with atomic_path(folder / name) as temporary:
                temporary.touch(0o644)
                temporary.write_bytes(_checksum(name, code) + code)
            return
    log_once(
        logging.WARNING,
        "compiled code cannot be cached, which slows each start; "
        "set NUMBA_CACHE_DIR to a folder that only you can change",
    )


@contextmanager
def turn_to_compile(is_done: Callable[[], bool]) -> Iterator[None]:
    """Wait until no other job compiles for this cache, or until `is_done`, and keep the others waiting.

    The lock only saves work, so without one the block runs at once.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if (folder := next(_writable_folders(), None)) and folder not in _stuck:
                lock = os.open(folder / "compiling.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, lock)
                _wait_for(lock, folder, is_done)
        yield


def _wait_for(lock: int, folder: Path, is_done: Callable[[], bool]) -> None:
    global _yielding
    # Jobs that start together miss the same code again and again. Each time, the first one should make it.
    earliest = time.monotonic() + (_HEAD_START_SECONDS if _yielding else 0)
    changed, since = folder.stat().st_mtime_ns, time.monotonic()
    while not is_done():
        if time.monotonic() >= earliest:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _yielding = True
                log_once(logging.INFO, "waiting for another job that compiles CPU kernels")
            else:
                _yielding = _yielding and is_done()
                return
        if changed != (latest := folder.stat().st_mtime_ns):
            changed, since = latest, time.monotonic()
        elif time.monotonic() - since > _PATIENCE_SECONDS:  # that job is suspended, or hangs
            _stuck.add(folder)
            return
        time.sleep(_POLL_SECONDS)


@functools.cache
def log_once(level: int, message: str) -> None:
    log.log(level, "%s", message)
