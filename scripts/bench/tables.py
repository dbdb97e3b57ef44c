"""The benchmark's results as tables in Markdown.

gpu_check.sh runs this file for its table. It needs only Python's own library, so it works whatever failed.
"""

import json
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

OWN, TAILORED = "nnlm", "nnlm, tailored"
EAGER, COMPILED, CAPTURED = "PyTorch eager", "PyTorch compiled", "PyTorch captured"
FLOAT32 = "PyTorch in float32"

# The targets on a GPU, in bfloat16. The last two are for ptb-fast at 64,000 tokens a step.
TARGETED = "ptb-fast", "ptb-nce", "80k-nce"
OVER_EAGER, OVER_COMPILED = 3, 1.3
H100_SPEED, MOST_GIGABYTES = 11e6, 7.5


@dataclass
class Result:
    workload: str
    precision: str
    tokens: int | None  # of a step; None for utterances
    speeds: dict[str, float | str]  # by contestant: tokens a second, or why there is no figure
    shares: tuple[float, float] | None = None  # of the processor's peak: the step's, and its products'

    @property
    def title(self):
        return f"`{self.workload}`" + (f", {self.tokens:,} a step" if self.tokens else ", in frames")

    def append_to(self, path):
        with path.open("a") as file:
            print(json.dumps(asdict(self)), file=file)

    def speed(self, label):
        found = self.speeds.get(label)
        return None if isinstance(found, str) else found

    def cell(self, label):
        """A rival's speed is followed by how many times as fast nnlm is."""
        speed, own = self.speed(label), self.speed(OWN)
        if not speed:
            return self.speeds.get(label, "")
        return f"{speed:,.0f}" + (f" ({own / speed:.2f})" if own and label != OWN else "")


def markdown(heading, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def summary(results):
    labels = list(dict.fromkeys(label for result in results for label in result.speeds))
    rivals = [label for label in labels if label.startswith("PyTorch")]

    def row(result):
        yield result.title
        yield from map(result.cell, labels)
        if rivals:
            own, *others = (result.speed(label) for label in (OWN, *rivals) if label in result.speeds)
            yield f"**{own / max(others):.2f}**" if own and all(others) else "not known"
        yield "{:.0%}, {:.0%}".format(*result.shares) if result.shares else "not known"

    best = ["Speed-up over the fastest PyTorch"] if rivals else []
    heading = [f"Tokens/s in `{results[0].precision}`", *labels, *best, "Share of the peak: step, products"]
    return markdown(heading, [list(row(result)) for result in results])


def verdict(own, rivals, times=1):
    """A missing figure can leave a target open, but never meet it."""
    if own and any(rival and own < times * rival for rival in rivals):
        return "**not met**"
    return "met" if own and all(rivals) else "not known"


def targets(result, card):
    if result.precision != "bfloat16" or result.workload not in TARGETED:
        return
    own, eager, *compiled = map(result.speed, (OWN, EAGER, COMPILED, CAPTURED))
    yield f"{OVER_EAGER} times eager: {verdict(own, [eager], OVER_EAGER)}"
    yield f"{OVER_COMPILED} times compiled and captured: {verdict(own, compiled, OVER_COMPILED)}"
    if (result.workload, result.tokens) == ("ptb-fast", 64_000) and "H100" in card:
        yield f"{H100_SPEED / 1e6:.0f}M tokens/s: {verdict(own, [H100_SPEED])}"


def _read(path):
    return path.read_text(errors="replace") if path.exists() else ""


def stage_cells(stage, folder):
    """Its outcome with the figure from its log, and its target."""
    outcome = _read(folder / f"{stage}.outcome").strip() or "not run"
    log = _read(folder / f"{stage}.log") if outcome in ("passed", "failed") else ""
    if stage == "profile":
        moved = re.search(r"launches move ([\d,.]+) MB", log)
        gigabytes = moved and float(moved[1].replace(",", "")) / 1000
        target = f"At most {MOST_GIGABYTES} GB: {verdict(MOST_GIGABYTES, [gigabytes])}"
        return f"a step moves {gigabytes:.2f} GB" if moved else outcome, target
    if stage == "billion" and (figures := re.search(r"[\d,]+ tokens/s, in [\d,]+ MB", log)):
        return figures[0], ""
    counts = re.findall(r"\d+ (?:failed|passed|errors?)(?=,| in \d)", log)  # pytest's
    return outcome + f" ({', '.join(counts)})" * bool(counts), ""


def gpu_table(card, folder, stages):
    """A race's last record counts."""
    records = (Result(**json.loads(line)) for line in _read(folder / "races.jsonl").splitlines())
    results = {f"{result.title}, `{result.precision}`": result for result in records}
    labels = OWN, TAILORED, EAGER, COMPILED, CAPTURED
    rows = [
        [title, *map(result.cell, labels), "; ".join(targets(result, card))]
        for title, result in results.items()
    ]
    for stage in stages:
        outcome, target = stage_cells(stage, folder)
        rows.append([f"Stage `{stage}`", outcome, *[""] * (len(labels) - 1), target])
    return markdown([card, f"{OWN}, tokens/s", *labels[1:], "Targets"], rows)


if __name__ == "__main__":
    print(f"\n{gpu_table(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])}")
