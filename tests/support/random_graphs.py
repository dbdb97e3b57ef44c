"""Models for real-valued data, wired at random with delays and loops."""

import random

_LAYERS = 6
_BOUNDED = (
    "linear, size: 3, activation: tanh",
    "rnn, size: 3",
    "gru, size: 3",
    "lstm, size: 3",
    "lstm, size: 2, projection: 3",
)
_FILTERS = (
    "memory, order: 2",
    "memory, order: 1, stride: 2, filter: scalar",
    "fofe",
    "rmsnorm, epsilon: 0.5",
)
_ELEMENTWISE = ("add", "multiply")


def random_graph(seed):
    """Each layer is three wide and reads the one before. Each loop has a bounded layer, so none blows up."""
    rng = random.Random(seed)
    kinds = [rng.choice(rng.choice([_BOUNDED, _BOUNDED, _FILTERS, _ELEMENTWISE])) for _ in range(_LAYERS)]
    names, lines, delayed = ["features", *(f"n{at}" for at in range(_LAYERS))], [], {}
    bounded = [name for name, kind in zip(names[1:], kinds, strict=True) if kind in _BOUNDED]

    def read(name, lags):
        if lag := rng.choice(lags):
            delayed[name] = round(rng.uniform(-1, 1), 2)
        return f"{name}@-{lag}" if lag else name

    for at, kind in enumerate(kinds):
        earlier, sources = names[: at + 1], [read(names[at], (0, 0, 0, 1))]
        choices = [*names, "y", "targets"] if kind in _BOUNDED else earlier + bounded
        for name in rng.choices(choices, k=0 if kind in _FILTERS else rng.randint(1, 2)):
            sources.append(read(name, (0, 0, 1, 5) if name in earlier else (1, 1, 2, 5)))
        lines.append(f"name: {names[at + 1]}, type: {kind}, from: [{', '.join(sources)}]")
    lines += ["name: y, type: mse", f"type: softmax, target: labels, from: {read(rng.choice(names), (0, 1))}"]
    initial = {name: value for name, value in delayed.items() if value > 0}
    return *lines, f"initial: {initial}", f"warmup: {rng.choice((0, 0, 2))}"
