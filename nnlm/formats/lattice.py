"""Word lattices, and Kaldi's archives of them. All four kinds are read: compact or not, binary or text."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from nnlm.errors import InputError, option
from nnlm.files import READ_ERRORS
from nnlm.formats.ark import ArchiveWriter, Destination, open_archive, read_exactly, read_key
from nnlm.formats.kaldi_tables import read_table
from nnlm.formats.problems import BadUtterance
from nnlm.outputs import check_suffix, is_stream, open_output

FINAL = -1  # the target of an arc that stands for a state's final weight. Such an arc has no word
NO_WORD = 0

FST_MARK = b"\xd6\xfd\xb2\x7e"
_HEADER = struct.Struct("<iiQqqq")  # version, flags, properties, start, states, arcs
_VERSION, _SYMBOL_TABLES, _EXPANDED_AND_MUTABLE = 2, 3, 3
# Whether each type of arc is compact, and the type of its costs.
_ARC_TYPES = {
    b"compactlattice44": (True, "f"),
    b"compactlattice84": (True, "d"),
    b"lattice4": (False, "f"),
    b"lattice8": (False, "d"),
}
_LONGEST_TYPE = 100
_FRAME = struct.pack("<i", 1)  # the transition id that stands for each frame of an SLF link
_MOST_FRAMES, _MOST_FRAMES_AN_ARC = 10**6, 1000  # a written lattice may exceed only one of these

_Row: TypeAlias = tuple[int, int, int, float, float, bytes]  # an arc, with Kaldi's word id as its label


class Arcs(NamedTuple):
    """An entry for each arc. Costs are negated natural logs."""

    source: NDArray[np.int64]
    target: NDArray[np.int64]
    label: NDArray[np.int64]  # its place in the lattice's words
    graph: NDArray[np.float64]  # the first pass's language model, and whatever else is not acoustic
    acoustic: NDArray[np.float64]  # unscaled
    # The bytes of its transition ids, which are little-endian int32. For SLF, its number of frames.
    alignment: NDArray[np.object_] | NDArray[np.int64]

    @classmethod
    def of(cls, rows: Sequence[_Row]) -> "Arcs":
        columns = zip(*rows, strict=True) if rows else [()] * len(cls._fields)
        types = np.int64, np.int64, np.int64, np.float64, np.float64, object
        return Arcs(*map(np.array, columns, types))

    def rows(self) -> list[_Row]:
        return list(zip(*(column.tolist() for column in self), strict=True))

    def take(self, chosen: NDArray[Any]) -> "Arcs":
        return Arcs(*[np.asarray(column)[chosen] for column in self])


class Lattice(NamedTuple):
    key: str
    where: str  # for messages
    start: int
    arcs: Arcs
    words: list[str]  # the first is "", for NO_WORD
    acoustic_scale: float | None = None  # the first pass's, if the format tells


def read_words(path: Path) -> dict[int, str]:
    """Read a symbol table, whose ids may have gaps."""
    words: dict[int, str] = {}
    for word, number, where in read_table(path):
        if not (number.isascii() and number.isdigit() and len(number) < 11 and int(number) < 2**31):
            raise InputError(f"{where} is not 'word id'; give the words.txt of the decoding graph")
        if (first := words.setdefault(int(number), word)) != word:
            raise InputError(f"{where}: {word!r:.100} has the same id as {first!r:.100}; renumber one")
    return words


def read_archive(file: IO[bytes], name: str, words: Mapping[int, str]) -> Iterator[Lattice]:
    where = name
    try:
        while (found := read_key(file)) is not None:
            key, ending = found
            yield read_lattice(file, key, name, words, ending)
            where = f"{name}, after '{key}'"
    except (BadUtterance, *READ_ERRORS) as error:
        raise _unreadable(where, error) from None


def read_lattice(
    file: IO[bytes], key: str, name: str, words: Mapping[int, str], ending: bytes = b" "
) -> Lattice:
    """Read one lattice, starting just after its key. `ending` is the byte that ended the key."""
    where = f"{name}, lattice {key!r:.100}"
    try:
        first = ending if ending == b"\n" else read_exactly(file, 1)
        if first == b"\0" and read_exactly(file, 1) == b"B":
            first = read_exactly(file, 1)
        if first == FST_MARK[:1] and read_exactly(file, 3) == FST_MARK[1:]:
            start, rows = _read_binary(file)
        else:
            _end_key_line(file, ending, first, where)
            start, rows = _read_text(file)
        arcs = Arcs.of(rows)
    except (BadUtterance, *READ_ERRORS) as error:
        raise _unreadable(where, error) from None
    ids, labels = np.unique(np.append(NO_WORD, arcs.label), return_inverse=True)
    if missing := [number for number in ids.tolist() if number and number not in words]:
        raise InputError(
            f"{where}: word {missing[0]} is not in {option('words')}; give the decoding graph's words.txt"
        )
    spellings = ["", *(words[number] for number in ids[1:].tolist())]
    return Lattice(key, where, start, arcs._replace(label=labels[1:]), spellings)


def _end_key_line(file: IO[bytes], ending: bytes, first: bytes, where: str) -> None:
    """In text, a key stands alone on its line. `ending` and `first` are the two bytes after it."""
    rest = ending + first
    if first.isspace() and first != b"\n":
        rest += file.readline()
    if rest.lstrip(b" \t").startswith(b"\r") and rest.strip():
        raise InputError(f"{where}: its lines end in CR alone; convert them, as with tr '\\r' '\\n'")
    if rest.strip():
        raise BadUtterance("no lattice follows the key")


def _unreadable(where: str, error: Exception) -> InputError:
    cause = "truncated: the file ends too early" if isinstance(error, EOFError) else error
    return InputError(f"{where}: {cause}; give a whole archive of Kaldi lattices")


def _read_binary(file: IO[bytes]) -> tuple[int, list[_Row]]:
    """Read OpenFst's vector format: each state's final weight, and then its arcs."""

    def count(layout: str, most: float = math.inf) -> int:
        (value,) = struct.unpack(layout, read_exactly(file, struct.calcsize(layout)))
        if not 0 <= value <= most:
            raise BadUtterance(f"damaged: a size is given as {value}")
        return int(value)

    fst_type, arc_type = (read_exactly(file, count("<i", _LONGEST_TYPE)) for _ in range(2))
    _, flags, _, start, states, _ = _HEADER.unpack(read_exactly(file, _HEADER.size))
    if fst_type != b"vector" or arc_type not in _ARC_TYPES or flags & _SYMBOL_TABLES:
        raise BadUtterance(f"it is an FST with arcs of type {arc_type.decode('latin-1')!r}, not a lattice")
    if not -1 <= start < states:
        raise BadUtterance(f"damaged: it starts at state {start} of {states}")
    is_compact, real = _ARC_TYPES[arc_type]
    costs, arc = struct.Struct(f"<2{real}"), struct.Struct(f"<2i2{real}i")

    rows: list[_Row] = []
    for state in range(states):
        graph, acoustic = costs.unpack(read_exactly(file, costs.size))
        alignment = read_exactly(file, 4 * count("<i")) if is_compact else b""
        if graph != math.inf:
            rows.append((state, FINAL, NO_WORD, graph, acoustic, alignment))
        for _ in range(count("<q")):
            transition, word, graph, acoustic, last = arc.unpack(read_exactly(file, arc.size))
            if is_compact and last >= 0:  # the alignment's length, and the target comes after it
                alignment, last = read_exactly(file, 4 * last), count("<i")
            else:
                alignment = struct.pack("<i", transition) if transition else b""
            if not 0 <= last < states:
                raise BadUtterance(f"damaged: an arc leads to state {last} of {states}")
            rows.append((state, last, word, graph, acoustic, alignment))
    return start, rows


def _read_text(file: IO[bytes]) -> tuple[int, list[_Row]]:
    """Read a line for each arc or final state, the start's first, and then a blank line."""
    rows: list[_Row] = []
    while fields := (line := file.readline()).split():
        if not line.endswith(b"\n"):
            raise BadUtterance("truncated, or its last line lacks a line end")
        try:
            rows.append(_text_row(fields))
        except (ValueError, struct.error):
            shown = b" ".join(line.split()).decode(errors="replace")
            raise BadUtterance(
                f"{shown!r:.80} is neither 'from to word-id costs' nor 'state costs'"
            ) from None
    # A file that was typed may lack the last blank line, but not the lines of a state.
    if not line and not (rows and {row[1] for row in rows} <= {FINAL, *(row[0] for row in rows)}):
        raise BadUtterance("truncated: the file ends too early")
    return rows[0][0] if rows else 0, rows


