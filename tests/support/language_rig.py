"""Scoring as a user would, a small n-gram, and the tiny project's model worked out in NumPy."""

from pathlib import Path

import numpy as np
from runs import ONE_CORE, nnlm
from series import weights

from nnlm.lm.spelling import Spelling, folded
from nnlm.network.checkpoint import load_checkpoint

CPU = {"device": "cpu", "threads": 1}

# Base-10 logs: each word's probability and backoff weight, and the bigrams.
UNIGRAMS = {"<unk>": (-2, 0), "<s>": (-99, -0.3), "</s>": (-0.7, 0), "a": (-0.6, -0.2), "b": (-0.8, -0.1)}
UNIGRAMS |= {"c": (-0.9, 0), "d": (-1, 0), "é": (-1.1, 0), "zebra": (-1.3, -0.4), "UNK": (-1.5, 0)}
BIGRAMS = {"<s> a": -0.2, "a b": -0.3, "b </s>": -0.4, "zebra a": -0.1}


def arpa(unigrams=UNIGRAMS):
    lines = ["\\data\\", f"ngram 1={len(unigrams)}", f"ngram 2={len(BIGRAMS)}", "", "\\1-grams:"]
    lines += [f"{p}\t{word}\t{backoff}" for word, (p, backoff) in unigrams.items()]
    lines += ["", "\\2-grams:", *(f"{p}\t{pair}" for pair, p in BIGRAMS.items()), "", "\\end\\", ""]
    return "\n".join(lines)


def large_arpa():
    return arpa(UNIGRAMS | {f"w{number}": (-6, 0) for number in range(10_000)})


class Opened:
    """The manual's rule for unknown words, for under 300 words, among which <unk> has a share of `own`."""

    def __init__(self, known, own, search="lists", hotwords=()):
        self.known, self._hotwords = set(known) - {"<unk>", "<s>"}, hotwords
        self._added = max(0.03 - own, 1e-5)
        words = sorted({folded(word) for word in self.known - {"</s>"}})
        self._spelling = Spelling(words, 0.6 if search == "beam" else 0.3)

    @classmethod
    def network(cls, search="lists", more_words=()):
        spec = load_checkpoint(Path("run")).graph.schema["tokens"]
        own = (spec.counts[spec.vocabulary.index("<unk>")] + 0.5) / spec.counts.sum()
        return cls([*spec.vocabulary, *more_words], own, search)

    def __call__(self, words, log_probs):
        """What a search makes of the model's own scores of these words and `</s>`."""
        opened = np.log(1 - self._added) + np.asarray(log_probs, float)
        for at, word in enumerate(words):
            if word not in self.known:
                spelling = min(self._spelling.cost(word), 11.5 if word in self._hotwords else np.inf)
                opened[at] = np.log(np.exp(opened[at]) + self._added) - spelling
        return opened

    def total(self, model, words, **options):
        (scored,) = model.score_tokens([" ".join(words)], **options)
        return self(words, scored.log_probs).sum()


def score(text, *options, run="run"):
    return nnlm("score", run, *options, *ONE_CORE, stdin=text)


def scores(text, *options, run="run"):
    """All printed numbers, end to end."""
    return np.array(score(text, *options, run=run).stdout.split(), float)


def generate(*options, run="run"):
    return nnlm("generate", run, *options, *ONE_CORE).stdout.splitlines()


def vocabulary(run="run"):
    return load_checkpoint(Path(run)).graph.schema["tokens"].vocabulary


class Reference:
    """The model of `runs.CONFIG`: an embedding, an FSMN layer and an output."""

    def __init__(self):
        self.words, self._weights = vocabulary(), weights()

    def ids(self, words):
        return [self.words.index(word if word in self.words else "<unk>") for word in words]

    def hidden(self, words):
        """After `</s>` and each word."""
        w = self._weights
        x = w["embedding1.table"][self.ids(["</s>", *words])]
        memory = sum(tap * (np.eye(len(x), k=-i) @ x) for i, tap in enumerate(w["fsmn1.memory.filter"]))
        return np.maximum(0, np.hstack([x, memory]) @ w["fsmn1.linear.weight"] + w["fsmn1.linear.bias"])

    def logits(self, words):
        return self.hidden(words) @ self._weights["output.weight"].T + self._weights["output.bias"][:, 0]

    def ln_z(self, words):
        return np.log(np.exp(self.logits(words)).sum(1))

    def log_probs(self, words):
        return self.logits(words)[np.arange(len(words) + 1), self.ids([*words, "</s>"])] - self.ln_z(words)

    def totals(self, lines):
        return np.array([self.log_probs(line.split()).sum() for line in lines])
