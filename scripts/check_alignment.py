#!/usr/bin/env python3
"""CPU time and peak memory of `decode --ctm` and `align` on one long utterance.

FOLDER holds tokens.txt, test.npz and test.ref, as for `benchmark.py decoding`. Their utterances are joined
and repeated. `align` gets a model whose outputs are its inputs, so that the recognizer costs nothing.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

import click

FRAMES_A_MINUTE = 3000
CONFIG = "model: {layers: [{type: ctc}]}\ndata: {train: train.h5, normalize: none}\n"


def write_inputs(folder, minutes):
    """Returns the numbers of frames and letters."""
    import h5py
    import numpy as np
    from forked import here

    import nnlm

    references = dict(
        line.split(maxsplit=1) for line in (folder / "test.ref").read_text("utf-8").splitlines()
    )
    with np.load(folder / "test.npz") as file:
        utterances = itertools.cycle([(file[key], references[key].split()) for key in file])
    parts, words = [], []
    while sum(map(len, parts)) < minutes * FRAMES_A_MINUTE:
        scores, said = next(utterances)
        parts.append(scores)
        words += said
    with h5py.File("scores.h5", "w") as file:
        file["long"] = np.concatenate(parts, dtype=np.float32)
    texts = {"right": words, "gap": words[: len(words) // 3] + words[len(words) // 2 :], "wrong": words[::-1]}
    for name, text in texts.items():
        Path(name).write_text(f"long {' '.join(text)}\n", "utf-8")

    Path("symbols").write_text((folder / "tokens.txt").read_text("utf-8").replace("|", "<space>"), "utf-8")
    Path("ctc.yaml").write_text(CONFIG)
    units = "--units=chars", "--vocab=symbols"
    here("prepare", "kaldi", "scores.h5", "--transcripts=right", *units, "-o", "train.h5")
    model, width = nnlm.build("ctc.yaml", device="cpu", threads=1), parts[0].shape[1]
    model.parameters = np.append(np.eye(width), np.zeros(width))
    model.save("ctc.h5")
    return sum(map(len, parts)), len(" ".join(words))


def cpu_and_memory(*arguments):
    command = [sys.executable, "-m", "nnlm", *arguments, "--frame-shift=20", "--device=cpu", "--threads=1"]
    with Path("log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    if status:
        raise click.ClickException(Path("log").read_text())
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {megabytes:.0f} MB"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("minutes", type=int, nargs=-1)
@click.option("--ngram", type=click.Path(exists=True, resolve_path=True), help="For `decode`.")
def main(folder, minutes, ngram):
    decode = ["decode", "--tokens", folder / "tokens.txt", "scores.h5", "--ctm=ctm"]
    align = ["align", "ctc.h5", "scores.h5", "-o", "ctm", "--references"]
    commands = {
        "decode --ctm": decode + (["--ngram", ngram] if ngram else []),
        "align": [*align, "right"],
        "align, without a sixth of the words": [*align, "gap"],
        "align, with the words reversed": [*align, "wrong"],
    }
    for length in 1, *(minutes or (15, 30, 60)):  # the first compiles the kernels
        # This process stays small, since a child's peak starts at its parent's.
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ProcessPoolExecutor(1) as pool:
            frames, letters = pool.submit(write_inputs, folder, length).result()
            click.echo(f"{length} min: {frames:,} frames, {letters:,} letters")
            for name, command in commands.items():
                click.echo(f"  {name}: {cpu_and_memory(*command)}")


if __name__ == "__main__":
    main()
