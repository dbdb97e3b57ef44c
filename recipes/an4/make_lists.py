"""Write Kaldi data folders for AN4, with every twelfth training speaker held out for validation."""

import argparse
import re
from pathlib import Path


def read_transcripts(path: Path) -> dict[str, str]:
    """Lines look like `<s> YES </s> (an251-fash-b)`."""
    lines = re.findall(r"^(.*)\((\S+)\)\s*$", path.read_text("utf-8-sig"), re.MULTILINE)
    return {key: " ".join(re.sub("</?s>", "", words).split()) for words, key in lines}


def make_lists(an4: Path, output: Path) -> None:
    recordings = {path.stem: path.resolve() for path in sorted((an4 / "wav").glob("*/*/*"))}
    known, test = (read_transcripts(an4 / f"etc/an4_{part}.transcription") for part in ("train", "test"))
    held_out = sorted({recordings[key].parent.name for key in known})[::12]
    valid = {key: words for key, words in known.items() if recordings[key].parent.name in held_out}
    train = {key: words for key, words in known.items() if key not in valid}
    for split, transcripts in {"train": train, "valid": valid, "test": test}.items():
        (output / split).mkdir(parents=True, exist_ok=True)
        files = {
            "wav.scp": [f"{key} {recordings[key]}" for key in transcripts],
            "text": [f"{key} {words}" for key, words in transcripts.items()],
            "sentences": list(transcripts.values()),
            "words": sorted({word for words in transcripts.values() for word in words.split()}),
        }
        for name, lines in files.items():
            (output / split / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="the folder with etc/ and wav/")
    parser.add_argument("output", type=Path)
    make_lists(**vars(parser.parse_args()))
