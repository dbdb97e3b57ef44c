"""Where `nnlm detect` puts its events: into lines or its report, and into a folder of audio."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import final

from nnlm.detection.events import Event
from nnlm.detection.wav_files import LiveSamples, PieceFolder, piece_name, undone_on_failure
from nnlm.errors import InputError, option
from nnlm.formats.ctm import event_line, events_format, events_header, segment_line
from nnlm.formats.manifests import Utterance
from nnlm.outputs import is_stream, open_output
from nnlm.requests.inference import DetectRequest


@final
class EventWriter:
    """It is told the recordings with `expect`, and then takes each event as soon as that is certain."""

    def __init__(self, request: DetectRequest, labels: Sequence[str], stack: ExitStack) -> None:
        self._channel, self._has_labels = request.channel, len(labels) > 1
        self._utterances: Mapping[str, Utterance] = {}
        self.listed: list[tuple[str, Event]] | None = None  # the events, if no output takes them
        self.live: LiveSamples | None = None  # for the caller to fill
        self._folder = None if request.write_audio is None else PieceFolder(request, labels, stack)
        if self._folder:
            stack.enter_context(undone_on_failure(self._folder))
            if request.sample_rate:
                self.live = LiveSamples(request.sample_rate)
                stack.callback(self.live.close)
        self._unsorted: list[bytes] | None = None  # Kaldi's segments wait here until all are known
        if request.output is None:
            self.listed = []
            return
        output = Path(request.output)
        self._form = events_format(output, request.format, request.starts)
        self._file = stack.enter_context(open_output(output, request.allow_pipes))
        self._file.write(events_header(self._form).encode())
        comes_in_order = request.sample_rate and not self._has_labels
        if self._form == "segments" and not (comes_in_order and is_stream(output)):
            self._unsorted = []

    def expect(self, keys: Sequence[str], utterances: Mapping[str, Utterance]) -> None:
        """Only recordings have `utterances`: neither features nor live samples do."""
        self._utterances = utterances
        if self._folder:
            if not utterances and not self.live:
                raise InputError(
                    f"{option('write_audio')} cuts recordings, and these are features; give audio"
                )
            self._folder.expect(keys)

    def take(self, key: str, event: Event) -> None:
        """A piece's file is complete before its line is written."""
        if self._folder and not event.is_start:
            if self.live:
                self._folder.write(key, event, self.live.piece(event))
            else:
                self._folder.cut(self._utterances[key], key, event)
        if self.listed is not None:
            self.listed.append((key, event))
        elif self._unsorted is not None:
            self._unsorted.append(self._line(key, event))
        else:
            self._file.write(self._line(key, event))
            self._file.flush()

    def finish(self) -> None:
        if self._unsorted:
            self._file.writelines(sorted(self._unsorted))  # by bytes, as in the C locale

    def _line(self, key: str, event: Event) -> bytes:
        if self._form != "segments":
            return event_line(self._form, key, event, self._channel).encode()
        name = piece_name(key, event, event.label if self._has_labels else None)
        within = self._utterances.get(key, Utterance(key, "")).segment
        return segment_line(name, within, event.start, event.end).encode()
