"""List each lattice's 100 best sentences, to compare rescoring those with rescoring the lattice.

Usage: make_lists.py LATTICE_FOLDER LIST_FOLDER
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from nnlm.formats.lattice import FINAL, Lattice
from nnlm.formats.lattice_files import read_lattices
from nnlm.search.lattice.expansion import Limits, expand
from nnlm.search.lattice.paths import ordered

HYPOTHESES = 100
NEVER = 10**6


def best_sentences(lattice: Lattice, scale: float) -> list[tuple[str, float, float]]:
    """With their scaled acoustic and graph costs. Without merging, the search finds sentences best first."""
    cost, spoken = scale * lattice.arcs.acoustic + lattice.arcs.graph, np.arange(len(lattice.words)) > 0
    for histories in (25, 50, 100, 200, 400):
        found = expand(lattice, cost, spoken, Limits(histories, NEVER))
        if np.count_nonzero(found.labels == len(lattice.words)) >= HYPOTHESES or not found.bounded:
            break

    # The best path into each state, and into each whole sentence: its total, words and graph cost.
    best: dict[int | str, tuple[float, str, float]] = {0: (0.0, "", 0.0)}
    for source, target, label, graph, acoustic, _ in zip(
        *map(np.ndarray.tolist, found.lattice.arcs), strict=True
    ):
        total, words, language = best[source]
        words = f"{words} {lattice.words[label]}" if label else words
        path = total + scale * acoustic + graph, words, language + graph
        end = words if target == FINAL else target
        best[end] = min(best.get(end, path), path)
    sentences = sorted(path for end, path in best.items() if isinstance(end, str))[:HYPOTHESES]
    return [(words.strip(), total - language, language) for total, words, language in sentences]


def main(lattices: Path, lists: Path) -> None:
    rows = [
        (f"{lattice.key}-{rank}", *sentence)
        for lattice in map(ordered, read_lattices(lattices, None))
        for rank, sentence in enumerate(best_sentences(lattice, lattice.acoustic_scale or 1.0), 1)
    ]
    lists.mkdir(parents=True, exist_ok=True)
    for column, name in enumerate(("text", "ac_cost", "lm_cost"), 1):
        (lists / name).write_text("".join(f"{row[0]} {row[column]}\n" for row in rows))
    shutil.copyfile(lattices / "ref", lists / "ref")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
