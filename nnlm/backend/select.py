"""Opening the device that the user names."""

import importlib.util
import logging
import re
import shutil
from collections import Counter
from pathlib import Path

from nnlm.backend.device import Device
from nnlm.backend.ranks import Ranks
from nnlm.errors import InputError, option

log = logging.getLogger(__name__)

_DRIVER = Path("/dev/nvidiactl")


def _expects_gpu() -> bool:
    """Whether CuPy or NVIDIA's driver is there, so that the user would wonder why the CPU is taken."""
    return bool(_DRIVER.exists() or shutil.which("nvidia-smi") or importlib.util.find_spec("cupy"))


def open_device(name: str = "auto", threads: int | None = None, ranks: Ranks | None = None) -> Device:
    """`auto` takes a working GPU if every rank has one of its own; `cuda` is an error without one."""
    match, ranks = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name.lower()), ranks or Ranks()
    if not match:
        raise InputError(f"{option('device', name)}: choose from auto, cpu, cuda or cuda:N")
    gpu, why_not = None, ""
    if match[0] != "cpu":
        from nnlm.backend.cuda import open_cuda

        try:
            gpu = open_cuda(int(match[1] or 0) + ranks.rank_on_node, wrap=not match[1])
        except InputError as error:
            if match[0] != "auto":
                raise
            why_not = str(error) if _expects_gpu() else ""
    device: Device
    shared = ranks.count_on_node(gpu and gpu.driver.bus) > 1 and gpu is not None
    if shared and match[0] != "auto":
        raise InputError(
            f"{option('device', name)}: several ranks would share a GPU; start one rank for each"
        )
    if ranks.largest(shared or gpu is None) or gpu is None:
        from nnlm.backend.cpu.device import CpuDevice

        device = CpuDevice(threads, ranks)
        if gpu is not None:
            why_not = "not every rank has a working one of its own"
    else:
        device = gpu
        if ranks.size > 1:
            gpu.connect(ranks)
    log.info("device: %s%s", _describe(device, ranks), why_not and f"; no GPU is used: {why_not}")
    return device


def _describe(device: Device, ranks: Ranks) -> str:
    """Say what every rank has. All must call this together."""
    if ranks.size == 1:
        return device.description
    hosts, descriptions = zip(*ranks.from_all((ranks.host, device.description)), strict=True)
    kinds = [
        f"{description}, on each of {count} ranks" if count > 1 else f"{description}, on 1 rank"
        for description, count in Counter(descriptions).items()
    ]
    return "; ".join(kinds) + f"; {len(set(hosts))} hosts" * (len(set(hosts)) > 1)
