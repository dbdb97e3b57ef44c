"""`nnlm ngram`, against the formulas written out, and against the real KenLM."""

import gzip
import json
import tracemalloc
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pytest
from runs import evaluate, nnlm, refusal, report, train

import nnlm as api
from nnlm.api import estimating
from nnlm.data.corpus import reader
from nnlm.lm.estimation import kneser_ney
from nnlm.lm.estimation.sorting import Sorter

pytestmark = pytest.mark.usefixtures("project")

# A made-up text, and what `lmplz --discount_fallback` makes of it. A name is the order, then the pruning.
LMPLZ = Path(__file__).parent / "lmplz"


def made_up(seed, sentences=150, words=60):
    random, weights = np.random.default_rng(seed), 1 / np.arange(1, words + 1) ** 1.3
    lengths = random.integers(1, 10, sentences)
    drawn = np.split(random.choice(words, lengths.sum(), p=weights / weights.sum()), lengths.cumsum()[:-1])
    return [" ".join(f"é{word}" for word in sentence) for sentence in drawn]


def read(path):
    """Each n-gram's two numbers. The header must count the lines."""
    lines = Path(path).read_text("utf-8").split("\n")
    rows = [[*line.split("\t"), 0] for line in lines if "\t" in line]
    model = {tuple(words.split(" ")): (float(cost), float(backoff)) for cost, words, backoff, *_ in rows}
    promised = [int(line.partition("=")[2]) for line in lines if line.startswith("ngram ")]
    assert len(rows) == len(model) == sum(promised)
    assert Counter(map(len, model)) == Counter(dict(enumerate(promised, 1)))
    return model


def estimate(sentences, **options):
    api.ngram(lines=sentences, output="lm.arpa", **options)
    return read("lm.arpa")


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), atol=2e-6, rtol=0)


def log_10(model, words):
    if words in model:
        return model[words][0]
    return model.get(words[:-1], (0, 0))[1] + log_10(model, words[1:])


