"""A model's figures on a corpus."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple, final

import numpy as np
from pydantic import ValidationError

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.chunker import Chunk
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.mixture import Stretches
from nnlm.data.batching.negatives import Labels, evenly_cut
from nnlm.data.batching.short_clips import ShortClips, Surrounded
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, MASKS, NEXT, TOKENS
from nnlm.data.speech.frontend import CLOSING_PAUSE, SHORT_CLIP, Frontend
from nnlm.data.text.units import Units
from nnlm.errors import InputError
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.output import Task
from nnlm.metrics.errors import ErrorRules
from nnlm.metrics.figures import Figures, Frames, PriorOutputs, figures_for, perplexity
from nnlm.metrics.reports import (
    CacheReport,
    DynamicReport,
    Evaluation,
    Headline,
    MixtureReport,
    PerplexityReport,
    PerWord,
)
from nnlm.network.graph import Graph
from nnlm.network.nodes import model_error
from nnlm.runtime.outputs import Outputs
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.sweep import Mode

_ROWS = 1024  # it keeps few numbers a frame, so it can afford chunks that need less Python
_LONGEST_WORDS = 15  # symbols on average; a text with longer "words" is not divided into words
_LANES, _MOST_WHOLE_ROWS = 16, 1 << 15
_ALL_FRAMES = ""  # in place of a mask's name


def check_output_names(graph: Graph) -> None:
    """Further outputs' figures nest under their names, beside those of the first."""
    first, *others = graph.outputs
    taken = {"data", "step", "mode", "sequences", "loss", "tokens", "perplexity", "error_unit", *MASKS}
    taken |= figures_for(graph.outputs[first], graph.schema).report().plain().keys()
    if graph.task(first) is Task.TEXT:
        extras: list[type] = [MixtureReport, CacheReport, DynamicReport]
        if graph.schema[TOKENS].units.kind != "words":
            extras.append(PerWord)
        taken |= {field.name for extra in extras for field in fields(extra)}
    for name in others:
        if name in taken:
            raise model_error(name, "reports use this name for something else; choose another")


def with_per_word(evaluation: Evaluation, corpus: Corpus) -> Evaluation:
    """Add the perplexity a word, if the corpus is of characters or pieces."""
    report, words, tokens = evaluation.first, corpus.attributes.get("words", ""), corpus.streams.get(TOKENS)
    if not isinstance(report, PerplexityReport) or tokens is None:
        return evaluation
    if not words.isdecimal() and Units(tokens.frontend).kind == "words":
        return evaluation
    count = int(words) + (evaluation.sequences or 0) if words.isdecimal() else 0
    if report.tokens > _LONGEST_WORDS * count:
        return replace(evaluation, per_word=PerWord(None, None))
    if dynamic := evaluation.dynamic:
        dynamic = replace(dynamic, perplexity_per_word_dynamic=perplexity(dynamic.log_prob_dynamic, count))
    return replace(evaluation, per_word=PerWord(count, perplexity(report.log_prob, count)), dynamic=dynamic)


def with_oov_penalty(evaluation: Evaluation, penalty: float) -> Evaluation:
    """Take `penalty` off the log-probability of each OOV."""

    def penalized(log_prob: float, text: PerplexityReport) -> tuple[float, float | None]:
        total = log_prob - penalty * text.oov
        return total, perplexity(total, text.tokens)

    texts = {name: each for name, each in evaluation.outputs.items() if isinstance(each, PerplexityReport)}
    if not texts:
        return evaluation
    outputs, first = dict(evaluation.outputs), next(iter(texts.values()))
    for name, text in texts.items():
        total, figure = penalized(text.log_prob, text)
        outputs[name] = replace(text, log_prob=total, perplexity=figure)
    if (headline := evaluation.headline).name == "perplexity":
        headline = replace(headline, value=penalized(first.log_prob, first)[1])
    if cache := evaluation.cache:
        total, figure = penalized(cache.log_prob_with_cache, first)
        cache = replace(cache, log_prob_with_cache=total, perplexity_with_cache=figure)
    if dynamic := evaluation.dynamic:
        total, figure = penalized(dynamic.log_prob_dynamic, first)
        dynamic = replace(dynamic, log_prob_dynamic=total, perplexity_dynamic=figure)
    masks = {name: with_oov_penalty(each, penalty) for name, each in evaluation.masks.items()}
    return replace(evaluation, outputs=outputs, headline=headline, cache=cache, dynamic=dynamic, masks=masks)


