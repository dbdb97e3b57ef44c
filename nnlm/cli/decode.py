"""`nnlm decode`."""

import io
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nnlm.api.requests.shared import SpeechOptions
from nnlm.cli.decode_options import check_options, decode_options, same_place, text_output
from nnlm.cli.options import PATH, compute_options, echo_json, error_options
from nnlm.cli.speech_options import pop_speech_options, speech_options
from nnlm.errors import InputError
from nnlm.outputs import is_stdout, open_output

if TYPE_CHECKING:
    from nnlm.api.decoder import Decoder
    from nnlm.api.model import Model
    from nnlm.metrics.errors import ErrorRules
    from nnlm.search.ctc.alphabet import Alphabet
    from nnlm.search.ctc.tally import References
    from nnlm.search.ctc.utterances import Utterance

log = logging.getLogger(__name__)

_WEIGHTS = ("lm_weight", "word_penalty", "oov_penalty")
_HOTWORD_BOOST = 5.0
_WAV2VEC2_FRAME_SHIFT = 20.0  # milliseconds


@click.command()
@click.argument("checkpoint", type=PATH, metavar="CHECKPOINT|SCORES")
@click.argument("data", type=PATH, nargs=-1)
@decode_options
@error_options
@speech_options
@compute_options
def decode(checkpoint: Path, data: tuple[Path, ...], **options: Any) -> None:
    """Transcribe by CTC beam search with language models, and report the word error rate.

    DATA is as for `predict`. SCORES are another recognizer's logits or log-posteriors, [frames, symbols]
    for each utterance, in .npz, ark, scp or HDF5. Without --ref and --output, the hypotheses are printed.

    \b
    Examples:
      nnlm decode exp/ctc recordings/ --ngram lm.arpa.gz --ctm words.ctm
      nnlm decode --tokens tokens.txt test.npz --ref test.ref --lm exp/lm --tune dev.npz --tune-ref dev.ref
    """
    from nnlm.api.decoder import alphabet_of
    from nnlm.formats.nbest import open_nbest
    from nnlm.metrics.errors import ErrorRules
    from nnlm.search.ctc.tally import Tally
    from nnlm.search.ctc.writing import Outputs, decode_set

    check_options([checkpoint, *data], options)
    rules = ErrorRules(options["error_unit"], options["ignore"], options["fold_case"])
    references, tuning_references = (_references(options[name], rules) for name in ("ref", "tune_ref"))
    text_path, ctm, nbest = text_output(options), options["ctm"], options["nbest_folder"]
    text_on_stdout, ctm_on_stdout = (bool(path and is_stdout(path)) for path in (text_path, ctm))
    for_json = io.BytesIO() if text_on_stdout and options["as_json"] else None

    with (
        ExitStack() as stack
    ):  # outputs are opened first, so that a name that cannot be written costs no work
        is_own_ref = nbest and references and same_place(nbest / "ref", options["ref"])
        kept = references.texts if references and not is_own_ref else None
        outputs = Outputs(
            for_json or (stack.enter_context(open_output(text_path)) if text_path else None),
            nbest and stack.enter_context(open_nbest(nbest, kept)),
            ctm and stack.enter_context(open_output(ctm)),
            channel=options["channel"],
        )
        model = None if options["tokens"] else _load(checkpoint, options)
        data = data if model else (checkpoint, *data)
        alphabet = alphabet_of(
            model or options["tokens"], options["blank"], options["word_boundary"], options["target_lang"]
        )
        if ctm:
            outputs = outputs._replace(frame_seconds=_frame_seconds(model, alphabet, options["frame_shift"]))
        decoder = _decoder(alphabet, options)
        tuning = tuning_references and _tune(decoder, model, tuning_references, options)
        tally = Tally(", ".join(map(str, data)), references)
        count = options["nbest_size"] if nbest or references else 1
        decode_set(decoder.search, _utterances(model, alphabet, data, options), count, tally, outputs)
        report = tally.figures() | decoder.search.weights._asdict()
    share = 0.5 if options["ngram_weight"] is None else options["ngram_weight"]
    report |= {
        "ngram_weight": options["ngram"] and (share if options["lm"] else 1.0),
        "error_unit": rules.unit_of(
            text for each in (references, tuning_references) if each for text in each.texts.values()
        ),
        "tune": tuning,
    }
    if for_json:
        lines = (line.decode().partition(" ") for line in for_json.getvalue().splitlines())
        report["best"] = {key: text for key, _, text in lines}
    if options["as_json"]:
        echo_json(report)
    else:
        click.echo(_summary(report), err=text_on_stdout or ctm_on_stdout)


