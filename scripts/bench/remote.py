"""Contestants in processes of their own, which take turns."""

import importlib
import multiprocessing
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
    """Calling it calls a method of the contestant, which sleeps in between."""

    def __init__(self, *arguments):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(_create, *arguments).result()

    def __call__(self, method, *arguments):
        return self.submit(_call, method, *arguments).result()


def medians(rounds, turn):
    """The median of each of the figures that `turn` gives."""
    return [statistics.median(figures) for figures in zip(*(turn() for _ in range(rounds)), strict=True)]
