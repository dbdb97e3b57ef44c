"""Recordings to corpus."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from nnlm.data.speech.builder import Builder, SpeechSummary, build_corpus
from nnlm.data.speech.extraction import Extracted, Extractor
from nnlm.data.speech.frontend import Filterbank, Frontend
from nnlm.data.speech.recordings import Utterance, find_utterances, folder_label
from nnlm.data.speech.region_targets import RegionTargets
from nnlm.data.speech.sound import open_sound
from nnlm.data.speech.sources import Source
from nnlm.data.speech.targets import Targets
from nnlm.formats.kaldi_tables import TableEntry, is_command
from nnlm.formats.problems import BadUtterance
from nnlm.machine import usable_cores
from nnlm.progress import ProgressBar

log = logging.getLogger("nnlm")


def prepare_audio(
    sources: Sequence[Source],
    output: Path,
    frontend: Frontend = Frontend(),  # noqa: B008 (it is frozen)
    *,
    segments: Path | None = None,
    targets: Targets | None = None,
    skip_bad: bool = False,
    allow_pipes: bool = False,
    threads: int | None = None,
    channel: int | None = None,
    keep_audio: bool = False,
) -> SpeechSummary:
    """Write filterbanks as the stream `features`, which carries the frontend with its sample rate."""
    with build_corpus(sources, output, skip_bad, allow_pipes) as builder:
        found = find_utterances(sources, segments, builder, allow_pipes)
        regions = None
        if targets and targets.regions:
            regions = RegionTargets(targets.regions, targets.region_label)
        elif targets:
            builder.read_targets(targets, _own_targets(found, targets))
        utterances = [
            utterance._replace(channel=channel) if utterance.channel is None else utterance
            for utterance in found
            if builder.admit(utterance.key, utterance.where)
        ]
        builder.end_admission()
        if regions:
            regions.note_unmatched(found, builder.seen, builder.problems)
        rate = frontend.sample_rate or _first_rate(utterances, allow_pipes, output.parent)
        at_rate = frontend.model_copy(update={"sample_rate": rate})
        builder.frontend = at_rate.model_dump_json()
        extractor = Extractor(Filterbank(at_rate), allow_pipes, output.parent, keep_audio)
        jobs = _plan(utterances, extractor, builder, regions)
        builder.problems.stop_if_fatal()
        remarks = _write(jobs, extractor, builder, regions, threads or usable_cores())
        summary = builder.finish(regions.summary() if regions else None)
    remarks.warn(None if frontend.sample_rate else rate)
    return replace(summary, parts=[each.part for each in utterances if each.recording])


class _Remarks:
    """What is odd about recordings that could be read."""

    def __init__(self) -> None:
        self._rates: Counter[int] = Counter()
        self._cancelled: list[str] = []

    def note(self, key: str, extracted: Extracted) -> None:
        self._rates[extracted.rate] += 1
        if extracted.channels_cancel:
            self._cancelled.append(key)

    def warn(self, implied_rate: int | None) -> None:
        if implied_rate and set(self._rates) != {implied_rate}:
            counts = ", ".join(f"{count:,} at {rate} Hz" for rate, count in self._rates.most_common())
            log.warning(
                "the sample rates differ (%s), and all became the first's, %d Hz; choose with --sample-rate",
                counts,
                implied_rate,
            )
        if self._cancelled:
            others = f" and {len(self._cancelled) - 1:,} more" if len(self._cancelled) > 1 else ""
            log.warning(
                "the channels of %r%s cancel out when averaged; choose one, as with --channel 0",
                self._cancelled[0],
                others,
            )


def _own_targets(utterances: Sequence[Utterance], targets: Targets) -> list[TableEntry]:
    if targets.folder_labels:
        files = [each for each in utterances if not is_command(each.location)]
        return [TableEntry(each.key, folder_label(each), each.where) for each in files]
    return [TableEntry(each.key, each.text, each.where) for each in utterances if each.text is not None]


def _plan(
    utterances: Sequence[Utterance], extractor: Extractor, builder: Builder, regions: RegionTargets | None
) -> list[list[Utterance]]:
    """The jobs. Neighbouring segments share one if their recording must be decoded from its start.

    Headers show most problems before the long work, and those utterances get no job.
    """
    jobs = []
    for _, group in itertools.groupby(utterances, lambda utterance: utterance.location):
        neighbours = list(group)
        extents = extractor.measure(neighbours)
        if extents is None:
            jobs.append(neighbours)
            continue
        for utterance, extent in zip(neighbours, extents, strict=True):
            with builder.problems.noting(utterance.key, utterance.where):
                if isinstance(extent, BadUtterance):
                    raise extent
                builder.check_length(utterance.key, extent.frames)
                if regions:
                    regions.check(utterance, extent)
                jobs.append([utterance])
    return jobs


def _write(
    jobs: Sequence[list[Utterance]],
    extractor: Extractor,
    builder: Builder,
    regions: RegionTargets | None,
    threads: int,
) -> _Remarks:
    remarks, shift = _Remarks(), extractor.filterbank.frontend.shift_seconds
    bar = ProgressBar(total=sum(map(len, jobs)), unit=" utterances", disable=None, leave=False)
    with bar, closing(extractor.extract(jobs, threads)) as results:
        for utterance, outcome in results:
            with builder.problems.noting(utterance.key, utterance.where):
                if isinstance(outcome, BadUtterance):
                    raise outcome
                if regions:
                    regions.check(utterance, outcome.extent)
                builder.add(utterance.key, outcome.extent.frames, outcome.width, outcome.blocks())
                if regions:
                    builder.add_frame_labels(
                        regions.labels(utterance, outcome.extent, shift), regions.vocabulary
                    )
                if outcome.audio_bytes:
                    builder.add_audio(outcome.audio())
                remarks.note(utterance.key, outcome)
            bar.update()
    return remarks


def _first_rate(utterances: Sequence[Utterance], allow_pipes: bool, scratch: Path) -> int:
    for utterance in utterances:
        # A bad recording is reported when its turn comes.
        with suppress(BadUtterance), open_sound(utterance.location, allow_pipes, scratch) as sound:
            return sound.recorded_rate
    return 16_000  # none can be read, so any rate will do to say why
