"""Beam search over a CTC recognizer's scores: `decode` for files, and `Decoder` for arrays."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, final

import numpy as np
from numpy.typing import ArrayLike

from nnlm.api.model import Model
from nnlm.api.predicting import open_for, predict_pieces
from nnlm.api.recognizers import loaded, model_and_inputs, output_seconds, read_alphabet
from nnlm.api.scoring import language_model
from nnlm.api.searching import (
    as_keywords,
    build_language,
    given_weights,
    hypotheses_path,
    read_references,
    refuse_shared_places,
    run_search,
    same_place,
)
from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import is_corpus
from nnlm.data.speech.recognizer_files import folder_ngram
from nnlm.data.speech.sources import check_one_stdin
from nnlm.data.text.units import tags_among
from nnlm.errors import InputError, option
from nnlm.files import format_suffix
from nnlm.formats.ctm import CtmWord
from nnlm.formats.nbest import NBEST_FILES, FolderWriter, open_nbest
from nnlm.formats.nbest_json import JSON_SUFFIXES, JsonWriter
from nnlm.formats.recordings import find_recordings, stated_places
from nnlm.formats.word_lists import read_hotwords, read_word_list
from nnlm.lm.base import LanguageModel
from nnlm.lm.mixture import WordMixture
from nnlm.lm.ngram import Ngram
from nnlm.lm.open_vocabulary import Recognizer, open_vocabulary
from nnlm.metrics.errors import ErrorRules
from nnlm.outputs import check_suffix, open_output
from nnlm.requests.base import Name, as_path, method_takes, takes
from nnlm.requests.searching import BeamOptions, DecodeRequest, DecoderRequest, TuneRequest
from nnlm.requests.shared import SpeechOptions
from nnlm.search.align import ctc_output
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.beam import Beam, BeamSettings, Transcript, answered, search_all
from nnlm.search.ctc.decoding import CtcSearch, Writers, untuned_weights
from nnlm.search.ctc.hotwords import Hotwords
from nnlm.search.ctc.scores import (
    Posteriors,
    as_frames,
    from_files,
    from_model,
    log_posteriors,
    padding_start,
)
from nnlm.search.ctc.words import WordCosts
from nnlm.search.spool import open_spool
from nnlm.search.tally import References, SearchReport

Options = TypeVar("Options", bound=BeamOptions)

log = logging.getLogger(__name__)


def _with_folder_ngram(options: Options, recognizer: object) -> Options:
    """The recognizer's folder gives the language model, unless the user names one."""
    if options.lm is not None or options.ngram is not None:
        return options
    folder = Path(recognizer) if isinstance(recognizer, str | PathLike) else None
    if folder and options.folder_ngram and (ngram := folder_ngram(folder)):
        log.info("the n-gram is %s; to decode without it, give %s", ngram, option("folder_ngram", False))
        return replace(options, ngram=ngram)
    for name in filter(options.is_given, ("also", "subtract", "context")):
        raise InputError(f"{option(name)} needs {option('lm')} or {option('ngram')}")
    return options


def _language_model(given: Name | Model, options: BeamOptions) -> LanguageModel:
    model = loaded(given, options)
    model._refuse_backward("a search")
    return language_model(model, options.normalized)


def _hotwords(alphabet: Alphabet, options: BeamOptions) -> Hotwords:
    given = options.hotwords or {}
    if isinstance(given, str | PathLike):
        given = read_hotwords(Path(given), options.hotword_boost)
    if not isinstance(given, Mapping):
        raise InputError(f"give {option('hotwords')} as a dictionary of phrases and their boosts, or a path")
    return Hotwords(given, alphabet)


def _word_list(alphabet: Alphabet, options: BeamOptions) -> list[str] | None:
    words = (
        read_word_list(Path(options.words)) if isinstance(options.words, str | PathLike) else options.words
    )
    if words is None:
        return None
    if not len(words) or any(word.split() != [word] for word in words):
        raise InputError("give the words as a list, each by itself")
    words = [alphabet.respelled(word) for word in words]
    if not any(map(alphabet.has_letters, words)):
        raise InputError(f"the symbols of {alphabet.source} spell no word of the word list; check both")
    return words


