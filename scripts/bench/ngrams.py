"""Loading and querying an ARPA file: nnlm and KenLM's Python module. Queries are in CPU time."""

import importlib.util
import math
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import nnlm
from bench.remote import Remote, medians
from nnlm.formats.text import END, each_line
from nnlm.lm.base import Tree, sentence_tree

SMALLEST = (
    "\\data\\\nngram 1=3\nngram 2=1\n\n\\1-grams:\n-1\t<unk>\n-1\t<s>\n-1\t</s>\n\n"
    "\\2-grams:\n-1\t<s> </s>\n\n\\end\\\n"
)
QUERIES = {
    "lines": "a list of strings",
    "sentences": "lists of words",
    "tree": "one tree of all sentences",
    "small_trees": "trees of 8 words, as the beam search asks",
}


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


class Contestant:
    """Trees are scored as `LanguageModel.score` does, and give every node's state."""

    def __init__(self, text):
        self.texts = list(each_line(text))
        self.words = [line.split() for line in self.texts]
        self.whole = sentence_tree([None] * len(self.words), [[*words, END] for words in self.words])[0]
        labels = self.whole.labels
        self.parts = [labels[at : at + 8] for at in range(0, len(labels), 8)]
        with tempfile.TemporaryDirectory() as folder:  # imports and compiling are not measured
            Path(folder, "lm.arpa").write_text(SMALLEST)
            self.load(Path(folder, "lm.arpa"))
            for name in QUERIES:
                getattr(self, name)()

    def time_load(self, path):
        before, start, cpu_start = resident_megabytes(), time.perf_counter(), time.process_time()
        self.load(path)
        return time.perf_counter() - start, time.process_time() - cpu_start, resident_megabytes() - before

    def nanoseconds(self, query):
        tokens = len(self.whole.labels) if "tree" in query else sum(len(each) + 1 for each in self.words)
        start = time.process_time()
        getattr(self, query)()
        return 1e9 * (time.process_time() - start) / tokens

    def tree(self):
        return self.score_all(self.whole.parents, self.whole.labels)

    def small_trees(self):
        return [self.score_all([0] * len(labels), labels) for labels in self.parts]

    def score_all(self, parents, labels):
        return self.score(Tree([self.start], parents, labels), range(1, len(labels) + 1))


class Nnlm(Contestant):
    def load(self, path):
        self.model = nnlm.load(path)
        self.ngram = self.model._ngram
        self.start, self.score = self.ngram.start(), self.ngram.score

    def lines(self):
        return self.model.score(self.texts)

    def sentences(self):
        return self.ngram.score_sentences([self.start] * len(self.words), self.words)


class Kenlm(Contestant):
    def load(self, path):
        import kenlm

        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        self.model, self.new_state, self.start = kenlm.Model(str(path), config), kenlm.State, kenlm.State()
        self.model.BeginSentenceWrite(self.start)

    def lines(self):
        return list(map(self.model.score, self.texts))

    def sentences(self):
        return list(map(self.model.score, map(" ".join, self.words)))

    def score(self, tree, keep):
        after = [self.new_state() for _ in tree.labels]
        states = [*tree.roots, *after]
        scores = map(self.model.BaseScore, map(states.__getitem__, tree.parents), tree.labels, after)
        return math.log(10) * np.fromiter(scores, float, len(after)), list(map(states.__getitem__, keep))


def ngrams(options):
    if not (options.ngram and options.text and importlib.util.find_spec("kenlm")):
        yield "not measured: give --ngram and --text, and install the extra ngram"
        return
    with Remote(f"{__name__}:Nnlm", options.text) as own, Remote(f"{__name__}:Kenlm", options.text) as rival:
        both = own, rival
        for name, each in ("nnlm", own), ("KenLM", rival):
            seconds, cpu, megabytes = each("time_load", options.ngram)
            yield f"{name} loads it in {seconds:.2f} s ({cpu:.2f} s of CPU), into {megabytes:.0f} MB"
        difference = np.abs(np.array(own("lines")) / math.log(10) - rival("lines")).max()
        yield f"a sentence's base-10 score differs from KenLM's by {difference:.1e} at most"
        for query, label in QUERIES.items():
            ours, theirs = medians(
                options.rounds, lambda name=query: [each("nanoseconds", name) for each in both]
            )
            yield f"{label}: {ours:.0f} ns a token; KenLM {theirs:.0f}"
