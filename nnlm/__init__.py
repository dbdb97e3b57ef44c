"""A trainer of FSMN, recurrent and NCE language and speech models."""

import importlib
from typing import TYPE_CHECKING, Any

from nnlm.errors import InputError as InputError
from nnlm.errors import RunError as RunError

if TYPE_CHECKING:  # an editor reads these; a running program imports each name when it first uses it
    from nnlm.api.aligning import write_word_times as write_word_times
    from nnlm.api.decoder import Decoder as Decoder
    from nnlm.api.decoder import decode as decode
    from nnlm.api.detector import Detector as Detector
    from nnlm.api.estimating import ngram as ngram
    from nnlm.api.model import Model as Model
    from nnlm.api.model import load as load
    from nnlm.api.preparing import prepare_audio as prepare_audio
    from nnlm.api.searching import rescore as rescore
    from nnlm.api.training import build as build
    from nnlm.api.training import info as info
    from nnlm.api.training import init as init
    from nnlm.api.training import plot as plot
    from nnlm.api.training import run_training as run_training
    from nnlm.api.training import schema as schema
    from nnlm.api.training import train as train
    from nnlm.data.speech.kaldi import prepare_kaldi as prepare_kaldi
    from nnlm.data.tables import prepare_table as prepare_table
    from nnlm.data.text.prepare import prepare_text as prepare_text
    from nnlm.detection.events import Event as Event
    from nnlm.detection.report import DetectionInterrupted as DetectionInterrupted
    from nnlm.detection.report import DetectionReport as DetectionReport
    from nnlm.export.job import ExportReport as ExportReport
    from nnlm.lm.cache import Cache as Cache
    from nnlm.lm.dynamic import Dynamic as Dynamic
    from nnlm.lm.ngram import Ngram as Ngram
    from nnlm.metrics.reports import EvaluationReport as EvaluationReport
    from nnlm.runtime.stepping import State as State
    from nnlm.search.tally import SearchReport as SearchReport

_MODULES = {
    "api.aligning": ["write_word_times"],
    "api.decoder": ["Decoder", "decode"],
    "api.detector": ["Detector"],
    "api.estimating": ["ngram"],
    "api.model": ["Model", "load"],
    "api.preparing": ["prepare_audio"],
    "api.searching": ["rescore"],
    "api.training": ["build", "info", "init", "plot", "run_training", "schema", "train"],
    "data.speech.kaldi": ["prepare_kaldi"],
    "data.tables": ["prepare_table"],
    "data.text.prepare": ["prepare_text"],
    "detection.events": ["Event"],
    "detection.report": ["DetectionInterrupted", "DetectionReport"],
    "export.job": ["ExportReport"],
    "lm.cache": ["Cache"],
    "lm.dynamic": ["Dynamic"],
    "lm.ngram": ["Ngram"],
    "metrics.reports": ["EvaluationReport"],
    "runtime.stepping": ["State"],
    "search.tally": ["SearchReport"],
}

if not TYPE_CHECKING:  # or a misspelled name would pass as Any
    __all__ = ["InputError", "RunError", *(name for names in _MODULES.values() for name in names)]

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"nnlm.{module}"), name)
        raise AttributeError(f"module 'nnlm' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
