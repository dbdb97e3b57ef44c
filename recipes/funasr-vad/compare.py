"""Measure the original and the fine-tuned detector on held-out recordings, and stop if tuning did harm."""

import argparse
import sys
from pathlib import Path

from sources import reporting_input_errors

import nnlm
from nnlm.errors import InputError


def frame_auc(checkpoint: Path, recordings: Path, regions: list[Path]) -> float:
    """As in FunASR, every class but silence counts as speech."""
    model = nnlm.load(checkpoint, device="cpu", threads=1)
    scores = model.detect(recordings, references=regions, region_label="speech", merge_labels="speech").scores
    if scores.frame_auc is None:
        raise InputError(f"{recordings} needs both speech and pauses, by its regions")
    return scores.frame_auc


def compare(original: Path, tuned: Path, recordings: Path, regions: list[Path]) -> None:
    before, after = (frame_auc(each, recordings, regions) for each in (original, tuned))
    print(f"{recordings}: frame AUC {before:.4f} before fine-tuning, and {after:.4f} after")
    if after < before:
        sys.exit(
            "Fine-tuning made it worse. Add recordings and give another --output, "
            "or go on with --stage 5 to write it all the same."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "original", "tuned", "recordings":
        parser.add_argument(name, type=Path)
    parser.add_argument("regions", type=Path, nargs="+")
    with reporting_input_errors():
        compare(**vars(parser.parse_args()))
