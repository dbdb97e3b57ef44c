"""Whether a run may go on under a new config."""

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from nnlm.config.run import Config, DataSettings, Decay
from nnlm.data.corpus.schema import TOKENS, Schema
from nnlm.errors import InputError, first_few, option
from nnlm.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_MAY_CHANGE = {
    "epochs",
    "max_steps",
    "checkpoint_every",
    "validate_every",
    "log_every",
    "recoveries",
    "check_learning",
}
_DATA_SETTINGS = ("normalize", "splice", "subsample", "augment")  # the rest is known by its content


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in ["type"] if old.get("type") != new.get("type") else old | new:
            yield from _differences(f"{key}.{name}", old.get(name), new.get(name))
    elif isinstance(old, list) and isinstance(new, list) and key.endswith("layers") and len(old) != len(new):
        yield f"{key} had {len(old)} entries, and now has {len(new)}"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{key}.{index}", *pair)
    elif old != new:
        yield f"{key} was {json.dumps(old):.80}, and is now {json.dumps(new):.80}"


def _vocabulary_differences(old: Schema, new: Schema) -> Iterator[str]:
    for name in old.keys() & new.keys():
        before, after = old[name].vocabulary or [], new[name].vocabulary or []
        for index, (was, now) in enumerate(zip_longest(before, after)):
            if was != now:
                sizes = f"it had {len(before):,} symbols, and now has {len(after):,}"
                change = (
                    sizes if len(before) != len(after) else f"symbol {index} was {was!r}, and is now {now!r}"
                )
                yield f"the vocabulary of '{name}' differs: {change}"
                break
    if TOKENS in old.keys() & new.keys():
        yield from _differences("the unknown word", old[TOKENS].units.unknown, new[TOKENS].units.unknown)


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Return the settings that cannot change during a run, by section."""
    data, training = config.data.plain(), config.training.plain()
    for effect in config.data.augment.folders if config.data.augment else ():
        data["augment"][effect]["path"] = "a folder"  # which is known by its content
    return {
        "model": config.model.plain(),
        "data": {key: data.get(key) for key in _DATA_SETTINGS} | {"reverse": config.data.reverse},
        "training": {key: value for key, value in training.items() if key not in _MAY_CHANGE},
    }


def _content_differences(config: Config, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for split in (key for key in {**old, **new} if key.partition(".")[0] in ("train", "valid", "test")):
        if old.get(split) == new.get(split):
            continue
        if split not in new:
            yield f"data.{split} was removed"
        elif split not in old:
            yield f"data.{split} was added"
        else:
            yield f"data.{split} ({config.data.paths[split]}) has other content"
    for key in (key for key in new if key.startswith("audio.") and old.get(key, new[key]) != new[key]):
        yield f"data.{key.removeprefix('audio.')} has other audio"
    if old.get("init_from") != new.get("init_from"):
        yield "init_from is another model, or was added or removed"
    elif old.get("vocabulary") != new.get("vocabulary"):
        yield "data.vocabulary has changed"


def _mixing_differences(old: DataSettings, new: DataSettings) -> Iterator[str]:
    for key, was in old.training.items():
        yield from _differences(f"data.{key}.weight", was.weight, new.training.get(key, was).weight)
    before, now = list(old.validation), list(new.validation)
    if sorted(before) == sorted(now) and before[:1] != now[:1]:
        yield f"the first validation set was data.{before[0]}, and is now data.{now[0]}"


def check_resumable(last: Checkpoint, config: Config, schema: Schema, digests: Mapping[str, str]) -> None:
    old, new = _fixed_settings(last.config), _fixed_settings(config)
    differences = [line for section in old for line in _differences(section, old[section], new[section])]
    differences += _mixing_differences(last.config.data, config.data)
    differences += _vocabulary_differences(last.graph.schema, schema)
    differences += _content_differences(config, last.progress.get("digests", {}), digests)
    if differences:
        raise InputError(
            f"{config.output} holds a different run: {first_few(differences)}. "
            f"Undo the change to resume it, or give another {option('output')}"
        )
    before, now = last.config.training, config.training
    if (before.epochs, before.max_steps) != (now.epochs, now.max_steps) and isinstance(now.schedule, Decay):
        log.info("the horizon has changed, so the %s schedule is recomputed for it", now.schedule.type)
