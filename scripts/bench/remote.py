"""Contestants in processes of their own, which take turns."""

import importlib
import multiprocessing
import os
import signal
import statistics
from concurrent.futures import ProcessPoolExecutor

NNLM, TORCH = "bench.contestants:Nnlm", "bench.torch_contestant:Torch"

_contestant = None


def _create(kind, *arguments):
    global _contestant
    module, name = kind.split(":")
    _contestant = getattr(importlib.import_module(module), name)(*arguments)


def _call(method, *arguments):
    return getattr(_contestant, method)(*arguments)


class Remote(ProcessPoolExecutor):
    """Calling it calls a method of the contestant, which sleeps in between.

    Its process ends when a call fails, or takes more than `patience` seconds.
    """

    def __init__(self, *arguments, patience=None):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._process, self._patience = self.submit(os.getpid).result(), patience
        self._answer(_create, *arguments)

    def __call__(self, method, *arguments):
        return self._answer(_call, method, *arguments)

    def _answer(self, *request):
        answer = self.submit(*request)
        try:
            return answer.result(self._patience)
        except Exception:
            if not answer.done():
                os.kill(self._process, signal.SIGKILL)
            self.shutdown()
            raise


def medians(rounds, turn):
    """The median of each of the figures that `turn` gives."""
    return [statistics.median(figures) for figures in zip(*(turn() for _ in range(rounds)), strict=True)]
