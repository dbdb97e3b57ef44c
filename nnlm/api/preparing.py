"""Making a corpus of recordings, with the features that the options ask for or with those of a model."""

from pathlib import Path

from nnlm.data.corpus.schema import FEATURES, TARGETS, Schema
from nnlm.data.speech.audio import FRONTEND_OPTIONS, AudioImporter, requested_frontend
from nnlm.data.speech.frontend import Frontend
from nnlm.data.speech.importer import SpeechCorpusReport, open_inputs
from nnlm.errors import InputError, option
from nnlm.formats.labels import NO_LABEL, SPEECH
from nnlm.requests.base import takes
from nnlm.requests.preparing import PrepareAudioRequest


@takes(PrepareAudioRequest)
def prepare_audio(request: PrepareAudioRequest) -> SpeechCorpusReport:
    """Build a corpus of log mel filterbanks, or an encoder's features, from recordings or lists of them."""
    frontend, labels = requested_frontend(request), list[str]()
    if request.like:
        from nnlm.network.checkpoint import load_model

        schema = load_model(Path(request.like)).graph.schema
        frontend = _models_frontend(schema, request)
        labels = (schema[TARGETS].vocabulary or []) if TARGETS in schema else []
    with open_inputs(request, "audio") as sources:
        return AudioImporter(request, sources).run(
            frontend, labels if {NO_LABEL, SPEECH} <= {*labels} else ()
        )


def _models_frontend(schema: Schema, request: PrepareAudioRequest) -> Frontend:
    if FEATURES not in schema or not (saved := schema[FEATURES].frontend):
        raise InputError(
            f"{request.like} does not read features that `nnlm prepare audio` made; "
            f"give {option('like')} a model that does"
        )
    frontend = Frontend.model_validate_json(saved)
    own, other = (
        frontend.model_dump(),
        f"the encoder {frontend.encoder}" if frontend.encoder else "no encoder",
    )
    for name in filter(request.is_given, FRONTEND_OPTIONS):
        if (given := getattr(request, name)) != own.get(name):
            raise InputError(
                f"{option(name, given)}: {request.like} has {own.get(name, other)}; leave it out"
            )
    return frontend
