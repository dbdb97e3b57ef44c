"""Turn --device and --threads into a device."""

import logging
import re

from nnlm.backend.device import Device
from nnlm.errors import InputError

log = logging.getLogger(__name__)


def open_device(name: str = "auto", threads: int | None = None) -> Device:
    """`auto` takes a working GPU if there is one; `cuda` is an error without one."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name.lower())
    if not match:
        raise InputError(f"--device {name}: choose from auto, cpu, cuda or cuda:N")
    device: Device | None = None
    if match[0] != "cpu":
        from nnlm.backend.cuda import open_cuda

        try:
            device = open_cuda(int(match[1] or 0))
        except InputError as error:
            if match[0] != "auto":
                raise
            log.debug("no GPU: %s", error)
    if device is None:
        from nnlm.backend.cpu.device import CpuDevice

        device = CpuDevice(threads)
    log.info("device: %s", device.description)
    return device