def goes_by_perplexity(graph: Graph) -> bool:
    """Plain language models are compared by perplexity, and all others by their training loss."""
    return all(graph.task(name) is Task.TEXT for name in graph.outputs) and not graph.needs.weights


def _is_spotter(graph: Graph) -> bool:
    return [graph.task(name) for name in graph.outputs] == [Task.KEYWORD]


def short_clips(graph: Graph, parts: Sequence[AlignedExamples]) -> ShortClips | None:
    """Describe a spotter's clips, if most keywords' clips end before `earliest` or are short in seconds."""
    output, features = next(iter(graph.outputs.values())), graph.framing
    if not _is_spotter(graph) or graph.needs.inputs != [FEATURES] or features.symbolic:
        return None
    none, earliest, found = graph.schema[output.stream].symbols.index(NO_LABEL), output.pooling().earliest, []
    for part in parts:
        filled = np.flatnonzero(lengths := np.diff(part.offsets))
        labels = part.readers[output.stream](filled, np.zeros_like(filled))
        found.append(lengths[filled[(labels >= 0) & (labels != none)]])
    clips, most = ShortClips(output.stream, none, np.concatenate(found), earliest, features), float(earliest)
    with suppress(ValidationError):  # only nnlm's own features say how long a frame is
        frontend = Frontend.model_validate_json(features.frontend or "")
        seconds = SHORT_CLIP + (CLOSING_PAUSE if frontend.encoder else 0)
        most = max(most, seconds / (frontend.frame_shift / 1000 * features.subsample))
        clips = clips._replace(is_encoded=bool(frontend.encoder))
    return clips if len(clips.lengths) and clips.typical <= most else None


def with_clips_cut(graph: Graph, examples: AlignedExamples) -> Examples:
    """A spotter's loss is by the clip, so its long negatives are cut as they are in training."""
    labels = Labels.among(graph.needs, graph.schema) if _is_spotter(graph) else None
    return evenly_cut(examples, labels) if labels else examples


def as_evaluated(graph: Graph, examples: AlignedExamples) -> tuple[Examples, dict[int, int]]:
    """Short clips are judged in surroundings, or a spotter that needs their edges would seem to work.

    Also return the recording of each clip that was cut from a long negative.
    """
    clips, cut = short_clips(graph, [examples]), with_clips_cut(graph, examples)
    cut_from = cut.partial_origins() if isinstance(cut, Stretches) else {}
    return Surrounded(cut, clips, None) if clips else cut, cut_from


def evaluation_lanes(graph: Graph, examples: Examples) -> int:
    """Every lane of whole sequences needs room for the longest, so long ones get few lanes."""
    examples = with_clips_cut(graph, examples) if isinstance(examples, AlignedExamples) else examples
    lengths = np.diff(examples.offsets)
    whole = graph.needs.transcripts or graph.latency is None
    fitting = _MOST_WHOLE_ROWS // int(lengths.max(initial=1)) if whole else _LANES
    return max(1, min(_LANES, len(lengths), fitting))


