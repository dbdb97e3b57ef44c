"""One training step: where its chunks come from, how it is recorded, and where its time goes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import final

import numpy as np

from nnlm.backend.device import Array, Call, Program, one_by_one, unrolled
from nnlm.backend.fusion import bytes_moved
from nnlm.backend.ops import Ops
from nnlm.backend.ranks import Ranks
from nnlm.config.run import Config, TrainingSettings
from nnlm.data.augment.settings import Augment, Placement
from nnlm.data.batching.aligned import AlignedExamples, longest_transcript
from nnlm.data.batching.chunker import Chunk, Chunker, ChunkSource, EpochSource
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.lanes import most_rows
from nnlm.data.batching.negatives import Labels, Selection, Surroundings
from nnlm.data.batching.short_clips import ShortClips, Surrounded
from nnlm.data.corpus.reader import Waveforms
from nnlm.errors import InputError, option
from nnlm.formats.labels import NO_LABEL
from nnlm.machine import usable_cores
from nnlm.metrics.evaluate import short_clips, with_clips_cut
from nnlm.network.checkpoint import NestedArrays
from nnlm.network.gradient_methods import Bptt, Rtrl
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Gradients, Parameters
from nnlm.network.storage import narrow_signals
from nnlm.optim.exchange import Exchange
from nnlm.optim.optimizer import Optimizer

_EPOCH_CHUNKS = 1 << 40  # more than any table has rows
_MOST_AUGMENTING_THREADS = 4  # since they share Python's lock with the step
_PROFILE_REPEATS = 15


def training_chunker(
    graph: Graph, examples: Examples, settings: TrainingSettings, own: range | None = None
) -> Chunker:
    frames = None if graph.trains_on_whole_sequences else settings.chunk_size
    if frames is None and settings.mode == "streamed":
        raise InputError(
            "training.mode: lookahead, ctc, maxpool and a null chunk_size take whole sequences; "
            "use 'unordered'"
        )
    if frames and settings.batch_frames:
        raise InputError(
            "training.batch_frames limits batches of whole sequences, and this model trains on chunks "
            "of batch_size x chunk_size frames; remove it, or set chunk_size: null"
        )
    return Chunker(
        examples,
        lanes=settings.batch_size,
        frames=frames,
        mode=settings.mode,
        seed=settings.seed,
        reset=settings.reset,
        random_offset=settings.random_offset,
        reset_share=settings.reset_share,
        hole_value=settings.hole_value,
        own=own,
        limit=settings.batch_frames,
    )


def _with_placement(augment: Augment | None, clips: ShortClips | None) -> Augment | None:
    """No pause can be made of an encoder's frames, so its short clips are placed by default."""
    if not (clips and clips.is_encoded):
        return augment
    if not augment:  # the spotter would need silence around its word, and equally bare clips would hide that
        raise InputError(
            "the keywords' clips are short, and an encoder's features cannot be given surroundings; "
            f"prepare the training corpora with {option('keep_audio')}, and set data.augment, if only to {{}}"
        )
    return augment.model_copy(update={"placement": augment.placement or Placement()})


def _surroundings(
    placement: Placement | None, labels: Labels | None, clips: ShortClips | None
) -> Surroundings:
    if not placement:
        return clips.drawn_lengths if clips else lambda lengths, _: lengths
    if not (labels and labels.is_only_target):
        raise InputError(
            f"data.augment.placement needs one stream of targets, with {NO_LABEL} for what is around a clip; "
            f"prepare the corpus with {option('labels')} or {option('regions')}, or leave it out"
        )
    from nnlm.data.augment.placement import drawn_margins  # SciPy is slow to import

    return lambda lengths, random: lengths + drawn_margins(placement, labels, lengths, random).sum(axis=1)