def _text_row(fields: list[bytes]) -> _Row:
    graph, acoustic, *string = fields.pop().split(b",") if b"," in fields[-1] else (b"0", b"0")
    transitions = [int(each) for each in string[0].split(b"_") if each] if string else []
    numbers = list(map(int, fields))
    if len(string) > 1 or not all(0 <= number < 2**31 for number in numbers):
        raise ValueError
    match numbers:
        case [source]:
            target, word = FINAL, NO_WORD
        case [source, target, word]:
            pass
        case [source, target, transition, word] if not string:
            transitions = [transition] if transition else []
        case _:
            raise ValueError
    alignment = struct.pack(f"<{len(transitions)}i", *transitions)
    return source, target, word, float(graph), float(acoustic), alignment


@final
class LatticeWriter:
    """Writes compact lattices. Without `words`, it numbers the words as they come."""

    def __init__(self, archive: ArchiveWriter, words: Mapping[int, str] | None) -> None:
        self._archive, self._numbers_words = archive, words is None
        self.ids = {word: number for number, word in (words or {0: "<eps>"}).items()}

    def write(self, lattice: Lattice) -> None:
        """Its states are numbered from 0, the start, and its arcs are sorted by source."""
        ids = np.zeros(len(lattice.words), np.int64)
        for label in np.setdiff1d(lattice.arcs.label, NO_WORD).tolist():
            word = lattice.words[label]
            if word not in self.ids and not self._numbers_words:
                raise InputError(f"{lattice.where}: {word!r:.100} is not in {option('words')}; add it there")
            ids[label] = self.ids.setdefault(word, len(self.ids))
        arcs = lattice.arcs._replace(label=ids[lattice.arcs.label], alignment=_alignments(lattice))
        self._archive.write_key(lattice.key)
        self._archive.file.writelines(_text(arcs) if self._archive.destination.text else _binary(arcs))


