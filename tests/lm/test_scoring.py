import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, Reference, score, scores
from manual import REFERENCE, example, run_script
from pytest import approx
from runs import ONE_CORE, WORDS, evaluate, nnlm, refusal, train
from series import ELMAN, write_corpus, write_series

from nnlm import InputError, Model, build, load
from nnlm.api import scoring
from nnlm.backend.ops import Ops
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

LINES = ["a b c", "", "a zebra é", "d", "b <unk> b"]
TEXT = "".join(f"{line}\n" for line in LINES)


@pytest.fixture
def reference(trained):
    return Reference()


def test_scores_are_those_of_a_plain_softmax_and_of_eval(reference):
    lines = list(filter(None, Path("test.txt").read_text("utf-8").splitlines()))
    found = scores("\n".join(lines))
    assert found == approx(reference.totals(lines), rel=1e-5)
    assert found.sum() == approx(evaluate("run", "test.txt")["log_prob"], rel=1e-6)


def test_a_streamed_model_with_many_words_scores_each_line_alone():
    words = np.random.default_rng(0).permutation(2400).astype(str).reshape(-1, 4)
    Path("train.txt").write_text("\n".join(map(" ".join, words)))
    train(
        "model.layers.1={type: lstm, size: 4}", "model.layers.2={type: softmax}", mode="streamed", max_steps=2
    )
    expected = evaluate("run", "train.txt", "--mode=unordered")["log_prob"]
    assert scores(None, "train.txt").sum() == approx(expected, rel=1e-6)
    assert "leave out --unnormalized" in refusal("score", "run", "test.txt", "--unnormalized")


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT[:-1],
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace(" ", " \t").replace("\n", " \n"),
        "".join(f"<s> {line} </s>\n" for line in LINES),
    ],
    ids=["plain", "no-final-newline", "windows", "spaces", "markers"],
)
def test_each_line_gets_one_score_in_order(reference, text):
    Path("in.txt").write_bytes(text.encode())
    Path("in.gz").write_bytes(gzip.compress(text.encode()))
    for source in "-", "in.txt", "in.gz":
        printed = score(text.encode(), source).stdout.splitlines()
        assert list(map(float, printed)) == approx(reference.totals(LINES), rel=1e-5)


def test_only_ascii_ends_a_word_or_a_line(reference):
    assert scores("a\u00a0b\u2028c\x85d\x1ca\n") == approx(reference.totals(["<unk>"]), rel=1e-5)
    assert score("").stdout == ""


def test_keys_are_never_guessed(reference):
    text = "utt-1 a b\nutt-2\né <s> c\n"
    assert scores(text) == approx(reference.totals(text.splitlines()), rel=1e-5)
    keys, costs = zip(*map(str.split, score(text, "--keys", "--costs").stdout.splitlines()), strict=True)
    assert keys == ("utt-1", "utt-2", "é")
    assert list(map(float, costs)) == approx(-reference.totals(["a b", "", "c"]), rel=1e-5)


def test_the_log_base_is_stated(reference):
    assert scores(TEXT, "--log-base=10") == approx(reference.totals(LINES) / np.log(10), rel=1e-5)
    assert "costs, in base 10" in score(TEXT, "--log-base=10", "--costs").stderr
    assert "log-probabilities, in base e" in score(TEXT).stderr
    assert "natural" in nnlm("score", "--help").stdout


def test_scores_a_token(reference):
    for line, printed in zip(LINES, score(TEXT, "--per-token").stdout.splitlines(), strict=True):
        assert list(map(float, printed.split())) == approx(reference.log_probs(line.split()), abs=1e-5)


def test_the_penalty_falls_on_oovs_but_not_on_a_literal_unk(reference):
    expected = reference.totals(LINES) - [0, 0, 7, 0, 0]
    assert scores(TEXT, "--oov-penalty=7", "--log-base=10") == approx(expected / np.log(10), rel=1e-5)


@pytest.mark.slow
def test_unnormalized_scores_have_the_mean_ln_z_of_validation_taken_off():
    train("model.layers.2.ln_z=3", max_steps=5)
    valid = Path("valid.txt").read_text("utf-8").splitlines()
    reference = Reference()
    mean = np.concatenate([reference.ln_z(line.split()) for line in valid if line]).mean()
    ln_z = np.concatenate([reference.ln_z(line.split()) for line in LINES])
    found = scores(TEXT, "--per-token", "--unnormalized") - scores(TEXT, "--per-token")
    assert found == approx(ln_z - mean, abs=1e-5)