def _references(path: Path | None, rules: "ErrorRules") -> "References | None":
    from nnlm.search.ctc.tally import read_references

    return read_references(path, rules) if path else None


def _load(checkpoint: Path, options: Mapping[str, Any]) -> "Model":
    from nnlm.api.model import load

    return load(checkpoint, device=options["device"], threads=options["threads"])


def _decoder(alphabet: "Alphabet", options: Mapping[str, Any]) -> "Decoder":
    from nnlm.api.decoder import Decoder
    from nnlm.formats.word_lists import read_hotwords, read_word_list
    from nnlm.lm.ngram import Ngram

    share, boost = options["ngram_weight"], options["hotword_boost"]
    numbers = {name: options[name] for name in ("beam", "margin", *_WEIGHTS) if options[name] is not None}
    return Decoder(
        alphabet,
        hotwords=options["hotwords"]
        and read_hotwords(options["hotwords"], _HOTWORD_BOOST if boost is None else boost),
        words=options["word_list"] and read_word_list(options["word_list"]),
        lm=options["lm"] and _load(options["lm"], options),
        ngram=options["ngram"] and Ngram(options["ngram"], 0.5 if share is None else share),
        normalized=not options["unnormalized"],
        **numbers,
    )


def _utterances(
    model: "Model | None", alphabet: "Alphabet", data: Sequence[Path], options: Mapping[str, Any]
) -> "Iterator[Utterance]":
    from nnlm.search.align import ctc_output
    from nnlm.search.ctc.utterances import from_files, from_model

    if model is None:
        yield from from_files(
            data, alphabet, options["probabilities"], options["skip_bad"], options["allow_pipes"]
        )
        return
    name = ctc_output(model.graph)
    with model.open(data, SpeechOptions(**pop_speech_options(dict(options)))) as corpus:
        yield from from_model(model.predictions(corpus, output=name), name, corpus.keys(), alphabet)


def _tune(
    decoder: "Decoder", model: "Model | None", references: "References", options: Mapping[str, Any]
) -> dict[str, Any]:
    """Set the decoder's weights, and return the tuning set's figures with them."""
    from nnlm.search.ctc.tally import Tally
    from nnlm.search.ctc.tuning import tuned_weights
    from nnlm.search.ctc.utterances import replayable
    from nnlm.search.ctc.writing import Outputs, decode_set

    fixed = {name: options[name] for name in _WEIGHTS if options[name] is not None}
    tally = Tally(str(options["tune"]), references)
    utterances = _utterances(model, decoder.search.alphabet, [options["tune"]], {**options, "segments": None})
    with replayable(utterances) as replay:
        decoder.search = decoder.search._replace(
            weights=tuned_weights(decoder.search, replay, references, fixed)
        )
        decode_set(decoder.search, replay(), options["nbest_size"], tally, Outputs())
    return tally.figures()


def _frame_seconds(model: "Model | None", alphabet: "Alphabet", frame_shift: float | None) -> float:
    from nnlm.search.align import frame_seconds

    if model:
        return frame_seconds(model.graph, frame_shift)
    if frame_shift:
        return frame_shift / 1000
    if "|" not in alphabet.symbols:
        raise InputError(
            "SCORES do not say how far apart their frames are, which --ctm needs; give --frame-shift "
            "in milliseconds, such as 40 for a model that subsamples 10 ms by 4"
        )
    log.info(
        "taking the frames to be %g ms apart, as wav2vec2's; else give --frame-shift", _WAV2VEC2_FRAME_SHIFT
    )
    return _WAV2VEC2_FRAME_SHIFT / 1000


def _summary(report: Mapping[str, Any]) -> str:
    """That of `rescore`, with the weights that this command takes."""
    from nnlm.search.nbest import summary

    return summary({name: value for name, value in report.items() if name != "lm_cost_weight"})