def _settings(alphabet: Alphabet, options: BeamOptions) -> tuple[BeamSettings, float | None]:
    """The search that the options ask for, with untuned weights, and the n-gram's share if there is one."""
    hotwords, only = _hotwords(alphabet, options), _word_list(alphabet, options)
    shares = {_language_model(options.lm, options): 1.0} if options.lm else {}
    ngram = Ngram.of(options.ngram, options.ngram_weight, None) if options.ngram else None
    if ngram:
        shares = dict.fromkeys(shares, 1 - ngram.weight) | {ngram: ngram.weight if shares else 1.0}
    words = () if alphabet.spells_words else alphabet.pieces - tags_among(alphabet.pieces) - {""}
    favored = [word for word, share in hotwords.shares.items() if share > 0]
    recognizer = Recognizer(
        words,
        [*alphabet.pieces],
        favored,
        spelling_weight=1.0,
        tokens=alphabet.symbols,
        spells_freely=only is None,
    )
    parts = {open_vocabulary(model, recognizer): share for model, share in shares.items() if share}
    main = [WordMixture(parts)] if len(parts) > 1 else list(parts)
    language = build_language(
        options, recognizer, [*main, *(_language_model(each, options) for each in options.also)]
    )
    weights = untuned_weights(language, given_weights(options))
    settings = BeamSettings(
        WordCosts(language, alphabet, hotwords, only), weights, options.beam, options.margin
    )
    return settings, shares[ngram] if ngram else None


@takes(DecodeRequest)
def decode(request: DecodeRequest) -> SearchReport:
    """Do what `nnlm decode` does. The report's `best` has each utterance's words."""
    request = _with_folder_ngram(request, request.tokens)
    (checkpoint, data), output = model_and_inputs(request), hypotheses_path(request.output)
    ctm, nbest = as_path(request.ctm), as_path(request.nbest)
    named = request.tokens, request.ref, request.tune, request.tune_ref, request.words, request.hotwords
    check_one_stdin([*data, *(Path(each) for each in named if isinstance(each, str | PathLike))])
    refuse_shared_places(output, ctm, *([nbest, *(nbest / name for name in NBEST_FILES)] if nbest else ()))
    if ctm:
        check_suffix(ctm, "CTM", ".ctm", ".txt")
    rules = ErrorRules(request, request.strict)
    references, tuning_references = (
        read_references(each, rules, request.missing) for each in (request.ref, request.tune_ref)
    )

    # Outputs are opened first, so that a name that cannot be written costs no work.
    with ExitStack() as stack:
        writers = Writers(
            stack.enter_context(open_output(output)) if output else None,
            _open_lists(nbest, data[0], request, references, stack) if nbest else None,
            stack.enter_context(open_output(ctm)) if ctm else None,
            channel=request.channel,
        )
        model = None if checkpoint is None else loaded(checkpoint, request)
        alphabet = read_alphabet(model or request.tokens or "", request)
        if ctm:
            writers = writers._replace(frame_seconds=output_seconds(model, alphabet, request))
        settings, ngram_share = _settings(alphabet, request)

        def search(
            paths: list[Path], references: References | None, segments: Name | None, writers: Writers
        ) -> CtcSearch:
            speech = SpeechOptions(
                segments=None if request.context and all(map(is_corpus, paths)) else segments,  # cut already
                channel=request.channel,
                skip_bad=request.skip_bad,
                allow_pipes=request.allow_pipes,
            )
            return CtcSearch(
                ", ".join(map(str, paths)),
                references,
                settings,
                _read(model, alphabet, paths, speech, request.probabilities, references),
                stack.enter_context(open_spool()),
                request.nbest_size if nbest or references else 1,
                partial(find_recordings, path=paths[0], segments=as_path(segments))
                if request.context
                else None,
                writers,
            )

        tuning = search([Path(request.tune)], tuning_references, None, Writers()) if request.tune else None
        report = run_search(search(data, references, request.segments, writers), tuning, request, ngram_share)
        if writers.nbest and references and request.missing == "deletions":
            for key in references.missing_from(report.best, report.data):
                writers.nbest.write(key, [])  # only its reference, so that `rescore` misses it too
        return report


def _open_lists(
    output: Path, data: Path, request: DecodeRequest, references: References | None, stack: ExitStack
) -> FolderWriter | JsonWriter:
    """The lists get the references and the segments, unless those lie in their folder already."""
    texts, segments = references.texts if references else None, as_path(request.segments)
    places = stated_places(data, segments)
    if format_suffix(output) in JSON_SUFFIXES:
        return JsonWriter(stack.enter_context(open_output(output)), texts, places)
    has_ref = request.ref and same_place(output / "ref", Path(request.ref))
    has_segments = same_place(output / "segments", segments or data.parent / "segments")
    return stack.enter_context(open_nbest(output, None if has_ref else texts, {} if has_segments else places))


def _read(
    model: Model | None,
    alphabet: Alphabet,
    paths: list[Path],
    speech: SpeechOptions,
    probabilities: bool,
    references: References | None,
) -> Iterator[Posteriors]:
    if model is None:
        yield from from_files(paths, alphabet, probabilities, speech.skip_bad, speech.allow_pipes)
        return
    name = ctc_output(model.graph)
    with open_for(model, paths, speech) as corpus:
        if references and (keys := list(corpus.keys() or ())):  # refuse before the work
            references.missing_from(keys, ", ".join(map(str, paths)))
        yield from from_model(predict_pieces(model, corpus, output=name), name, corpus.keys(), alphabet)


