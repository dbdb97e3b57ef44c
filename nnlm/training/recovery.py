"""Where a run goes back to after a divergence or a collapse.

No choice here depends on when the run was stopped, so a resumed run recovers in the same way.
"""

from dataclasses import replace

from pydantic import TypeAdapter

from nnlm.config.run import Config
from nnlm.errors import RunError
from nnlm.network.checkpoint import Tree, load_checkpoint
from nnlm.network.graph import Graph
from nnlm.training.adapt import starting_values
from nnlm.training.folder import RunFolder
from nnlm.training.progress import RECOVERY_RATE, Progress
from nnlm.training.source_model import load_source


class Setback(Exception):
    """All ranks raise it at the same step."""


def starting_weights(config: Config, graph: Graph) -> Tree | None:
    """None if `init_from` has been deleted."""
    if config.init_from and not config.init_from.exists():
        return None
    return dict(starting_values(config, graph, load_source(config)))


def go_back(config: Config, graph: Graph, failed: Progress, cause: str) -> tuple[Tree, Progress]:
    """To the latest scheduled save since a validation, else to the best model, else to the start."""
    folder = RunFolder(config.output)
    has_good_model = failed.best_step > 0 and not failed.best_flaw
    if failed.recoveries >= config.training.recoveries:
        if failed.recoveries:
            cause += f", even at 1/{RECOVERY_RATE**-failed.recoveries:.0f} of the rate"
        if has_good_model:
            cause += f"; {folder.best} has the last good weights, of step {failed.best_step}"
        raise RunError(
            f"{cause}. Check the data, or try a lower learning rate and a longer run, in a new folder"
        )

    has_interim = failed.has_interim and folder.interim.exists()
    if has_interim or has_good_model:
        saved = load_checkpoint(folder.interim if has_interim else folder.best)
        weights, progress = saved.parameters, TypeAdapter(Progress).validate_python(saved.progress)
        if not has_interim:
            progress.validations += 1  # best.h5 was saved before its own was counted
    elif start := starting_weights(config, graph):
        # best.h5 stays until the new attempt does better.
        weights, progress = (
            start,
            Progress(best=failed.best, best_step=failed.best_step, best_flaw=failed.best_flaw),
        )
    else:
        raise RunError(f"{cause}; to start again at a lower rate, restore {config.init_from}")
    return weights, replace(
        progress,
        digests=failed.digests,
        seconds=failed.seconds,
        starting_loss=failed.starting_loss,
        unlearned_loss=failed.unlearned_loss,
        recoveries=failed.recoveries + 1,
        has_interim=False,  # its weights were only finite, so a second setback goes further back
    )