def _alignments(lattice: Lattice) -> NDArray[np.object_]:
    """Return each arc's transition ids. They take four bytes a frame, so absurd times would fill the disk."""
    given = lattice.arcs.alignment
    has_ids = given.dtype == object
    frames = np.fromiter(map(len, given), np.int64) // len(_FRAME) if has_ids else given
    if frames.sum(dtype=float) > max(_MOST_FRAMES, _MOST_FRAMES_AN_ARC * len(frames)):
        raise InputError(
            f"{lattice.where}: its arcs last {frames.mean():,.0f} frames on average, "
            f"and {option('write_lattices')} "
            f"takes {_MOST_FRAMES_AN_ARC:,}; check that its times are in seconds, or set its tscale="
        )
    if has_ids:
        return np.asarray(given, object)
    lengths, places = np.unique(frames, return_inverse=True)
    return np.array([_FRAME * length for length in lengths.tolist()], object)[places]


def _text(arcs: Arcs) -> Iterator[bytes]:
    yield b"\n"
    for source, target, word, graph, acoustic, alignment in arcs.rows():
        head = f"{source}" if target == FINAL else f"{source}\t{target}\t{word}"
        transitions = "_".join(map(str, memoryview(alignment).cast("i")))
        yield f"{head}\t{graph:.8g},{acoustic:.8g},{transitions}\n".encode()
    yield b"\n"


def _binary(arcs: Arcs) -> Iterator[bytes]:
    rows = arcs.rows()
    states = rows[-1][0] + 1 if rows else 0
    yield FST_MARK
    for name in b"vector", b"compactlattice44":
        yield struct.pack("<i", len(name)) + name
    yield _HEADER.pack(_VERSION, 0, _EXPANDED_AND_MUTABLE, 0 if rows else -1, states, 0)
    for first, stop in pairwise(np.searchsorted(arcs.source, np.arange(states + 1)).tolist()):
        final_weight, leaving = struct.pack("<ffi", math.inf, math.inf, 0), []
        for _, target, word, graph, acoustic, alignment in rows[first:stop]:
            weight = struct.pack("<ffi", graph, acoustic, len(alignment) // 4) + alignment
            if target == FINAL:
                final_weight = weight
            else:
                leaving.append(struct.pack("<ii", word, word) + weight + struct.pack("<i", target))
        yield final_weight + struct.pack("<q", len(leaving))
        yield from leaving


@contextmanager
def open_lattices(destination: Destination, words: Mapping[int, str] | None) -> Iterator[LatticeWriter]:
    """Without `words`, a table of the words that were written goes beside the archive."""
    if not destination.is_table:  # a specifier means what it does to Kaldi, whatever the name
        check_suffix(destination.path, "Kaldi's lattices in binary", ".ark")
    if words is None and is_stream(destination.path):
        raise InputError(
            "Kaldi's lattices hold word ids, and a stream has no place for their table; "
            f"give {option('words')}"
        )
    symbols = nullcontext() if words else open_output(Path(f"{destination.path}.words.txt"))
    with symbols as table, open_archive(destination) as archive:
        writer = LatticeWriter(archive, words)
        yield writer
        if table:
            table.writelines(f"{word} {number}\n".encode() for word, number in writer.ids.items())
