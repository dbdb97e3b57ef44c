"""The processes that compile. Each runs `_serve`, and answers a `Function` with its object code."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import final

from nnlm.errors import RunError

_IDLE_SECONDS = 15  # then a worker gives its memory back


@final
class _Worker:
    def __init__(self) -> None:
        settings = {
            "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
            "NUMBA_OPT": "0",  # `codegen` optimizes once, after everything is inlined
            "NUMBA_DISABLE_JIT": "0",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings,
            cwd="/",  # the program's own folder may be removed meanwhile, and Numba needs one
            start_new_session=True,  # Ctrl-C is for the program. A worker ends when its input does
        )
        self.timer: threading.Timer | None = None

    def compile(self, job: object) -> bytes:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), json.dumps(job).encode() + b"\n")
        if not (line := process.stdout.readline()).endswith(b"\n"):
            raise RunError(f"the compiler's process ended with status {process.wait()}; is memory short?")
        answer = json.loads(line)
        if "error" in answer:
            raise RuntimeError(f"cannot compile {job}:\n{answer['error']}")
        return bytes.fromhex(answer["code"])

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


_idle: list[_Worker] = []  # `pop` and `remove` are atomic, so a worker has one user
os.register_at_fork(after_in_child=_idle.clear)


def _retire(worker: _Worker) -> None:
    with suppress(ValueError):
        _idle.remove(worker)
        worker.stop()


def _compile(job: object) -> bytes:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    if worker.timer:
        worker.timer.cancel()
    try:
        code = worker.compile(job)
    except BaseException:
        worker.stop()
        raise
    worker.timer = threading.Timer(_IDLE_SECONDS, _retire, [worker])
    worker.timer.daemon = True
    worker.timer.start()
    _idle.append(worker)
    return code


def compile_all(jobs: Sequence[object], processes: int) -> Iterator[bytes]:
    """Each job's object code, in order."""
    with ThreadPoolExecutor(processes) as pool:
        yield from pool.map(_compile, jobs)


def _serve() -> None:
    """A worker's own side: questions and answers are lines of JSON."""
    # A scheduler warns every process of a job. The program saves and stops, and may need a kernel for that.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(200_000)  # Numba makes objects by the million, and collecting them often is slow
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints is no answer
    for line in sys.stdin:
        try:
            from nnlm.compiler.codegen import object_code

            answer = {"code": object_code(*json.loads(line)).hex()}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # taking LLVM down takes long


if __name__ == "__main__":
    _serve()