@final
class Decoder:
    """Scores are [frames, symbols] of logits or log-posteriors. The keywords are `nnlm decode`'s options."""

    @method_takes(DecoderRequest)
    def __init__(self, request: DecoderRequest) -> None:
        request = _with_folder_ngram(request, request.recognizer)
        self.alphabet, self._request = read_alphabet(request.recognizer, request), request
        self._settings, _ = _settings(self.alphabet, request)

    @property
    def weights(self) -> dict[str, Any]:
        """The keyword arguments that would repeat them."""
        return as_keywords(self._settings.weights)

    def _checked(self, keyed: Iterable[tuple[object, ArrayLike]]) -> Iterator[Posteriors]:
        for key, scores in keyed:
            where = f"utterance {key}"
            yield Posteriors(
                str(key), log_posteriors(scores, self.alphabet, where, self._request.probabilities)
            )

    def decode(self, scores: ArrayLike) -> Transcript:
        """One utterance's best transcript."""
        return next(search_all(self._settings, self._checked([(0, scores)]), 1))[1][0]

    def decode_many(self, utterances: Iterable[ArrayLike], nbest: int = 1) -> Iterator[list[Transcript]]:
        """Each one's best transcripts, in order. With `context`, they are the utterances of one recording."""
        checked, count = self._checked(enumerate(utterances)), _count(nbest)
        if self._request.context:
            return self._in_context(checked, count)
        return (transcripts for _, transcripts in search_all(self._settings, checked, count))

    def _in_context(self, utterances: Iterable[Posteriors], count: int) -> Iterator[list[Transcript]]:
        language = self._settings.words.language
        contexts = [language.start()]
        for utterance in utterances:
            _, transcripts = next(search_all(self._settings, [utterance], count, contexts))
            contexts = language.after(contexts, [self.alphabet.words(transcripts[0].symbols)])
            yield transcripts

    def timed_words(self, scores: ArrayLike, frame_seconds: float) -> list[CtmWord]:
        """The best transcript's words, with their times and confidences."""
        utterance, (best,) = next(search_all(self._settings, self._checked([(0, scores)]), 1))
        return self.alphabet.timed_words(utterance.scores, best.symbols, frame_seconds)

    @method_takes(TuneRequest)
    def tune(self, request: TuneRequest) -> dict[str, Any]:
        """Take the weights that suit these utterances, and return them. Their keys tell their recordings."""
        from nnlm.search.tuning import tune

        name, weights = "the scores", self._settings.weights
        held = {term: weight for term, weight in weights.items() if term.startswith(tuple(request.hold))}
        rules = ErrorRules(request, request.strict)
        references = References(request.references, "the references", rules, "skip")  # no rate is given
        recordings = partial(find_recordings, path=Path(name)) if self._request.context else None
        with open_spool() as spool:
            utterances = self._checked(request.scores.items())
            search = CtcSearch(name, references, self._settings, utterances, spool, 1, recordings)
            self._settings = self._settings._replace(weights=tune(search, held)[0])
        return self.weights

    def stream(self) -> "DecoderStream":
        """For one utterance whose scores arrive a few frames at a time."""
        return DecoderStream(self._settings, self._request.probabilities)


def _count(nbest: int) -> int:
    if nbest < 1:
        raise InputError(f"nbest is {nbest}; give 1 or more")
    return nbest


@final
class DecoderStream:
    """How the frames are cut does not change the result."""

    def __init__(self, settings: BeamSettings, probabilities: bool) -> None:
        self._settings, self._probabilities, self._beam = settings, probabilities, Beam(settings)
        self._held: list[HostArray] = []  # rows that are padding, unless frames follow

    def feed(self, scores: ArrayLike) -> str:
        """Take the next frames, and return the best text so far. Later frames may change it."""
        alphabet = self._settings.words.alphabet
        rows = as_frames(scores, alphabet, "the chunk")
        if stop := padding_start(rows):
            frames = np.concatenate([*self._held, rows[:stop]])
            answered(
                self._beam.feed(log_posteriors(frames, alphabet, "the chunk", self._probabilities)),
                self._settings,
            )
            self._held = []
        if stop < len(rows):
            self._held.append(rows[stop:].copy())
        return self._beam.partial()

    def finish(self, nbest: int = 1) -> list[Transcript]:
        """The best transcripts if the utterance ends here. The stream can still be fed afterwards."""
        return answered(self._beam.finish(_count(nbest)), self._settings)