def training_source(
    graph: Graph,
    parts: Sequence[AlignedExamples],
    sounds: Mapping[str, Waveforms],
    config: Config,
    ranks: Ranks,
) -> ChunkSource:
    """`parts` are the examples of each corpus of `data.train`, and `sounds` are for `data.augment`."""
    data, settings = config.data, config.training
    chunker = partial(training_chunker, graph, settings=settings, own=ranks.lanes(settings.batch_size))
    weights = [each.weight for each in data.training.values()] if data.is_mixture else None
    labels, clips = Labels.among(graph.needs, graph.schema), short_clips(graph, parts)
    augment = _with_placement(data.augment, clips)
    placement = augment.placement if augment else None
    is_whole = graph.trains_on_whole_sequences or settings.chunk_size is None
    to_cut = labels if is_whole and labels and labels.is_only_target else None
    selection = Selection(
        parts, weights, chunker, settings.seed, to_cut, _surroundings(placement, labels, clips)
    )
    source = selection.source
    examples: Callable[[int], Examples] = selection.stretches
    if augment:
        from nnlm.data.augment.epochs import Augmenter  # SciPy is slow to import

        if settings.reset == "never" and (placement or augment.speed != (1, 1)):
            key = "placement" if placement else "speed"
            raise InputError(
                f"data.augment.{key} changes the epochs' length, so it needs training.reset: epoch"
            )
        threads = max(1, min(usable_cores() // (2 * ranks.size_on_node), _MOST_AUGMENTING_THREADS))
        augmenter = Augmenter(selection, augment, sounds, graph.framing, labels, settings.seed, threads)
        examples = augmenter.examples
        source = EpochSource(examples, chunker, max(chunker(each).frames for each in augmenter.at_longest()))
    if placement or not clips:
        return source
    frames = max(source.frames, clips.longest_surrounded)
    return EpochSource(
        lambda epoch: Surrounded(examples(epoch), clips, (settings.seed, epoch)), chunker, frames
    )


@final
class TrainingStep:
    """Steps count from 0. They neither allocate on the device nor wait for it."""

    def __init__(
        self,
        parameters: Parameters,
        settings: TrainingSettings,
        frames: int | None = None,
        labels: int | None = None,
    ) -> None:
        frames, lanes = frames or settings.chunk_size, settings.batch_size
        assert frames, "whole sequences need their greatest length"
        chunks = _EPOCH_CHUNKS if settings.accumulate == "epoch" else settings.accumulate
        parameters = parameters.at_precision(settings.precision)
        rows = partial(most_rows, frames, lanes, settings.batch_frames)
        gradients = Gradients(parameters, rows(lanes), chunks)
        self.optimizer = optimizer = Optimizer(parameters, gradients, settings)
        ops, ranks = parameters.ops, parameters.ops.device.ranks
        own = ranks.lanes(lanes)
        most_frames = rows(-(-lanes // ranks.size))
        exchange = Exchange(gradients, parameters.graph.parameters, most_frames) if ranks.size > 1 else None

        def update(random: Array) -> None:
            if exchange:
                exchange.sum(optimizer.status)
            ops.label = "(optimizer)"
            optimizer.update(random)

        self.engine: Bptt | Rtrl
        if settings.gradient == "rtrl":
            self.engine = Rtrl(parameters, gradients, lanes, optimizer.status, update)
        else:
            whole = parameters.graph.trains_on_whole_sequences or settings.chunk_size is None
            # NCCL needs all ranks to replay the same graph, and each would slide by its own lanes' holes.
            uses_nccl = ranks.size > 1 and not ops.device.uses_host_memory
            self.network = Network(
                parameters,
                frames,
                len(own),
                gradients,
                rows=rows(len(own)),
                labels=labels,
                error_clip=settings.error_clip,
                skip_frozen=True,
                narrow=narrow_signals(parameters, gradients),
                slides=not (whole or uses_nccl),
            )
            self.network.space.first_lane, self.network.space.all_lanes = own.start, lanes
            self.engine = Bptt(self.network, optimizer.status, update, whole)
        self._seed = settings.seed
        self._accumulated = 0

    def _random(self, number: int) -> tuple[int, int]:
        return self._seed + (self._accumulated << 32), number

    def accumulate(self, chunk: Chunk, number: int) -> None:
        """Add a chunk's gradient to that of the step to come."""
        self.engine.run(chunk, self._random(number), update=False)
        self._accumulated += 1

    def step(self, chunk: Chunk, number: int, learning_rate: float) -> None:
        self.optimizer.set_rate(learning_rate)
        self.engine.run(chunk, self._random(number), update=True)
        self._accumulated = 0

    def read_state(self) -> NestedArrays:
        return {"optimizer": self.optimizer.read_state(), "carried": self.engine.read_state()}

    def write_state(self, state: NestedArrays) -> None:
        self.optimizer.write_state(state["optimizer"])
        self.engine.write_state(state["carried"])


def _median_seconds(ops: Ops, programs: list[Program]) -> list[float]:
    """The programs take turns, so that each finds the caches as the one before it leaves them."""
    marker = ops.zeros(1)
    seconds = np.zeros((_PROFILE_REPEATS, len(programs)))
    for repeat in range(_PROFILE_REPEATS):
        for index, program in enumerate(programs):
            start = perf_counter()
            program()
            ops.read(marker)  # waits for the device
            seconds[repeat, index] = perf_counter() - start
    return list(np.median(seconds, axis=0))


def _table(title: str, names: list[str], seconds: list[float]) -> str:
    """Sum the calls' seconds by name, and list the slowest first."""
    calls = Counter(names)
    totals = dict.fromkeys(names, 0.0)
    for name, taken in zip(names, seconds, strict=True):
        totals[name] += taken
    width = max(map(len, [title, *names]))
    lines = [f"{title:{width}}  {'calls':>6} {'ms':>9} {'share':>7}"]
    for name, taken in sorted(totals.items(), key=lambda item: -item[1]):
        lines.append(f"{name:{width}}  {calls[name]:6} {1000 * taken:9.3f} {taken / sum(seconds):7.1%}")
    return "\n".join(lines)


def profile(ops: Ops, graph: Graph, examples: AlignedExamples, settings: TrainingSettings) -> str:
    """Each call is run and waited for alone, so small ones look slower than they are in a real step."""
    parameters = Parameters(ops, graph)  # the run's own weights and buffers are left alone
    parameters.initialize(settings.seed)
    chunker = training_chunker(graph, with_clips_cut(graph, examples), settings)
    step = TrainingStep(parameters, settings, chunker.frames, longest_transcript(examples))
    recording = step.engine.calls(next(chunker.epoch(0)))
    items = list(one_by_one(recording))
    *taken, whole = _median_seconds(
        ops, [*(ops.device.compile([item]) for item in items), ops.device.compile(recording)]
    )
    calls, seconds = list[Call](), list[float]()
    for item, total in zip(items, taken, strict=True):
        turns = list(unrolled([item]))
        calls += turns
        seconds += [total / len(turns)] * len(turns)
    launches = list(unrolled(ops.device.launches(recording)))
    moved = sum(map(bytes_moved, launches))
    if isinstance(step.engine, Bptt):
        moved += step.engine.slider.bytes_moved()
    heading = (
        f"one step on {ops.device.description}: {1000 * whole:.3f} ms in {len(calls):,} calls\n"
        f"{len(launches):,} launches move {moved / 1e6:,.1f} MB"
    )
    by_layer = _table("layer", [call.label for call in calls], seconds)
    # A fused call goes by its first member, and counts for that one's layer.
    operations = [f"{call.members[0].kernel}+" if call.members else call.kernel for call in calls]
    return "\n\n".join([heading, by_layer, _table("operation", operations, seconds)])
