"""The options of `nnlm decode`, and which of them go together."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from nnlm.cli.language import number_option, unnormalized_option
from nnlm.cli.options import COUNT, PATH, FiniteRange, combine, json_option
from nnlm.errors import InputError
from nnlm.outputs import STDOUT, check_suffix, is_stdout

_NEEDS = {  # an option, and those without which it would do nothing
    "tune": ["tune_ref"],
    "tune_ref": ["tune"],
    "unnormalized": ["lm"],
    "ngram_weight": ["lm", "ngram"],
    "hotword_boost": ["hotwords"],
    "probabilities": ["tokens"],
    "frame_shift": ["ctm"],
}

_score_options: Callable[[Any], Any] = combine(
    click.option(
        "--tokens", type=PATH, metavar="FILE", help="Another recognizer's symbols: 'symbol [id]' lines."
    ),
    click.option("--blank", metavar="SYMBOL", help="If it is not <blank>, <blk> or <pad>."),
    click.option(
        "--word-boundary", metavar="SYMBOL", help="If it is not <space>, | or SentencePiece's mark."
    ),
    click.option("--target-lang", metavar="CODE", help="Of a vocab.json that holds several languages."),
    click.option("--probabilities", is_flag=True, help="SCORES are posteriors, not logs."),
)
_search_options: Callable[[Any], Any] = combine(
    click.option(
        "--lm", type=PATH, metavar="CHECKPOINT", help="An nnlm model of words, pieces or characters."
    ),
    unnormalized_option,
    click.option("--ngram", type=PATH, metavar="FILE", help="An ARPA or KenLM model of words."),
    number_option("--ngram-weight", help="With --lm, its share of each probability; by default 0.5."),
    click.option(
        "--words", "word_list", type=PATH, metavar="FILE", help="Spell only these words, one a line."
    ),
    click.option("--hotwords", type=PATH, metavar="FILE", help="Favor these: 'words [:boost]' lines."),
    number_option("--hotword-boost", help="For lines without one; by default 5."),
    click.option("--beam", type=COUNT, metavar="N", help="Hypotheses kept; by default 32."),
    number_option("--margin", help="Drop those that cost this much more than the best; by default 10."),
    number_option("--lm-weight", help="Weight of the language model's cost; untuned, 0.3."),
    number_option("--word-penalty", help="Cost of each word; untuned, 0."),
    number_option("--oov-penalty", help="Further cost of each OOV; untuned, 0."),
    click.option("--tune", type=PATH, metavar="DATA", help="Tune the weights not given on this set."),
    click.option("--tune-ref", type=PATH, metavar="FILE", help="Its references."),
)
_result_options: Callable[[Any], Any] = combine(
    click.option("--ref", type=PATH, metavar="FILE", help="References, 'key words', for the error rate."),
    click.option(
        "-o", "--output", type=PATH, metavar="FILE|-", help="Write the best hypotheses, 'key words'."
    ),
    click.option(
        "--nbest",
        "nbest_folder",
        type=PATH,
        metavar="FOLDER",
        help="Write n-best lists, as `rescore` reads them.",
    ),
    click.option("--nbest-size", type=COUNT, default=10, metavar="N", help="For those, and the oracle; 10."),
    click.option("--ctm", type=PATH, metavar="FILE", help="Write each word's time and confidence."),
    click.option(
        "--frame-shift",
        type=FiniteRange(0.001, 1000),
        metavar="MS",
        help="For --ctm: of SCORES (20 for wav2vec2's), or of features that nnlm did not make (10).",
    ),
    json_option,
)
decode_options = combine(_score_options, _search_options, _result_options)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_options(inputs: Sequence[Path], options: Mapping[str, Any]) -> None:
    from nnlm.data.speech.sources import check_one_stdin

    if not options["tokens"] and len(inputs) < 2:
        raise InputError(f"give a CTC model and its DATA or, if {inputs[0]} holds scores, --tokens FILE")
    given = {name for name, value in options.items() if value is not None and value is not False}
    for name, needed in _NEEDS.items():
        if name in given and not given.issuperset(needed):
            raise InputError(f"{flag(name)} needs {' and '.join(map(flag, needed))}")
    if options["tokens"] and given & {"segments", "channel"}:
        raise InputError("--segments and --channel go only with recordings; leave them out")
    check_one_stdin(
        [*inputs, *(options[name] for name in ("tokens", "ref", "tune", "tune_ref", "word_list", "hotwords"))]
    )


def same_place(one: Path, other: Path) -> bool:
    return (is_stdout(one) and is_stdout(other)) or os.path.realpath(one) == os.path.realpath(other)


def text_output(options: Mapping[str, Any]) -> Path | None:
    """Where the best hypotheses go. No two outputs may share a place."""
    from nnlm.formats.ark_writer import parse_destination

    ctm, nbest = options["ctm"], options["nbest_folder"]
    ctm_on_stdout = ctm and is_stdout(ctm)
    path = None if options["ref"] or ctm_on_stdout else STDOUT
    if options["output"]:
        destination = parse_destination(options["output"])
        if destination.script:
            raise InputError(
                f"{options['output']}: hypotheses are lines of text, which need no scp; give ark,t:FILE"
            )
        path = destination.path
        if path == options["output"]:
            check_suffix(path, "lines of 'utt words' (--ctm writes times)", ".txt", ".ark")
    if ctm:
        check_suffix(ctm, "CTM", ".ctm", ".txt")
    if ctm_on_stdout and options["as_json"]:
        raise InputError("--json and --ctm would both write to standard output; give --ctm a file")
    names = "text", "ac_cost", "lm_cost", "first_pass", "ref"
    lists = [nbest, *(nbest / name for name in names)] if nbest else []
    places = [place for place in (path, ctm, *lists) if place]
    for at, place in enumerate(places):
        if any(same_place(place, other) for other in places[:at]):
            raise InputError(f"two outputs would be written to {place}; give each its own name")
    return path