def test_weights_that_were_not_validated_have_their_ln_z_measured(trained):
    model, lines = load("run", **CPU), Path("test.txt").read_text("utf-8").splitlines()
    expected = model.score(lines)
    model.score(lines, normalized=False)
    shifted = model.parameters
    shifted[-len(model.vocabulary) :] -= 1.4  # the output's biases, which moves only ln Z
    model.parameters = shifted
    model.save("moved.h5")
    for each in model, load("moved.h5", **CPU):
        assert each.score(lines) == approx(expected, abs=1e-3)
        assert np.sum(each.score(lines, normalized=False)) == approx(np.sum(expected), rel=0.05)


def test_a_model_whose_ln_z_varies_widely_is_refused(trained):
    model = load("run", **CPU)
    model.parameters = 3 * model.parameters
    model.save("wild.h5")
    assert "does not normalize itself" in refusal("score", "wild.h5", "test.txt", "--unnormalized")


@pytest.mark.parametrize(
    ("device", "lanes", "batch_tokens"),
    [("cpu", 1, 30), ("cpu", 50, 10**6), ("cuda", 3, 500)],
    indirect=["device"],
)
def test_no_score_depends_on_its_company(reference, device, monkeypatch, lanes, batch_tokens):
    monkeypatch.setattr(scoring, "_WORDS_AT_ONCE", batch_tokens)
    random, sentences = np.random.default_rng(lanes), [[]]
    for _ in range(120):  # each goes on from part of an earlier one, as in an n-best list
        earlier = sentences[random.integers(len(sentences))]
        ending = random.choice([*WORDS[1:], "zebra"], random.choice([0, 1, 3, 40])).tolist()
        sentences += [earlier[: random.integers(len(earlier) + 1)] + ending] * random.integers(1, 3)
    random.shuffle(sentences)
    model = Model(load_checkpoint(Path("run")), Ops(device), Path("run"))
    found = model.score_tokens(map(" ".join, sentences), batch_size=lanes)
    for words, scored in zip(sentences, found, strict=True):
        assert scored.log_probs == approx(reference.log_probs(words), abs=1e-4)


@pytest.mark.parametrize("command", ["score", "eval"])
def test_oovs_are_listed_and_foreign_text_is_warned_of(trained, command):
    def log(text):
        return nnlm(command, "run", "-", *ONE_CORE, stdin=text).stderr

    listed = log("a b c d\n" * 24 + "yak zebra zebra a\n")
    assert "standard input: 3 of 100 words (3.0%) are OOV; commonest: zebra (2), yak (1)" in listed
    assert "warning" not in listed + log("a zebra\n")
    assert "OOV" not in log("a <unk>\n")
    (warning,) = [line for line in log("A B C D\nA\n").splitlines() if line.startswith("warning")]
    assert warning.endswith("most would be known in lower case; commonest: A (2), B (1), C (1), D (1)")


def test_training_warns_of_foreign_validation_text():
    Path("valid.txt").write_text("A B C D\n")
    assert "valid.txt does not look like the training text" in train(max_steps=1).stderr


def test_eval_gives_perplexity_with_and_without_oovs(reference):
    tokens = reference.log_probs(["a", "zebra", "b"])
    line = nnlm("eval", "run", "-", *ONE_CORE, stdin="a zebra b\n").stdout
    assert f"{np.exp(-tokens.mean()):.2f} over 4 tokens" in line
    assert f"{np.exp(-tokens[[0, 2, 3]].mean()):.2f} over the 3 without 1 OOVs" in line


def test_scoring_from_python_follows_the_parameters(reference):
    model = load("run", **CPU)
    assert model.score(f"{line}\n" for line in LINES) == approx(reference.totals(LINES), rel=1e-5)
    (scored,) = model.score_tokens(["a zebra"])
    assert (scored.symbols, scored.oov.tolist()) == (["a", "zebra", "</s>"], [False, True, False])
    model.parameters = 0 * model.parameters
    assert model.score(["a b"]) == approx([-3 * np.log(len(model.vocabulary))])
    with pytest.raises(InputError, match="`lines` is 'a b'; give a list of strings"):
        model.score("a b")


