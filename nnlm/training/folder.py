"""The run folder: its lock, its log, and its small files."""

import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, final

import yaml

from nnlm.backend.ranks import JOINING
from nnlm.config.load import RUN_CONFIG_HEADER, written_by_train
from nnlm.config.run import Config
from nnlm.config.yaml_text import read_yaml
from nnlm.errors import InputError, RunError, option
from nnlm.files import atomic_write, remove_if_empty, remove_leftovers
from nnlm.formats.tensorboard import event_files

_log_file = ContextVar[logging.Handler | None]("file", default=None)  # each thread has its own run's
FAILED = "failed: "  # begins the last line in the log of a run that has failed
_MARK_PREFIX = ".srun-"
_WAIT_SECONDS = 5.0  # srun's tasks start together, but not all load Python equally fast


@final
class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best.h5"
        self.last = path / "last.h5"
        self.interim = path / ".interim.h5"  # the weights of the latest scheduled save, to recover from
        self.data = path / "data"
        self.test = path / "test.json"
        self.log = path / "train.log"
        self.config = path / "config.yaml"
        self._metrics = path / "metrics.jsonl"

    @contextmanager
    def locked(self, has_ranks: bool = False) -> Iterator[None]:
        """Keep other trainers out. Folders made here are removed again if nothing was put in them."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"the output {self.path} is a file; give a folder")
        with ExitStack() as stack:
            for folder in reversed([self.data, self.path, *self.path.parents]):
                if not folder.exists():
                    stack.callback(remove_if_empty, folder)
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.path, os.O_RDONLY)
            except OSError as error:
                raise RunError(f"cannot make the run folder {self.path}: {error.strerror}") from None
            stack.callback(os.close, descriptor)
            if not has_ranks:
                stack.enter_context(_alone_among_tasks(self.path))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another nnlm is training in {self.path}; wait, or give another {option('output')}"
                ) from None
            except OSError:
                pass  # a file system without locks
            remove_leftovers(self.path)
            remove_leftovers(self.data)
            yield

    def is_locked(self) -> bool:
        """Whether a trainer has the folder, as far as the file system can tell."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(descriptor)
        return False

    def failure(self) -> str | None:
        """Return the error that the log ends with, if it does."""
        text = self.log.read_text("utf-8", "replace") if self.log.exists() else ""
        *_, last = "", *re.findall(r"^[\d-]{10} [\d:]{8} (.*)", text, re.MULTILINE)
        return last.removeprefix(FAILED) if last.startswith(FAILED) else None

    def check_unused(self, source: Path | None) -> None:
        """A new run must not replace files that the user wrote."""
        foreign = []
        if self._has_users_config() and not (source and self.config.samefile(source)):
            foreign.append(self.config)
        if not self.log.exists() and not written_by_train(self.config):
            foreign += [path for path in (self.test, self._metrics) if path.exists() and path.stat().st_size]
        if foreign:
            raise not_own_file(foreign[0])

    def check_inputs(self, inputs: Mapping[str, Path]) -> None:
        """Refuse a run that would replace one of its inputs. `Datasets` guards the files in `data`."""
        for written in self.best, self.last, self.log, self.test, self._metrics, *event_files(self.path):
            refuse_to_replace(written, inputs)

    def _has_users_config(self) -> bool:
        return self.config.exists() and not written_by_train(self.config)

    def begin(self, config: Config, validations: int) -> None:
        """Make the small files match a run that goes on after so many validations."""
        self.test.unlink(missing_ok=True)
        if not self._has_users_config():
            self._write_config(config)
        self.write_metrics(keep=validations)

    def _write_config(self, config: Config) -> None:
        plain = config.plain()
        for layers in (plain["model"]["layers"], *plain["model"]["blocks"].values()):
            layers[:] = map(_without_unset, layers)
        with suppress(OSError, InputError):
            if read_yaml(self.config).data == plain:
                return  # which keeps the comments of a user who has edited it
        text = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)
        write_text(self.config, RUN_CONFIG_HEADER + text)

    def write_metrics(self, keep: int, *more: dict[str, Any]) -> None:
        """Lines past `keep` are from steps that a killed run made after its last checkpoint."""
        lines = (
            self._metrics.read_text("utf-8", "replace").splitlines()[:keep] if self._metrics.exists() else []
        )
        write_text(self._metrics, "".join(f"{line}\n" for line in [*lines, *map(json.dumps, more)]))


def refuse_to_replace(written: Path, inputs: Mapping[str, Path]) -> None:
    """`inputs` are the files that the run reads, by their keys in the config."""
    for key, path in inputs.items():
        if written.exists() and path.exists() and written.samefile(path):
            raise InputError(f"{key}: {written} would be replaced; give another {option('output')}")


def not_own_file(path: Path) -> InputError:
    return InputError(f"{path} is not a run's own, and would be replaced; give another {option('output')}")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def _without_unset(layer: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _without_unset(v) if isinstance(v, dict) else v for key, v in layer.items() if v is not None}
    return {key: kept[key] for key in ("name", "type", "block") if key in kept} | kept


@final
class RunLogger(logging.LoggerAdapter[logging.Logger]):
    """It also writes to the run's own file, whatever the program has set up for the logger "nnlm"."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if file := _log_file.get():
            file.handle(logging.makeLogRecord({"levelno": level, "msg": msg, "args": args}))
        self.logger.log(level, msg, *args, **kwargs)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Append what this thread's `RunLogger`s are given."""
    file = logging.FileHandler(path, encoding="utf-8", errors="surrogateescape")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    file.handleError = lambda record: None  # type: ignore[method-assign]  # a save will report a full disk
    outer = _log_file.set(file)
    try:
        yield
    finally:
        _log_file.reset(outer)
        with suppress(OSError):
            file.close()


@contextmanager
def _alone_among_tasks(folder: Path) -> Iterator[None]:
    """Refuse tasks of `srun` that share a folder, since they should have been MPI's ranks.

    Each leaves a mark there. The folder's lock would let one train on, and may not reach other machines.
    """
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if not tasks.isdecimal() or int(tasks) == 1:
        yield
        return
    job, restart, step, task = (
        os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID", "PROCID")
    )
    fellows = f"{_MARK_PREFIX}{job}.{restart}.{step}."
    own = folder / f"{fellows}{task}"
    try:
        own.touch()
    except OSError as error:
        raise RunError(f"cannot write in the run folder {folder}: {error.strerror}") from None
    try:
        deadline, shared = time.monotonic() + _WAIT_SECONDS, False
        while time.monotonic() < deadline:  # to the end, so that a later task finds this one's mark
            shared = shared or any(mark != own for mark in folder.glob(f"{fellows}*"))
            time.sleep(0.05)
        if shared:
            raise InputError(
                f"srun started {tasks} tasks that MPI has not joined, and several would train in {folder}. "
                f"To train one model, {JOINING}. To train one each, give each its own {option('output')}"
            )
        for mark in folder.glob(f"{_MARK_PREFIX}*"):
            if not mark.name.startswith(fellows):  # of a job that was killed
                mark.unlink(missing_ok=True)
        yield
    finally:
        own.unlink(missing_ok=True)