@final
class Evaluator:
    """It is planned once for its examples, and run whenever the weights have changed."""

    def __init__(
        self,
        runtime: Runtime,
        examples: Examples,
        mode: Mode,
        lanes: int | None = None,
        frames: int | None = None,
        rules: ErrorRules | None = None,
    ) -> None:
        self._graph, self._rules = runtime.graph, rules
        self._references = examples.transcripts if isinstance(examples, AlignedExamples) else {}
        whole = bool(self._graph.needs.transcripts)  # their loss is of a whole utterance
        self._sequences, self._cut_from = int(np.count_nonzero(np.diff(examples.offsets))), dict[int, int]()
        if isinstance(examples, AlignedExamples):
            examples, self._cut_from = as_evaluated(self._graph, examples)
        self.sweep = runtime.sweep(examples, mode, lanes, frames, rows=_ROWS, whole=whole)

    def reserve(self) -> None:
        """Take now the memory that the first evaluation would, or raise MemoryError."""
        network, read_back = self.sweep.network, 0
        for name, reader in self.sweep.readers.items():
            task = self._graph.task(name)
            reader.record(reader.output.summarize if task is Task.TEXT else reader.output.predict)
            if task is Task.TRANSCRIPT:
                reader.record(reader.output.transcript_losses)
            read_back += 0 if task is Task.TEXT else self._graph.nodes[name].width
        if network.ops.device.uses_host_memory:  # a trial of the room for two copies of the predictions
            network.ops.zeros(network.space.frames * network.space.lanes, 2 * read_back)

    def evaluate(self, priors: Mapping[str, HostArray] | None = None) -> Evaluation:
        """With `priors`, the network does not run, and each output predicts its prior at every frame."""
        chunks: Iterable[tuple[Chunk, Mapping[str, Outputs | PriorOutputs]]] = self.sweep
        if priors:
            chunks = (
                (chunk, {name: PriorOutputs(prior, chunk) for name, prior in priors.items()})
                for chunk in self.sweep.chunks()
            )
        left = np.diff(self.sweep.examples.offsets)
        figures = defaultdict[str, dict[str, Figures]](self._new_figures)
        with np.errstate(all="ignore"):  # a model that has diverged gives NaN, which the caller reports
            for chunk, found in chunks:
                sequences, counts = np.unique(chunk.sequence[chunk.mask], return_counts=True)
                left[sequences] -= counts
                ended = sequences[left[sequences] == 0].tolist()
                scored = chunk.position >= self._graph.warmup
                masks = {name: scored & chunk.streams[name] for name in MASKS if name in chunk.streams}
                for mask, counted in ({_ALL_FRAMES: scored} | masks).items():
                    for name, each in figures[mask].items():
                        each.add(found[name], Frames(chunk, counted))
                        each.finish(ended)
        return replace(
            self._sum_up(figures.pop(_ALL_FRAMES)),
            mode=self.sweep.mode,
            sequences=self._sequences,
            masks={mask: self._sum_up(each) for mask, each in figures.items()},
        )

    def _new_figures(self) -> dict[str, Figures]:
        return {
            name: figures_for(
                output, self._graph.schema, self._references.get(output.stream), self._rules, self._cut_from
            )
            for name, output in self._graph.outputs.items()
        }

    def _sum_up(self, figures: Mapping[str, Figures]) -> Evaluation:
        reports = {name: each.report() for name, each in figures.items()}
        first = next(iter(reports.values()))
        if isinstance(first, PerplexityReport) and goes_by_perplexity(self._graph):
            return Evaluation(reports, Headline("perplexity", first.perplexity))
        loss = sum(each.loss for each in figures.values())
        count = sum(each.count for each in figures.values())
        return Evaluation(reports, Headline("loss", loss / count if count else None))


class Tokens(NamedTuple):
    """The real frames of one chunk."""

    frames: Frames
    log_probs: HostArray
    found: Outputs


@final
class TokenSweep:
    """It gives a language model's log-probability for each token of a corpus, to mix with another model's.

    `partner` names the other model, for a message.
    """

    def __init__(
        self,
        runtime: Runtime,
        corpus: Corpus,
        mode: Mode,
        partner: str,
        lanes: int | None = None,
        frames: int | None = None,
    ) -> None:
        self.output, self.corpus, self.mode = runtime.language_output(), corpus, mode
        self.ops = runtime.ops
        self.spec = runtime.graph.schema[TOKENS]
        self.examples = runtime.graph.examples(corpus)
        if self.examples.masks or runtime.graph.warmup:
            raise InputError(
                f"{corpus.path}: {partner} cannot be combined with masks or a warm-up; give plain text"
            )
        self._sweep = Evaluator(runtime, self.examples, mode, lanes, frames).sweep

    def __iter__(self) -> Iterator[Tokens]:
        for chunk, outputs in self._sweep:
            frames, found = Frames(chunk, chunk.mask), outputs[self.output]
            yield Tokens(frames, found.log_probs(frames.rows, frames.stream(NEXT)), found)
