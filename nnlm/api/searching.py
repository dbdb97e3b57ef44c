"""What all searches do with a request: open its language, tune, search, and report. Also `rescore` itself."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, Any

from nnlm.api.evaluating import open_ngram
from nnlm.api.model import Model, load_beside
from nnlm.api.scoring import language_model
from nnlm.errors import InputError, option
from nnlm.files import format_suffix
from nnlm.formats.ark import parse_destination
from nnlm.formats.lattice import open_lattices, read_words
from nnlm.formats.lattice_files import holds_lattices, read_lattices
from nnlm.formats.nbest import Nbest, find_references, read_sentences
from nnlm.formats.nbest_files import read_nbest
from nnlm.formats.nbest_json import JSON_SUFFIXES, JsonWriter
from nnlm.formats.recordings import stated_places
from nnlm.formats.text import display_name, split_words
from nnlm.lm.base import LanguageModel
from nnlm.lm.cuts import Cuts, Letters
from nnlm.lm.ngram import Ngram
from nnlm.lm.open_vocabulary import Recognizer, open_vocabulary, parts_of
from nnlm.lm.recording_cache import RecordingCache
from nnlm.metrics.errors import ErrorRules
from nnlm.metrics.oov import OovCounter
from nnlm.outputs import HDF5, check_suffix, is_stdout, note_input, open_output
from nnlm.requests.base import Name, as_path, takes
from nnlm.requests.searching import Missing, RescoreRequest, TermOptions
from nnlm.search.lattice.expansion import Limits
from nnlm.search.lattice.rescoring import LatticeReader, LatticeSearch
from nnlm.search.nbest import ListSearch, check_first_pass
from nnlm.search.outside import choose_terms
from nnlm.search.spool import open_spool
from nnlm.search.tally import CHECKED_UTTERANCES, References, Search, SearchReport, Tally
from nnlm.search.terms import ALSO, CACHE, FIRST_PASS, LM, OOVS, OUTSIDE, SUBTRACT, WORDS, Language, Weights

_FOR_LATTICES = "words", "acoustic_scale", "write_lattices", "merge", "max_histories", "lattice_beam"
_SAMPLED_LATTICES = 10  # to see the recognizer's words
_FOR_MIXING = "ngram_weight", "ngram_fit", "ngram_unk"
_NEED_A_MODEL = "lm_weight", "oov_penalty", "also", "context", "ngram", "normalized"


def build_language(
    options: TermOptions,
    recognizer: Recognizer,
    models: Iterable[LanguageModel],
    first_pass: LanguageModel | None = None,
) -> Language:
    """The terms that a request asks for. `models` are the main one, and then those of `also`."""
    named = {
        f"{ALSO}_{number}" if number else LM: open_vocabulary(model, recognizer)
        for number, model in enumerate(models)
    }
    extras: dict[str, LanguageModel] = {}
    if options.context:
        extras[CACHE] = RecordingCache(parts_of(named[LM])[0])
    if options.subtract:
        extras[SUBTRACT] = open_vocabulary(Ngram.of(options.subtract, None, None), recognizer)
    return Language(named, extras, first_pass)


def given_weights(options: TermOptions) -> Weights:
    """A field that has a term's name fixes that term's weight."""
    named = {name: value for name, value in vars(options).items() if name.endswith(("_weight", "_penalty"))}
    named |= {f"{ALSO}_{number}": weight for number, weight in enumerate(named.pop(ALSO), 1)}
    outside = options.outside_weights
    named |= {OUTSIDE * (name in outside) + name: weight for name, weight in options.named_weights.items()}
    return {name: float(value) for name, value in named.items() if value is not None}


def as_keywords(weights: Weights) -> dict[str, Any]:
    """The options that fix these weights."""
    also = [weight for name, weight in weights.items() if name.startswith(ALSO)]
    outside = {
        name.removeprefix(OUTSIDE): weight for name, weight in weights.items() if name.startswith(OUTSIDE)
    }
    named = {name: weight for name, weight in weights.items() if not name.startswith((ALSO, OUTSIDE))}
    return named | {name: value for name, value in {ALSO: also, "weight": outside}.items() if value}


def run_search(
    search: Search,
    tuning: Search | None,
    options: TermOptions,
    ngram_weight: float | None,
    note: Callable[[str], None] | None = None,
) -> SearchReport:
    """Tune on one set if there is one, and search the other. `note` gets each of the recognizer's choices."""
    weights, tuning_report = search.untuned(given_weights(options)), None
    if tuning:
        from nnlm.search.tuning import tune  # SciPy is slow to import

        weights, tuning_report = tune(tuning, given_weights(options))
    tally = Tally(search)
    for found in search.countable_outcomes(weights, tuning=False):
        tally.add(found)
        if note:
            note(found.before)
    figures, keywords = tally.report(), as_keywords(weights)
    if isinstance(options, RescoreRequest) and ngram_weight is not None:  # it may have been fitted
        keywords["ngram_weight"] = ngram_weight
    if figures.acoustic_scale is not None:
        keywords = {"acoustic_scale": figures.acoustic_scale} | keywords
    return SearchReport(
        **figures, ngram_weight=ngram_weight, tune=tuning_report, weights=keywords, best=tally.best
    )