def assert_sums_to_one(model):
    vocabulary = [words for words in model if len(words) == 1 and words != ("<s>",)]
    for context in [(), *list(model)[:: len(model) // 60 + 1]]:
        if len(context) < max(map(len, model)):
            total = sum(10 ** log_10(model, context + word) for word in vocabulary)
            assert total == pytest.approx(1, abs=1e-5)


def by_the_formulas(sentences, order, prune):
    texts = [("<s>", *sentence.split(), "</s>") for sentence in sentences]
    seen = Counter(t[at : at + n] for t in texts for n in range(1, order + 1) for at in range(len(t) - n + 1))
    del seen["<s>",]
    before = Counter(words[1:] for words in seen)
    counts = {words: before[words] or seen[words] for words in seen}
    ids = {word: at for at, word in enumerate(dict.fromkeys(["<s>", "</s>", *" ".join(sentences).split()]))}
    last = max(seen, key=lambda words: [ids[word] for word in reversed(words)])

    discounts = {}
    for length in range(1, order + 1):
        n = Counter((seen if w == last[-length:] else counts)[w] for w in seen if len(w) == length)
        found = [c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[c + 1] / n[c] for c in (1, 2, 3) if n[1] * n[c]]
        discounts[length] = found if len(found) == 3 and min(found) > 1e-6 else [0.5, 1, 1.5]

    thresholds = [*prune, *prune[-1:] * order]
    kept = [words for words in seen if seen[words] > thresholds[len(words) - 1] or words == ("</s>",)]
    totals, backoffs = Counter(), defaultdict(lambda: 1.0)
    for words, count in counts.items():
        totals[words[:-1]] += count
    own = {w: (counts[w] - discounts[len(w)][min(counts[w], 3) - 1]) / totals[w[:-1]] for w in kept}
    for words, share in own.items():
        backoffs[words[:-1]] -= share
    own.setdefault(("<unk>",), 0)
    uniform = 1 / sum(len(words) == 1 for words in own)

    def probability(words):
        return own[words] + backoffs[words[:-1]] * probability(words[1:]) if words else uniform

    model = {words: (probability(words), backoffs[words]) for words in own} | {
        ("<s>",): (1, backoffs["<s>",])
    }
    return {words: np.log10(numbers) for words, numbers in model.items()}


@pytest.mark.parametrize("name", ["3", "1-1", "4-1-1-2", "6-0-1"])
def test_it_has_the_numbers_of_lmplz(name):
    order, *prune = name.split("-")
    nnlm(
        "ngram",
        *(["--prune", *prune] if prune else []),
        LMPLZ / "text.txt",
        "--order",
        order,
        "-o",
        "lm.arpa",
    )
    assert_same(read("lm.arpa"), read(LMPLZ / f"{name}.arpa"))


@pytest.mark.parametrize(("order", "prune"), list(product(range(1, 8), ([0], [1], [0, 0, 1], [0, 2, 3]))))
def test_it_follows_the_formulas_and_sums_to_one(order, prune):
    sentences = [each.replace("é3", "<unk>" if order % 2 else "é3") for each in made_up([order, *prune])]
    model = estimate(sentences, order=order, prune=prune[:order])
    assert_same(model, by_the_formulas(sentences, order, prune))
    assert_sums_to_one(model)


@pytest.mark.parametrize("sentences", [["a"], ["a"] * 9, ["a b", "b a", "<unk>"], ["a " * 50]])
def test_a_tiny_text_gets_fixed_discounts_and_the_log_says_so(sentences):
    result = nnlm("ngram", "-", "-o", "lm.arpa", "--order=5", "--json", stdin="\n".join(sentences))
    assert "falling back to 0.5, 1 and 1.5" in result.stderr
    assert json.loads(result.stdout)["discounts"][-1] == [0.5, 1, 1.5]
    assert_same(read("lm.arpa"), by_the_formulas(sentences, 5, [0]))


def test_a_discount_of_zero_is_not_used():
    """It would give some words no probability at all."""
    assert kneser_ney.estimate_discounts([0, 2, 1, 1, 0]) == (0.5, 0.5, 3)
    assert kneser_ney.estimate_discounts([0, 6, 3, 4, 1]) is None


@pytest.mark.parametrize(("memory", "threads", "prune"), [(600, 1, []), (5000, 3, [0, 1]), (40_000, 4, [])])
def test_the_file_does_not_depend_on_memory_threads_or_blocks(monkeypatch, memory, threads, prune):
    sentences = made_up(1, sentences=400, words=12)
    api.ngram(lines=sentences, output="whole.arpa", prune=prune, threads=1)
    monkeypatch.setattr(estimating, "usable_memory", lambda: 2 * memory)
    monkeypatch.setattr(kneser_ney, "_NODE_NUMBERS", 100)
    monkeypatch.setattr(kneser_ney, "_BLOCK_ROWS", 37)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 100)
    api.ngram(lines=sentences, output="parts.arpa.gz", prune=prune, threads=threads)
    assert gzip.decompress(Path("parts.arpa.gz").read_bytes()) == Path("whole.arpa").read_bytes()


@pytest.mark.parametrize("seed", range(12))
def test_sorting_in_runs_is_stable(seed):
    random = np.random.default_rng(seed)
    words, keys, count = int(random.choice([1, 3, 50])), seed % 3, seed * 40
    rows = np.column_stack([random.integers(words, size=(count, keys)), np.arange(count)]).astype(np.int32)
    with ThreadPoolExecutor(2) as pool:
        sorter = Sorter(words, int(random.choice([300, 2000, 10**6])), Path(), pool, 3)
        found = [
            row for block in sorter.sorted(np.array_split(rows, 7), keys + 1, keys) for row in block.tolist()
        ]
    assert found == sorted(rows.tolist())


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(estimating, "usable_memory", lambda: 1 << 20)
    monkeypatch.setattr(kneser_ney, "_NODE_NUMBERS", 1 << 14)
    monkeypatch.setattr(kneser_ney, "_BLOCK_ROWS", 1 << 10)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 1 << 14)
    peaks = []
    for sentences in 10, 500, 4000:  # the first only loads the code
        words = np.random.default_rng(0).integers(100, size=(sentences, 100)).astype(str)
        api.prepare_text(lines=map(" ".join, words.tolist()), output="text.h5")
        tracemalloc.start()
        api.ngram("text.h5", output="lm.arpa", threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 350_000 * 2  # bytes; each further word's id alone would take 4


@pytest.mark.parametrize("options", [{}, {"prune": [1, 2, 9]}, {"units": "sentencepiece", "vocab_size": 30}])
def test_kenlm_loads_the_file_and_agrees(options):
    kenlm = pytest.importorskip("kenlm")
    model, theirs = estimate(made_up(2), order=5, **options), kenlm.Model("lm.arpa")
    vocabulary = [words[0] for words in model if len(words) == 1][2:]
    for words in np.random.default_rng(0).choice([*vocabulary[:5], "<unk>"], (30, 6)).tolist():
        sentence = ("<s>", *words, "</s>")
        expected = sum(log_10(model, sentence[max(0, at - 4) : at + 1]) for at in range(1, len(sentence)))
        assert theirs.score(" ".join(words)) == pytest.approx(expected, abs=1e-4)


def test_a_corpus_and_several_files_give_what_their_text_gives():
    lines = Path("train.txt").read_text("utf-8").splitlines(keepends=True)
    Path("first.txt").write_text("\ufeff" + "".join(lines[:50]).replace(" ", "\t"), "utf-8", newline="\r\n")
    Path("rest.txt.gz").write_bytes(gzip.compress("\n".join(lines[50:]).encode()))
    nnlm("prepare", "text", "train.txt", "--units=chars", "--vocab-size=6", "-o", "train.h5")
    expected = nnlm("ngram", "train.txt", "--units=chars", "--vocab-size=6", "-o", "-").stdout
    assert expected.startswith('# nnlm units: {"units": "chars"}\n\\data\\\n')
    assert nnlm("ngram", "train.h5", "-o", "-").stdout == expected
    assert (
        nnlm("ngram", "first.txt", "rest.txt.gz", "--units=chars", "--vocab-size=6", "-o-").stdout == expected
    )


def test_the_report_counts_what_was_read_and_written():
    Path("text").write_text("a b a\n\n<s> b </s>\n")
    found = report("ngram", "text", "--order=2", "-o", "lm.arpa")
    assert (found["sentences"], found["tokens"], found["ngrams"]) == (2, 6, [5, 6])


def test_markers_inside_a_line_divide_it():
    assert_same(estimate(["a b </s> <s> b a", "a <s> c"]), estimate(["a b", "b a", "a c"]))


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("prune", [[], [1]])
def test_like_a_network_it_has_exactly_that_vocabulary(prune):
    model = estimate(["a b x", "a y b c"], like="run", prune=prune)
    assert {words[0] for words in model if len(words) == 1} == {"<s>", *api.load("run").vocabulary}
    assert model["b",] > model["é",] == model["d",]
    assert model["<unk>",] > model["d",]  # it was seen twice
    assert_sums_to_one(model)


@pytest.mark.parametrize("units", ["words", "chars", "{type: sentencepiece, size: 12}"])
def test_like_a_network_it_evaluates_raw_text_over_the_same_tokens(units):
    settings = ["data.text={case: lower, punctuation: remove}", f"data.units={units}"]
    train(*settings, *["data.vocabulary.size=5"] * (units == "words"), max_steps=1)
    Path("raw.txt").write_text(Path("valid.txt").read_text("utf-8").upper().replace("B", "B, ZZ!"), "utf-8")
    nnlm("ngram", "raw.txt", "--like", "run", "-o", "lm.arpa")
    assert {word for word, *longer in read("lm.arpa") if not longer} == {"<s>", *api.load("run").vocabulary}
    network, ngram = evaluate("run", "raw.txt"), evaluate("lm.arpa", "raw.txt")
    assert ngram["tokens"] == network["tokens"] and ngram["oov"] == network["oov"] > 0
    assert 1 < ngram["perplexity"] < network["perplexity"]


def test_its_own_cleaning_travels_with_the_file():
    Path("raw.txt").write_text("A b, c! B a?")
    nnlm("ngram", "raw.txt", "--case=lower", "--punctuation=remove", "--sentences=split", "-o", "raw.arpa")
    assert_same(read("raw.arpa"), estimate(["a b c", "b a"]))
    assert api.load("raw.arpa").score(["B, A."]) == api.load("lm.arpa").score(["b a"])


def test_the_symbols_of_kaldi_s_graphs_are_not_words():
    symbols = ["<eps>", "a", "b", "unseen", "#0", "<s>", "</s>"]
    Path("words.txt").write_text("".join(f"{symbol} {at}\n" for at, symbol in enumerate(symbols)))
    model = estimate(["a b", "b b a"], vocab="words.txt", order=1)
    assert model.keys() == {(word,) for word in ("a", "b", "unseen", "<unk>", "<s>", "</s>")}
    assert sum(10**cost for cost, _ in model.values()) == pytest.approx(2, abs=1e-5)  # with <s>


def test_a_listed_word_is_never_pruned_away():
    Path("words").write_text("<s>\na\nb\nunseen\n")
    model = estimate(["a a b c"], vocab="words", prune=[1], order=2)
    assert set(model) == {(word,) for word in ("<s>", "</s>", "<unk>", "a", "b", "unseen")}
    assert_sums_to_one(model)


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train.txt --prune 2 1", "the counts of --prune fall"),
        ("train.txt --order 2 --prune 0 1 1", "--prune has 3 counts, but the order is 2"),
        ("train.txt --order 0", "--order is 0"),
        ("train.txt --like run --vocab-size 5", "--like and --vocab-size cannot be combined"),
        ("chars.h5 --min-count 2", "--min-count applies to text"),
        ("chars.h5 --like run", "other units"),
        ("upper.h5 --like run", "another cleaning"),
        ("chars.h5 train.txt", "give it alone"),
        ("spaced.h5", "cannot hold the word 'new york'"),
        ("masked.h5", "has the mask 'valid'"),
        ("empty.txt", "it has no words"),
        ("train.txt -o lm.h5", "end it in .arpa"),
        ("old.arpa", "is also an input"),
    ],
)
def test_bad_input_is_named_and_nothing_changes(arguments, cause):
    nnlm("prepare", "text", "train.txt", "--units=chars", "-o", "chars.h5")
    nnlm("prepare", "text", "train.txt", "--case=upper", "-o", "upper.h5")
    for name, word in ("spaced.h5", "new york"), ("masked.h5", "york"):
        with h5py.File(name, "w") as file:
            file["tokens/data"], file["tokens/offsets"], file["tokens/vocabulary"] = [0], [0, 1], [word]
            if name == "masked.h5":
                file["valid/data"], file["valid/offsets"] = [1], [0, 1]
    Path("empty.txt").write_text("\n")
    Path("old.arpa").write_text("kept\n")
    assert cause in refusal("ngram", "-o", "old.arpa", *arguments.split())
