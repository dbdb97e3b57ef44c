"""A first project that needs no download: the language reference that ships with Python, as a corpus."""

import re
import shlex
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics

from nnlm.errors import InputError
from nnlm.files import atomic_write
from nnlm.report import Report

_PARAGRAPHS_A_PASSAGE = 5


@dataclass(frozen=True)
class InitReport(Report):
    folder: Path
    config: Path

    def summary(self) -> str:
        return f"{self.folder} is ready; next: nnlm train {shlex.quote(str(self.config))}"


def _paragraphs() -> list[list[str]]:
    """The sentences of each paragraph of prose, less repeats, which would leak into the test set."""
    seen, paragraphs = set[str](), []
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.values())):
        sentences = []
        for sentence in re.split(r"(?<=[.?!])\s+(?=[A-Z])", paragraph):
            words = re.findall(r"[a-z_][a-z_0-9]*(?:['\u2019][a-z]+)?", sentence.lower())
            line = " ".join(words)
            if len(words) >= 4 and line not in seen and not re.search(r">>>|::=|\|", sentence):
                seen.add(line)
                sentences.append(line)
        paragraphs += [sentences] if sentences else []
    return paragraphs


def write_starter(folder: Path) -> InitReport:
    """Write a config and a small real corpus into the folder."""
    texts = {"config.yaml": resources.files(__package__).joinpath("starter.yaml").read_text("utf-8")}
    for index, sentences in enumerate(_paragraphs()):
        name = {4: "valid.txt", 9: "test.txt"}.get(index // _PARAGRAPHS_A_PASSAGE % 10, "train.txt")
        texts[name] = texts.get(name, "") + "".join(f"{sentence}\n" for sentence in sentences)
    for name, text in texts.items():
        if (folder / name).exists() and (folder / name).read_bytes() != text.encode():
            raise InputError(f"{folder / name} exists, and would be replaced; give another folder")
    for name, text in texts.items():
        with atomic_write(folder / name) as file:
            file.write(text.encode())
    return InitReport(folder, folder / "config.yaml")
