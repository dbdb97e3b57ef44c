"""ARPA files as toolkits write them, against the backoff formula itself."""

import gzip
import itertools
import lzma
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kenlm
import numpy as np
import pytest

from nnlm import InputError, Ngram
from nnlm.lm.base import Tree

WORDS = ["a", "b", "é", "<unk>"]


def random_model(seed, order, share=0.4):
    """With n-grams whose context is not listed, and backoff weights that nothing can use."""
    random = np.random.default_rng(seed)
    longer = [
        words for n in range(2, order + 1) for words in itertools.product(["<s>", *WORDS, "</s>"], repeat=n)
    ]
    longer = [words for words in longer if "<s>" not in words[1:] and "</s>" not in words[:-1]]
    listed = [(word,) for word in ["<s>", "</s>", *WORDS]] + [
        words for words in longer if random.random() < share
    ]
    return {words: tuple(np.round(-random.random(2), 3).tolist()) for words in listed}


def arpa(model):
    orders = [[words for words in model if len(words) == n] for n in range(1, max(map(len, model)) + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(entries)}" for n, entries in enumerate(orders, 1))]
    for n, entries in enumerate(orders, 1):
        lines += ["", f"\\{n}-grams:", *(f"{model[w][0]}\t{' '.join(w)}\t{model[w][1]}" for w in entries)]
    return "\n".join([*lines, "", "\\end\\", ""])


def by_formula(model, order, sentence):
    def log_prob(words):
        return model[words][0] if words in model else model.get(words[:-1], (0, 0))[1] + log_prob(words[1:])

    words = "<s>", *sentence, "</s>"
    return [np.log(10) * log_prob(words[max(0, end - order) : end]) for end in range(2, len(words) + 1)]


VARIANTS = {
    "plain": lambda text: text,
    "spaces": lambda text: text.replace("\t", "  ").replace("\n", " \n"),
    "header": lambda text: f"Made by a toolkit\n\nngram 1=7 is no count here\n{text}",
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "capitals": lambda text: text.replace("data", "DATA").replace("grams", "GRAMS").replace("<unk>", "<UNK>"),
    "blank-rows": lambda text: text.replace("\n", "\n\n"),
    "no-blank-rows": lambda text: text.replace("\n\n", "\n").rstrip(),
    "spaced-counts": lambda text: text.replace("ngram 1=6", "ngram  1 = 6"),
    "old-mac": lambda text: text.replace("\n", "\r"),
    "exponents": lambda text: re.sub(r"-0\.\d+", lambda number: f"{float(number[0]):e}", text),
    "odd-numbers": lambda text: re.sub(r"-0\.([1-4]\d*)", r"-.\1E+0", text).replace(
        "\t<s>", "0" * 400 + "\t<s>"
    ),
}


def log_probs(ngram, sentences):
    return ngram.score_sentences([ngram.start()] * len(sentences), sentences).log_probs


def check(tmp_path, text, model, order):
    (tmp_path / "lm.arpa").write_bytes(text.encode())
    ngram, sentences = Ngram(tmp_path / "lm.arpa"), list(itertools.product(WORDS, repeat=3))
    expected = np.concatenate([by_formula(model, order, sentence) for sentence in sentences])
    assert log_probs(ngram, sentences) == pytest.approx(expected, abs=1e-5)
    assert ngram.symbols == {"a", "b", "é", "</s>"}
    return ngram


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_form_gives_the_formulas_probabilities(tmp_path, variant, order):
    model = random_model(order, order)
    check(tmp_path, VARIANTS[variant](arpa(model)), model, order)


@pytest.mark.parametrize("seed", range(5))
def test_a_heavily_pruned_model_is_read(tmp_path, seed):
    model = random_model(seed, 4, share=0.03)
    check(tmp_path, arpa(model), model, 4)


def test_unigrams_alone_and_a_model_without_a_start_are_read(tmp_path):
    unigrams = random_model(0, 1)
    check(tmp_path, arpa(unigrams), {words: (numbers[0], 0) for words, numbers in unigrams.items()}, 1)
    model = {words: numbers for words, numbers in random_model(0, 3).items() if "<s>" not in words}
    check(tmp_path, arpa(model), model, 3)


@pytest.mark.parametrize("seed", range(3))
def test_the_table_grows_as_chunks_come(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("nnlm.formats.text.BLOCK_CHARACTERS", 37)
    monkeypatch.setattr("nnlm.formats.arpa._CHUNK_BYTES", 50)
    monkeypatch.setattr("nnlm.lm.ngram_table._LEAST_BYTES", 1000)
    model = random_model(seed, 4, share=0.3)
    check(tmp_path, VARIANTS["odd-numbers"](arpa(model)), model, 4)


def test_any_tree_is_scored_and_states_merge_where_nothing_differs(tmp_path):
    random = np.random.default_rng(0)
    model = {
        words: (probability, backoff * (random.random() < 0.3))
        for words, (probability, backoff) in random_model(0, 4, share=0.1).items()
    }
    ngram, paths, parents = check(tmp_path, arpa(model), model, 4), [()], []
    for count in range(1, 3000):  # more than the table keeps room for
        parents.append(int(random.integers(count)))
        paths.append((*paths[parents[-1]], WORDS[random.integers(4)]))
    scores, states = ngram.score(
        Tree([ngram.start()], parents, [path[-1] for path in paths[1:]]), range(3000)
    )
    assert scores == pytest.approx([by_formula(model, 4, path)[-2] for path in paths[1:]], abs=1e-5)

    matter = {words[:n] for words in model for n in range(len(words))}
    matter |= {words for words in model if model[words][1] and len(words) < 4}
    endings = [[("<s>", *path)[n:] for n in range(len(path) + 2)] for path in paths]
    contexts = [next(filter(matter.__contains__, each)) for each in endings]
    assert len(set(zip(states, contexts, strict=True))) == len(set(states)) == len(set(contexts)) > 20


def test_scores_equal_kenlms_for_words_that_are_nearly_alike(tmp_path):
    random = np.random.default_rng(0)
    words = ["".join(each) + end for each in itertools.product("aé", repeat=5) for end in ("", "12345678")]
    text = [["<s>", *random.choice(words[:50], random.integers(12)).tolist(), "</s>"] for _ in range(400)]
    listed = [("<unk>",), *(tuple(each[at : at + n]) for each in text for n in (1, 2, 3) for at in range(13))]
    model = {each: (-3 * random.random(), -random.random() * (len(each) < 3)) for each in listed if each}
    (tmp_path / "lm.arpa").write_text(arpa(model), "utf-8")
    sentences = [random.choice(words, 8).tolist() + each[1:-1] for each in text]
    lines = list(map(" ".join, sentences))
    ngram, rival = Ngram(tmp_path / "lm.arpa"), kenlm.Model(str(tmp_path / "lm.arpa"))
    expected, _, oovs = zip(*(each for line in lines for each in rival.full_scores(line)), strict=True)
    scored = ngram.score_sentences([ngram.start()] * len(lines), sentences)
    assert scored.log_probs / np.log(10) == pytest.approx(expected, abs=1e-5)
    assert scored.oov.tolist() == list(oovs) and any(oovs)
    assert ngram.score_lines(lines) == pytest.approx(
        [np.log(10) * rival.score(line) for line in lines], rel=1e-6
    )


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, suffix, pack):
    path, whole = tmp_path / f"lm.arpa{suffix}", pack(arpa(random_model(0, 2)).replace("é", "e").encode())
    path.write_bytes(whole)
    assert Ngram(path).order == 2
    for size in range(8, len(whole) - 1, 3):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"truncated|damaged"):
            Ngram(path)


