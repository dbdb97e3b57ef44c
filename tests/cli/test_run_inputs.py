"""Where a run's inputs may come from, and that it replaces none of them."""

import os
from contextlib import contextmanager
from pathlib import Path

from runs import bits, refusal, train, train_arguments


@contextmanager
def piped(name):
    """As the shell's <(cat name)."""
    reader, writer = os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(Path(name).read_bytes())
    with os.fdopen(reader):
        yield f"/dev/fd/{reader}"


def test_text_from_a_pipe_trains_and_resumes_like_a_file(trained):
    for epochs in (1, 2):
        with piped("train.txt") as text, piped("valid.txt") as valid:
            train(f"data.train={text}", f"data.valid={valid}", "output=piped", epochs=epochs)
    assert bits("piped/last.h5") == bits("run/last.h5")
    with piped("test.txt") as text:
        assert "has other content" in refusal(*train_arguments(f"data.train={text}", "output=piped"))


def test_a_prepared_corpus_that_is_also_an_input_is_not_replaced(trained):
    for name in ("best.h5", "last.h5"):
        Path("run", name).unlink()
    message = refusal(*train_arguments("data.valid=test.txt", "data.test=run/data/valid.h5"))
    assert "valid.h5 would be replaced" in message