def test_further_outputs_and_weights_need_no_data():
    tokens, numbers = [np.array([0, 1, 1])], [np.ones((3, 1))]
    streams = {"tokens": tokens, "tags": tokens, "pitch": numbers, "weights": numbers}
    write_corpus("tagged.h5", vocabularies={"tokens": ["a", "b"]}, **streams)
    layers = """[{name: e, type: embedding, size: 3}, {name: words, type: softmax},
        {name: t, type: softmax, from: e, target: tags}, {name: p, type: mse, from: e, target: pitch}]"""
    model = build("config.yaml", ["data.train=tagged.h5", f"model.layers={layers}"], **CPU)
    assert model.score(["a b b"]) == approx([model.evaluate("tagged.h5")["log_prob"]])
    assert len(list(model.generate(2, max_tokens=3))) == 2


def test_only_a_language_model_scores_and_generates():
    write_series(ELMAN)
    build("config.yaml", **CPU).save("series.h5")
    assert "needs a language model" in refusal("score", "series.h5", "test.txt")
    assert "needs a language model" in refusal("generate", "series.h5")


def test_a_score_per_word_counts_the_end_and_gives_unknown_words_one_probability(reference):
    expected = []
    for words in map(str.split, LINES):
        is_unknown = [word in ("zebra", "<unk>") for word in [*words, "</s>"]]
        expected.append(np.where(is_unknown, np.log(1e-8), reference.log_probs(words)).mean())
    assert load("run", **CPU).score(LINES, per_word=True) == approx(expected, rel=1e-5)
    keyed = "".join(f"k{number} <s> {line} </s>\n" for number, line in enumerate(LINES))
    result = score(keyed, "--per-word", "--keys", "--costs", "--log-base=10", "--oov-penalty=4", "--json")
    costs = ([0, 0, 1, 0, 0] - np.array(expected)) / np.log(10)
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"key": f"k{number}", "scores": [approx(cost, rel=1e-5)]} for number, cost in enumerate(costs)
    ]
    assert "costs per word, in base 10" in result.stderr
    assert "cannot be combined" in refusal("score", "run", "test.txt", "--per-word", "--per-token")


def test_a_model_of_characters_is_scored_per_word_too():
    Path("train.txt").write_text("ab cd 你好\n" * 50, "utf-8")
    model, lines = build("config.yaml", ["data.units=chars"], **CPU), ["abcd ab", "", "你好你 ab"]
    assert model.score(lines, per_word=True) == approx(np.divide(model.score(lines), [3, 1, 5]))


def test_the_manuals_selection_picks_the_in_domain_lines_and_no_junk():
    random = np.random.default_rng(0)

    def lines(words, count):
        return [" ".join(random.choice(words, random.integers(5, 12))) for _ in range(count)]

    own, other = ["the", "of", "dose", "pill", "pain"], ["the", "of", "goal", "ball", "team", "pain"]
    # A sixth of the in-domain text is <unk>, so its model finds unknown words far likelier than the other.
    texts = {"domain": lines([*own, "<unk>"], 300), "general": lines(own, 15) + lines(other, 285)}
    for name, text in texts.items():
        Path(f"{name}.txt").write_text("\n".join(random.permutation(text)))
        train(f"data={{train: {name}.txt}}", f"output=exp/{name}", epochs=4)
    wanted, junk = lines(own, 30), lines(["qq", "zx", "<unk>", "wv"], 20)
    Path("pool.txt").write_text("\n".join(random.permutation(wanted + lines(other, 100) + junk)) + "\n")
    run_script(example(REFERENCE / "scoring.md", "sh", "--per-word"))
    chosen = Path("chosen.txt").read_text().splitlines()
    assert set(chosen).isdisjoint(junk)
    assert len(set(wanted) & set(chosen)) >= 0.85 * max(len(wanted), len(chosen))


def test_what_cleaning_removes_does_not_count_as_words():
    model = build("config.yaml", ["data.text.punctuation=remove"], **CPU)
    assert model.score(["a - - - b"], per_word=True) == approx(model.score(["a b"], per_word=True))
