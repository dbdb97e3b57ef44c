import pytest
from runs import bits, nnlm, train, train_arguments


def test_profile_accounts_for_every_layer_and_changes_nothing():
    train("output=plain")
    table = nnlm(*train_arguments(), "--profile").stdout
    by_layer, by_operation = (
        [line.split() for line in part.splitlines()[1:]] for part in table.split("\n\n")[1:]
    )
    assert {row[0] for row in by_layer} == {
        "embedding1",
        "fsmn1.memory",
        "fsmn1.linear",
        "output",
        "(optimizer)",
    }
    assert sum(float(row[3][:-1]) for row in by_layer) == pytest.approx(100, abs=0.5)
    assert {row[0]: row[1] for row in by_operation}["gemm"] == "9"
    assert bits("run") == bits("plain")
