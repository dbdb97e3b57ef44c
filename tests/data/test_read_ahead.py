import itertools
import threading

import pytest

from nnlm.data.batching.chunker import SLABS_AHEAD, Position, ReadAhead
from nnlm.errors import InputError

PATIENCE = 60  # seconds, which only a failing test waits out


class Positions:
    """Each chunk is its own position. Epoch n has 3 + n of them, in slabs of two."""

    def __init__(self, before_slab=lambda position: None):
        self.before_slab = before_slab
        self.built = []

    def count(self, epoch):
        return 3 + epoch

    def slabs(self, epoch, start=0):
        for first in range(start, self.count(epoch), 2):
            self.before_slab((epoch, first))
            self.built.append((epoch, first))
            yield [(epoch, chunk) for chunk in range(first, min(first + 2, self.count(epoch)))]


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nnlm-reader")]


def test_reading_goes_on_from_any_position_to_the_last_epoch():
    everything = [(epoch, chunk) for epoch in range(3) for chunk in range(3 + epoch)]
    for index, start in enumerate(everything):
        source = Positions()
        with ReadAhead(source, Position(*start), epochs=3) as chunks:
            for position in everything[index:]:
                assert chunks.chunks_in_epoch() == 3 + position[0]
                assert next(chunks) == position
            assert list(chunks) == []
        assert source.built[0] == start
        assert source.built[-1][0] == 2


def test_it_reads_into_the_next_epoch_unasked_but_only_so_far():
    reached = threading.Event()
    source = Positions(lambda position: position == (1, 0) and reached.set())
    with ReadAhead(source, Position()) as chunks:
        assert next(chunks) == (0, 0)
        assert reached.wait(PATIENCE)
        chunks._thread.submit(int).result()  # it has done all that it meant to
        assert len(source.built) == 1 + SLABS_AHEAD
    assert not readers()


def test_an_error_comes_when_its_slab_is_reached_and_not_before():
    failed = threading.Event()

    def fail(position):
        if position == (1, 0):
            failed.set()
            raise InputError("c.h5 is damaged")

    with ReadAhead(Positions(fail), Position()) as chunks:
        assert next(chunks) == (0, 0)
        assert failed.wait(PATIENCE)
        assert list(itertools.islice(chunks, 2)) == [(0, 1), (0, 2)]
        with pytest.raises(InputError, match=r"^c\.h5 is damaged$"):
            next(chunks)


def test_a_failing_step_waits_for_the_slab_being_read():
    begun, go_on = threading.Event(), threading.Event()
    source = Positions(lambda position: (begun.set(), go_on.wait(PATIENCE)))
    with pytest.raises(KeyboardInterrupt), ReadAhead(source, Position()):
        assert begun.wait(PATIENCE)
        threading.Timer(0.05, go_on.set).start()
        raise KeyboardInterrupt
    assert source.built[0] == (0, 0)
    assert not readers()