def test_a_wrong_count_in_a_compressed_file_takes_no_memory(tmp_path):
    text = re.sub("ngram 2=.*", "ngram 2=2000000", arpa(random_model(0, 2)))
    (tmp_path / "lm.arpa.gz").write_bytes(gzip.compress(text.encode()))
    tracemalloc.start()
    with pytest.raises(InputError, match="of its 2,000,000 2-grams"):
        Ngram(tmp_path / "lm.arpa.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20


def test_threads_share_a_model(tmp_path):
    model = random_model(0, 3)
    ngram, texts = check(tmp_path, arpa(model), model, 3), [[[word, "a", word]] * 200 for word in WORDS]
    expected = [log_probs(ngram, text).tolist() for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: log_probs(ngram, text).tolist(), texts * 50)) == expected * 50


def test_unk_in_capitals_is_a_word_of_its_own_beside_unk(tmp_path):
    model = {("</s>",): (-1, 0), ("<UNK>",): (-2, 0), ("<unk>",): (-3, 0), ("<UNK>", "</s>"): (-0.5, 0)}
    (tmp_path / "lm.arpa").write_text(arpa(model))
    found = log_probs(Ngram(tmp_path / "lm.arpa"), [["<UNK>"], ["yak"]])
    assert found / np.log(10) == pytest.approx([-2, -0.5, -3, -1])


