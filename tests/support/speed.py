"""A machine whose speed is a given, so that `nnlm init` times nothing and always makes the same plan."""

from nnlm.training import planning


def seconds_a_step(design):
    return design.step_tokens * design.size.blocks * design.size.width**2 * 1e-10


def fix_speed(monkeypatch):
    def measure(_, design, seconds):
        return planning.Costs(seconds_a_step(design), evaluated_token=2e-5, save=0.1), 1000

    monkeypatch.setattr(planning.Planner, "_measure", measure)
    monkeypatch.setattr("nnlm.training.project.perf_counter", lambda: 0.0)
