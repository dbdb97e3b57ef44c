"""Time `nnlm train` on the config that `nnlm init` writes, and compare its model with an n-gram.

    python scripts/check_init.py exp/books --minutes 3 --text books/*.txt

Arguments after the folder go to `nnlm init`. Run it on a quiet machine.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path


def nnlm(*arguments: object) -> str:
    command = [sys.executable, "-m", "nnlm", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def timed(*arguments: object) -> tuple[str, float]:
    start = time.perf_counter()
    return nnlm(*arguments), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--test", type=Path, help="by default, the text that init held out")
    parser.add_argument("--orders", type=int, nargs="+", default=[4, 5], help="of the n-grams to compare")
    options, for_init = parser.parse_known_args()
    folder, test = options.folder, options.test or options.folder / "text/test.txt"

    printed, init_seconds = timed("init", folder, *for_init, "--json")
    _, train_seconds = timed("train", folder / "config.yaml")
    row = json.loads(printed) | {"init_seconds": round(init_seconds), "train_seconds": round(train_seconds)}

    def perplexity(model: Path, *more: str) -> float:
        return round(json.loads(nnlm("eval", model, test, "--json", *more))["perplexity"], 1)

    for mode in "streamed", "unordered":
        row[mode] = perplexity(folder / "run", "--mode", mode)
    for order in options.orders:
        ngram = folder / f"{order}gram.arpa"
        nnlm("ngram", folder / "text/train.txt", "--like", folder / "run", "--order", order, "-o", ngram)
        row[f"{order}-gram"] = perplexity(ngram)
    print(json.dumps(row))


if __name__ == "__main__":
    main()