def test_a_kenlm_binary_gives_its_words():
    """KenLM's build_binary made it from `arpa` of the unigrams and bigrams of language_rig.py."""
    ngram = Ngram(Path(__file__).with_name("bigram.klm"))
    assert ngram.symbols == {"</s>", "a", "b", "c", "d", "é", "zebra", "UNK"} and not ngram.is_closed
    assert log_probs(ngram, [["a", "b"]]) == pytest.approx(np.log(10) * np.array([-0.2, -0.3, -0.4]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("ngram 1=6", "ngram 1=5"), "has 6, not 5, 1-grams.*'ngram 1=6'"),
        (lambda text: re.sub("ngram 2=.*", "ngram 2=1", text), r"has \d+, not 1, 2-grams"),
        (lambda text: re.sub("ngram 2=.*", "", text), r"has \d+, not 0, 2-grams"),
        (lambda text: text.replace("\n\n", "\nngram 3=2\n\n", 1), "has 0 of its 2 3-grams"),
        (lambda text: text.replace("\n-0.", "\nnan", 1), "line 6: .* is not a 1-gram"),
        (lambda text: f"# nnlm units: {{}}\n{text}", "lm.arpa, after '# nnlm units:'"),
        (lambda text: f'# nnlm units: {{"units": "words", "unknown": "</s>"}}\n{text}', "another meaning"),
        (lambda text: text.replace("\\data\\", ""), r"no line \\data"),
        (lambda text: text.replace("\ta\t", "\tc\t"), "line \\d+: 'a' is not among the 1-grams"),
        (lambda text: text.replace("</s>", "end"), "no 1-gram </s>"),
        (lambda text: text.replace("\n-0.", "\n-0,", 1), "line 6: .* is not a 1-gram"),
        (lambda text: text.replace("\n-0.", "\n0.", 1), "line 6: .* is not a 1-gram"),
        (lambda text: text.replace("\tb\t", "\tb c\t"), "is not a 1-gram"),
        (lambda text: text.replace("2-grams", "1-grams"), "shorter ones first"),
        (lambda text: re.sub(r".*\t<s> \S+\t.*\n", "", text, count=1), r"has \d+ of its \d+ 2-grams"),
        (lambda text: text.replace("ngram 2=", "ngram 2=10000000"), "line 3: the file is too small"),
        (lambda text: text.replace("\tb\t", "\ta\t"), "'a' is listed twice"),
        (lambda text: text.replace("2-grams", "900-grams"), "over 16 words"),
        (lambda text: f"iARPA\n\n{text}", "IRSTLM's iARPA"),
        (lambda text: text + text, r"more follows \\end"),
    ],
)
def test_an_invalid_file_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "lm.arpa").write_text(damage(arpa(random_model(0, 2))), "utf-8")
    with pytest.raises(InputError, match=message):
        Ngram(tmp_path / "lm.arpa")
