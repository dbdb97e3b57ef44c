"""Whether a run may go on under a new config."""

import json
import logging
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from nnlm.config.run import Config, Decay
from nnlm.data.corpus.schema import Schema
from nnlm.errors import InputError
from nnlm.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_MAY_CHANGE = {"epochs", "max_steps", "checkpoint_every", "validate_every", "log_every"}
_DATA_SETTINGS = ("normalize", "splice", "subsample")  # the rest is known by its content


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


def check_resumable(last: Checkpoint, config: Config, schema: Schema, digests: Mapping[str, str]) -> None:
    old, new = last.config, config
    training = [{k: v for k, v in c.training.plain().items() if k not in _MAY_CHANGE} for c in (old, new)]
    differences = [
        *_differences("model", old.model.plain(), new.model.plain()),
        *_differences("data", *({key: c.data.plain()[key] for key in _DATA_SETTINGS} for c in (old, new))),
        *_differences("training", *training),
        *_vocabulary_differences(last.graph.schema, schema),
    ]
    saved = last.progress.get("digests", {})
    for split in ("train", "valid", "test"):
        was, now = saved.get(split), digests.get(split)
        if was != now:
            path = getattr(new.data, split)
            change = "was removed" if not now else f"({path}) has other content" if was else "was added"
            differences.append(f"data.{split} {change}")
    if saved.get("init_from") != digests.get("init_from"):
        differences.append("init_from is another model, or was added or removed")
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise InputError(
            f"{config.output} holds a different run: {'; '.join(differences[:5])}{more}. "
            "Undo the change to resume it, or give another --output"
        )
    horizons = [(c.training.epochs, c.training.max_steps) for c in (old, new)]
    if horizons[0] != horizons[1] and isinstance(new.training.schedule, Decay):
        log.info(
            "the horizon has changed, so the %s schedule is recomputed for it", new.training.schedule.type
        )