def read_references(file: Name | None, rules: ErrorRules, missing: Missing) -> References | None:
    return References(read_sentences(Path(file)), display_name(Path(file)), rules, missing) if file else None


def hypotheses_path(output: Name | None) -> Path | None:
    """Where lines of `key words` go. They may be named as a Kaldi table."""
    if output is None:
        return None
    destination = parse_destination(Path(output))
    if destination.script:
        raise InputError(f"{output}: hypotheses are lines of text, which need no scp; give ark,t:FILE")
    if not destination.is_table and format_suffix(destination.path) == JSON_SUFFIXES[0]:
        raise InputError(
            f"{output} would hold lines of 'utt words'; for JSON lists, give {option('nbest', output)}"
        )
    if not destination.is_table:
        check_suffix(destination.path, "lines of 'utt words'", ".txt", ".ark")
    return destination.path


def same_place(one: Path, other: Path) -> bool:
    return (is_stdout(one) and is_stdout(other)) or os.path.realpath(one) == os.path.realpath(other)


def refuse_shared_places(*outputs: Path | None) -> None:
    places = list(filter(None, outputs))
    for at, place in enumerate(places):
        if any(same_place(place, other) for other in places[:at]):
            raise InputError(f"two outputs would be written to {place}; give each its own name")


@takes(RescoreRequest)
def rescore(request: RescoreRequest) -> SearchReport:
    """Do what `nnlm rescore` does without a model: weigh the lists' own scores. See also `Model.rescore`."""
    path = Path(request.lists)
    if format_suffix(path) in (*HDF5, ".arpa", ".safetensors") or (path / "best.h5").exists():
        raise InputError(f"{path} is a model; give the lists to rescore as well")
    if _holds_lattices(path, request):
        raise InputError(f"{path} holds lattices, which have no further scores to weigh; give a model too")
    for name in _NEED_A_MODEL:
        if request.is_given(name) and (name == "normalized" or getattr(request, name)):
            raise InputError(f"{option(name)} needs a model to rescore with, which may be an ARPA file")
    if request.subtract and request.subtract_weight is None and not request.tune:
        raise InputError(
            f"without a model, {option('subtract')} has no default weight; "
            f"give {option('tune')} or {option('subtract_weight')}"
        )
    return rescore_with(None, request)


def rescore_with(model: Model | None, request: RescoreRequest) -> SearchReport:
    path, tuning_path, output = Path(request.lists), as_path(request.tune), hypotheses_path(request.output)
    are_lattices = _holds_lattices(path, request)
    both_exist = path.exists() and tuning_path and tuning_path.exists()
    if tuning_path and both_exist and _holds_lattices(tuning_path, request) != are_lattices:
        one, other = (path, tuning_path) if are_lattices else (tuning_path, path)
        raise InputError(f"{one} holds lattices, but {other} does not; tune on the same kind")
    reranked = as_path(request.nbest)
    lattices = parse_destination(Path(request.write_lattices)).path if request.write_lattices else None
    refuse_shared_places(output, reranked, lattices)
    if reranked:
        check_suffix(reranked, "JSON lists", *JSON_SUFFIXES)
    models = [model, *(load_beside(model, each) for each in request.also)] if model else []
    for each in models:
        note_input(each._file)
        language_model(each, request.normalized)  # refuse any other model before a long load
    rules = ErrorRules(request, request.strict)
    oovs: list[tuple[Model, LanguageModel, OovCounter]] = []

    def count_oovs(text: str) -> None:
        for _, opened, counter in oovs:
            counter.add_words(opened.clean(rules.spoken(split_words(text))))

    with ExitStack() as stack:  # an output that cannot be written should cost no work
        file = stack.enter_context(open_output(output)) if output else None
        if are_lattices:
            language, search, tuning, ngram_weight = *_lattice_searches(models, request, rules, stack), None
        else:
            lists_file = stack.enter_context(open_output(reranked)) if reranked else None
            language, search, tuning, ngram_weight = _list_searches(models, request, rules, lists_file)
        for each, (opened,) in zip(models, map(parts_of, language.models.values()), strict=True):
            if not isinstance(opened.model, Cuts | Letters):  # whose symbols are not the text's
                oovs.append((each, opened, OovCounter(each._tokens)))
        report = run_search(search, tuning, request, ngram_weight, count_oovs)
        if file:
            file.write(report.best_lines())
    for each, _, counter in oovs:
        counter.report(f"for {each.path}, {path}" if request.also else str(path))
    return report


