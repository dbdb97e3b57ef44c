from types import SimpleNamespace

import pytest
from runs import bits, nnlm, train, train_arguments

from nnlm.backend.cpu.device import CpuDevice
from nnlm.backend.device import unrolled

pytestmark = pytest.mark.usefixtures("project")

LAYERS = {"embedding1", "fsmn1.memory", "fsmn1.linear", "output", "(optimizer)"}


def profiled():
    """The heading, and for each table {name: (calls, milliseconds, percent)}."""
    heading, *tables = nnlm(*train_arguments(), "--profile").stdout.partition("\ntest ")[0].split("\n\n")
    rows = [map(str.split, table.splitlines()[1:]) for table in tables]
    return heading, *(
        {name: (int(calls), float(ms), float(share.removesuffix("%"))) for name, calls, ms, share in table}
        for table in rows
    )


def test_profile_lists_every_layer_and_changes_nothing():
    train("output=plain")
    heading, by_layer, by_operation = profiled()
    assert set(by_layer) == LAYERS
    assert by_operation["gemm"][0] + by_operation["gemm+"][0] == 9
    assert f"\n{sum(calls for calls, *_ in by_layer.values())} launches move " in heading
    assert bits("run") == bits("plain")


def test_time_goes_to_the_layer_and_operation_that_took_it(monkeypatch):
    """As on a GPU, the work takes its time only when it is waited for, and a first run takes much longer."""
    milliseconds = {("fsmn1.linear", "gemm"): 2, ("output", "gemm"): 5, ("(optimizer)", "plan_update"): 4}
    monkeypatch.setenv("NNLM_FUSION", "0")
    clock = SimpleNamespace(now=0.0, queued=0.0)
    real_compile, real_read = CpuDevice.compile, CpuDevice.read

    def compile_with_costs(device, calls):
        program, delays = real_compile(device, calls), iter([1000])
        cost = sum(milliseconds.get((call.label, call.kernel), 0) for call in unrolled(calls))

        def run():
            program()
            clock.queued += (cost + next(delays, 0)) / 1000

        return run

    def wait_and_read(device, source):
        clock.now += clock.queued
        clock.queued = 0.0
        return real_read(device, source)

    monkeypatch.setattr(CpuDevice, "compile", compile_with_costs)
    monkeypatch.setattr(CpuDevice, "read", wait_and_read)
    monkeypatch.setattr("nnlm.training.step.perf_counter", lambda: clock.now)
    heading, by_layer, by_operation = profiled()

    # A matrix takes three products a step. The linear layer has two matrices, and the output has one.
    assert ": 31.000 ms in " in heading
    for table, expected in (
        (by_layer, {"output": 15, "fsmn1.linear": 12, "(optimizer)": 4}),
        (by_operation, {"gemm": 27, "plan_update": 4}),
    ):
        assert list(table)[: len(expected)] == list(expected)
        for name, (_, taken, percent) in table.items():
            assert taken == expected.get(name, 0)
            assert percent == pytest.approx(100 * taken / 31, abs=0.05)
