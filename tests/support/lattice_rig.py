"""Random lattices, written in each format by code of the tests' own, and searched by listing all paths."""

import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

WORDS = ["<eps>", "a", "b", "c", "é", "zebra"]  # the tiny model does not know the last
IDS = {word: 2 * number for number, word in enumerate(WORDS)}  # with gaps


class Arc(NamedTuple):
    """A final weight has no target."""

    source: int
    target: int | None
    word: str
    graph: float
    acoustic: float
    alignment: tuple


class Route(NamedTuple):
    words: tuple
    graph: float
    acoustic: float
    alignment: tuple


def random_lattice(random, states, words=WORDS):
    """The first arc leaves the start. States are numbered in no order, and two are on no whole path."""

    def arc(source, target):
        word = "<eps>" if target is None else str(random.choice(words))
        costs = (random.integers(low, 4096) / 1024 for low in (0, -4096))  # exact in float32
        alignment = tuple(random.integers(1, 300, random.integers(3)).tolist())
        return Arc(
            name[source], None if target is None else name[target], word, *map(float, costs), alignment
        )

    name, last = random.permutation(states + 2).tolist(), states - 1
    arcs = [
        arc(source, min(last, source + step))
        for source in range(last)
        for step in [1, *random.integers(1, 3, random.integers(1, 3))]
    ]
    return [*arcs, arc(last, None), arc(last - 1, None), arc(0, states), arc(states + 1, last)]


def random_lattices(count, states, seed=0, **options):
    random = np.random.default_rng(seed)
    return {f"u{number:03}": random_lattice(random, states, **options) for number in range(count)}


def routes(arcs, state=None):
    for arc in arcs:
        if arc.source == (arcs[0].source if state is None else state):
            for rest in [Route((), 0, 0, ())] if arc.target is None else routes(arcs, arc.target):
                yield Route(
                    (arc.word,) * (arc.word != "<eps>") + rest.words,
                    arc.graph + rest.graph,
                    arc.acoustic + rest.acoustic,
                    arc.alignment + rest.alignment,
                )


def write_words(path="words.txt"):
    Path(path).write_text("".join(f"{word} {number}\n" for word, number in IDS.items()), "utf-8")


def one_transition_each(arcs):
    """The same paths, as a lattice that is not compact has them."""
    result, spare = [], max(max(arc.source, arc.target or 0) for arc in arcs) + 1 if arcs else 0
    for arc in arcs:
        chain = [arc.source, *range(spare, spare + len(arc.alignment)), arc.target]
        spare += len(arc.alignment)
        for place, transition in enumerate(arc.alignment):
            result.append(Arc(*chain[place : place + 2], "<eps>", 0, 0, (transition,)))
        result.append(arc._replace(source=chain[-2], alignment=()))
    return result


def kaldi_text(lattices, compact=True):
    lines = []
    for key, arcs in lattices.items():
        lines.append(f"{key} ")
        for arc in arcs if compact else one_transition_each(arcs):
            string = "_".join(map(str, arc.alignment))
            labels = [IDS[arc.word]] if compact else [string or 0, IDS[arc.word]]
            fields = [arc.source] if arc.target is None else [arc.source, arc.target, *labels]
            if arc.graph or arc.acoustic or (compact and string):
                fields.append(f"{arc.graph},{arc.acoustic}" + (f",{string}" if compact else ""))
            lines.append("\t".join(map(str, fields)))
        lines.append("")
    return "".join(f"{line}\n" for line in lines).encode()


def kaldi_binary(lattices, compact=True, real="f"):
    def weight(graph, acoustic, alignment):
        string = struct.pack(f"<{len(alignment) + 1}i", len(alignment), *alignment)
        return struct.pack(f"<2{real}", graph, acoustic) + (string if compact else b"")

    size = struct.calcsize(real)
    content, arc_type = b"", (f"compactlattice{size}4" if compact else f"lattice{size}").encode()
    for key, arcs in lattices.items():
        arcs = arcs if compact else one_transition_each(arcs)
        states = max(max(arc.source, arc.target or 0) for arc in arcs) + 1 if arcs else 0
        content += (
            f"{key} ".encode() + struct.pack("<ii6si", 2125659606, 6, b"vector", len(arc_type)) + arc_type
        )
        content += struct.pack("<iiQqqq", 2, 0, 3, arcs[0].source if arcs else -1, states, 0)
        for state in range(states):
            finals = [arc[3:] for arc in arcs if arc.source == state and arc.target is None]
            leaving = [arc for arc in arcs if arc.source == state and arc.target is not None]
            content += weight(*(*finals, (math.inf, math.inf, ()))[0]) + struct.pack("<q", len(leaving))
            for arc in leaving:
                labels = IDS[arc.word] if compact else sum(arc.alignment), IDS[arc.word]
                content += struct.pack("<ii", *labels) + weight(*arc[3:]) + struct.pack("<i", arc.target)
    return content


def read_kaldi_text(text, ids=IDS):
    """Of compact lattices."""
    lattices, words = {}, {number: word for word, number in ids.items()}
    for block in filter(None, text.split("\n\n")):
        key, *lines = block.split("\n")
        lattices[key.strip()] = arcs = []
        for *numbers, weight in map(str.split, lines):
            source, target, word = (*map(int, numbers), None, 0)[:3]
            graph, acoustic, string = weight.split(",")
            alignment = tuple(map(int, string.replace("_", " ").split()))
            arcs.append(Arc(source, target, words[word], float(graph), float(acoustic), alignment))
    return lattices


def slf(arcs, on_nodes=False, base=None, long_names=False):
    """With words on nodes, each arc gets a node of its own, and the states are null nodes."""

    def score(cost):
        return math.exp(-cost) if base == 0 else -cost / math.log(base or math.e)

    end = max(max(arc.source, arc.target or 0) for arc in arcs) + 1
    nodes, links = ["W=!NULL" if on_nodes else ""] * (end + 1), []
    for arc in arcs:
        word, target = f"W={arc.word.replace('<eps>', '!NULL')}", end if arc.target is None else arc.target
        scores = f"a={score(arc.acoustic)} l={score(arc.graph)}"
        if on_nodes:
            links += [f"S={arc.source} E={len(nodes)} {scores}", f"E={target} S={len(nodes)}"]
            nodes.append(word)
        else:
            links.append(f"S={arc.source} E={target} {word} {scores}")
    lines = [
        "VERSION=1.0",
        "# a comment",
        f"start={arcs[0].source} end={end}",
        f" N={len(nodes)} L={len(links)}",
    ]
    lines += [] if base is None else [f"base={base}"]
    lines += [f"I={number} {node}" for number, node in enumerate(nodes)][::-1]
    text = "\n".join([*lines, *(f"J={number} {link}" for number, link in enumerate(links)), ""])
    for name in ("NODES", "LINKS", "START", "END", "WORD", "acoustic", "language") if long_names else ():
        text = text.replace(f" {name[0]}=", f"\t{name}=")
    return text


def write_slf(folder, lattices, suffix=".slf", **options):
    Path(folder).mkdir()
    for key, arcs in lattices.items():
        Path(folder, key + suffix).write_text(slf(arcs, **options), "utf-8")