def _holds_lattices(path: Path, request: RescoreRequest) -> bool:
    """With a word list, a stream or a damaged file is taken for an archive."""
    return holds_lattices(path) or (request.words is not None and not path.is_dir())


def _refuse_options(request: RescoreRequest, names: Iterable[str], reason: str) -> None:
    for name in filter(request.is_given, names):
        raise InputError(f"{option(name)} is {reason}")


def _no_references(path: Name) -> InputError:
    return InputError(
        f"{path} has no references to tune on; add a file 'ref' to a folder or a 'reference' to each JSON "
        f"line, or give {option('tune_ref')}"
    )


def _list_searches(
    models: list[Model], request: RescoreRequest, rules: ErrorRules, reranked: IO[bytes] | None
) -> tuple[Language, Search, Search | None, float | None]:
    lists = read_nbest(Path(request.lists), as_path(request.ref), request.context)
    _refuse_options(
        request, _FOR_LATTICES, f"for lattices, and {lists.path} holds n-best lists; leave it out"
    )
    tuning = (
        read_nbest(Path(request.tune), as_path(request.tune_ref), request.context) if request.tune else None
    )
    if tuning and not tuning.references:
        raise _no_references(tuning.path)
    given = given_weights(request)
    outside = choose_terms(lists, tuning, given, [FIRST_PASS, WORDS, *([LM, OOVS] if models else [])])
    check_first_pass(lists, tuning, given, bool(models))
    ngram = open_ngram(models[0], request, "unordered") if models else None
    first = [language_model(each, request.normalized, ngram) for each in models[:1]]
    further = (language_model(each, request.normalized) for each in models[1:])
    texts = (each.text for listed in islice(lists.lists.values(), CHECKED_UTTERANCES) for each in listed)
    recognizer = Recognizer(rules.spoken(split_words(" ".join(texts))))
    language = build_language(request, recognizer, [*first, *further])
    new_references = None if lists.reference_file == lists.path else lists.references
    places = {} if lists.places or not reranked else stated_places(lists.path)
    writer = JsonWriter(reranked, new_references, places) if reranked else None

    def search(nbest: Nbest, writer: JsonWriter | None = None) -> Search:
        texts = nbest.references
        references = References(texts, nbest.reference_file, rules, request.missing) if texts else None
        found = ListSearch(nbest, references, language, rules, outside, writer)
        found.check_for_leaks(given)
        return found

    return (
        language,
        search(lists, writer),
        search(tuning) if tuning else None,
        ngram.weight if ngram else None,
    )


def _lattice_searches(
    models: list[Model], request: RescoreRequest, rules: ErrorRules, stack: ExitStack
) -> tuple[Language, Search, Search | None]:
    reason = (
        f"where {option('ngram')} is the first pass's model; {option('lm_weight')} is the network's share"
    )
    _refuse_options(request, _FOR_MIXING, f"not for lattices, {reason}")
    _refuse_options(request, ["nbest"], f"for lists; lattices have {option('write_lattices')}")
    request.refuse_outside_weights()
    for each in models:
        each._refuse_backward("the search of a lattice")
    ngram = Ngram.of(request.ngram, None, None) if request.ngram else None
    table = read_words(Path(request.words)) if request.words else None
    first = () if table else islice(read_lattices(Path(request.lists), None), _SAMPLED_LATTICES)
    sample = table.values() if table else [word for lattice in first for word in lattice.words if word]
    recognizer = Recognizer(rules.spoken(sample))
    scorers = (language_model(each, request.normalized) for each in models)
    language = build_language(request, recognizer, scorers, ngram)
    beam = math.inf if request.lattice_beam is None else request.lattice_beam
    limits = Limits(request.max_histories, request.merge, beam, least_merge=ngram.order - 1 if ngram else 0)
    reader = LatticeReader(table, request.acoustic_scale, limits, rules)

    def search(path: Name, ref: Name | None, written: Name | None = None) -> Search:
        references = read_references(ref or find_references(Path(path)), rules, request.missing)
        writer = (
            stack.enter_context(open_lattices(parse_destination(Path(written)), table)) if written else None
        )
        spool = stack.enter_context(open_spool())
        return LatticeSearch(Path(path), references, language, reader, spool, request.context, writer)

    tuning = search(request.tune, request.tune_ref) if request.tune else None
    if tuning and not tuning.references:
        raise _no_references(tuning.name)
    return language, search(request.lists, request.ref, request.write_lattices), tuning
