"""The benchmark's results as tables in Markdown. It imports nothing of nnlm's, so it runs whatever failed."""

from dataclasses import dataclass

OWN, TAILORED = "nnlm", "nnlm, tailored"
EAGER, COMPILED, CAPTURED = "PyTorch eager", "PyTorch compiled", "PyTorch captured"
FLOAT32 = "PyTorch in float32"


@dataclass
class Result:
    workload: str
    precision: str
    tokens: int | None  # of a step; None for utterances
    speeds: dict[str, float | str]  # by contestant: tokens a second, or why there is no figure
    shares: tuple[float, float] | None = None  # of the processor's peak: the step's, and its products'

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
        size = f", {result.tokens:,} a step" if result.tokens else ", in frames"
        yield f"`{result.workload}`{size}"
        yield from map(result.cell, labels)
        if rivals:
            own, *others = (result.speed(label) for label in (OWN, *rivals) if label in result.speeds)
            yield f"**{own / max(others):.2f}**" if own and all(others) else "not known"
        yield "{:.0%}, {:.0%}".format(*result.shares) if result.shares else "not known"

    best = ["Speed-up over the fastest PyTorch"] if rivals else []
    heading = [f"Tokens/s in `{results[0].precision}`", *labels, *best, "Share of the peak: step, products"]
    return markdown(heading, [list(row(result)) for result in results])
