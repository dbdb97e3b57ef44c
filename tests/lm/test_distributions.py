"""Every command that uses a language model gives it probabilities that sum to one, mixed or not."""

import json
from pathlib import Path

import h5py
import numpy as np
import onnxruntime
import pytest
from every_command import TAKE_CTC, TAKE_SPEECH, commands_with
from language_rig import Opened, generate, score, vocabulary
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, train

from nnlm import Decoder, Ngram, load
from nnlm.lm.base import Tree

pytestmark = pytest.mark.usefixtures("project")

# It lacks three of the network's words, and has two others. Its probabilities sum to one.
NGRAM = {"</s>": 0.1, "a": 0.2, "b": 0.1, "yak": 0.3, "gnu": 0.1, "<unk>": 0.2}
OUTCOMES = ["</s>", "a", "b", "c", "d", "é", "neither-knows-this"]


@pytest.fixture(autouse=True)
def _models(trained):
    lines = [f"{np.log10(probability)} {word}" for word, probability in NGRAM.items()]
    Path("lm.arpa").write_text("\n".join(["\\data\\", "ngram 1=6", "\\1-grams:", *lines, "\\end\\"]))


def by_score(words, options):
    return [
        float(line.split()[0])
        for line in score("\n".join(words), "--per-token", *options).stdout.splitlines()
    ]


def by_eval(words, options):
    totals = []
    for word in words:
        Path("line.txt").write_text(f"a {word} a\n", "utf-8")
        totals.append(evaluate("run", "line.txt", *options)["log_prob"])
    printed = score("".join(f"a {word} a\n" for word in words), "--per-token", *options).stdout.splitlines()
    return np.array(totals) - np.delete(np.loadtxt(printed), 1, axis=1).sum(1)


def by_rescore(words, options):
    """Each word's hypothesis has rivals of known total, a little above and below what it should have."""
    lines = [f"a {word} a" for word in words]
    tokens = np.loadtxt(score("\n".join(lines), "--per-token", *options).stdout.splitlines())
    opened, steps = Opened.network(more_words=NGRAM if options else ()), np.arange(-10, 11) * 1e-3
    rival = opened([], [float(score("\n", *options).stdout)]).sum()
    Path("lists").mkdir()
    cases = [
        (f"u{at}_{k}", line, opened(line.split(), tokens[at]).sum() - rival + step)
        for at, line in enumerate(lines)
        for k, step in enumerate(steps)
    ]
    Path("lists/text").write_text("".join(f"{key}-1\n{key}-2 {line}\n" for key, line, _ in cases), "utf-8")
    Path("lists/ac_cost").write_text("".join(f"{key}-1 0\n{key}-2 {cost}\n" for key, _, cost in cases))
    best = json.loads(nnlm("rescore", "run", "lists", "--lm-weight=1", "--json", *options, *ONE_CORE).stdout)[
        "best"
    ]
    wins = np.reshape([bool(best[key]) for key, _, _ in cases], (len(words), -1)).sum(1)
    return tokens[:, 1] + (wins - 10.5) * 1e-3


def by_predict(words, options):
    nnlm("predict", "run", "test.txt", "-o", "out.h5", *ONE_CORE)
    with h5py.File("out.h5") as file:
        return file["output/data"][3]


def by_export(words, options):
    nnlm("export", "run", "lm.onnx")
    session = onnxruntime.InferenceSession("lm.onnx")
    states = {each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in session.get_inputs()[1:]}
    return session.run(["log_probs"], {"tokens": np.array([[0, 2]])} | states)[0][0, -1]


LOG_PROBS = {
    "score": by_score,
    "eval": by_eval,
    "rescore": by_rescore,
    "predict": by_predict,
    "export": by_export,
}
CASES = [
    (command, False) for command in commands_with("checkpoint") if command not in {"generate", *TAKE_SPEECH}
]
CASES += [(command, True) for command in commands_with("ngram") if command not in TAKE_CTC]


@pytest.mark.parametrize(("command", "mixed"), CASES)
def test_probabilities_sum_to_one(command, mixed):
    words, options = ([*OUTCOMES, "yak", "gnu"], ["--ngram=lm.arpa"]) if mixed else (OUTCOMES, [])
    tolerance = 1e-3 if command == "rescore" else 1e-4
    assert np.exp(LOG_PROBS[command](words, options)).sum() == approx(1, abs=tolerance)


def test_a_decoders_mixture_sums_to_one_with_what_it_keeps_for_unknown_words():
    """Each model's `<unk>` stands for all the words that can be spelled, so none of them gets much of it."""
    model, ngram = load("run", device="cpu", threads=1), Ngram("lm.arpa")
    ngram.weight = 0.3
    language = Decoder(["<blank>", "|", *"abcdégknuy"], lm=model, ngram=ngram)._settings.words.language
    words = ["</s>", *OUTCOMES[1:-1], "yak", "gnu"]
    costs, _ = language.word_costs(Tree([language.start()], [0] * len(words), words), [True])
    left = 1.0  # for the words that neither model lists
    for part, share in zip(language.models["lm_weight"].models, (0.7, 0.3), strict=True):
        (log_prob,), _ = part.score(Tree([part.start()], [0], ["nuy"]))
        unknown = np.exp(log_prob + part.spelling.cost("nuy"))
        spelled = sum(np.exp(-part.spelling.cost(word)) for word in words if word not in part.symbols)
        left -= share * unknown * (1 - spelled)
    assert np.exp(-costs["lm_weight"]).sum() == approx(left, abs=1e-4)


def test_a_mixture_keeps_what_the_network_gives_to_a_listed_start_marker():
    Path("words.txt").write_text("\n".join(["<s>", *OUTCOMES[:-1]]), "utf-8")
    train("data.vocabulary={file: words.txt}", "output=listed", max_steps=1)
    words = [*OUTCOMES, "<s>", "yak", "gnu"]
    text = "".join(f"a {word} a\n" for word in words)
    printed = nnlm("score", "listed", "--per-token", "--ngram=lm.arpa", *ONE_CORE, stdin=text).stdout
    assert np.exp(np.loadtxt(printed.splitlines())[:, 1]).sum() == approx(1, abs=5e-5)


def test_sampling_draws_from_those_probabilities():
    first_words = [
        line.split()[0] if line else "</s>" for line in generate("-n1500", "--max-tokens=1", "--seed=0")
    ]
    words = vocabulary()
    shares = [first_words.count(word) / len(first_words) for word in words]
    assert shares == approx(np.exp(by_score(words, [])), abs=0.04)
