"""`init_from` with another vocabulary."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, vocabulary
from pytest import approx
from runs import WORDS, bits, chain_text, evaluate, nnlm, refusal, train, train_arguments
from series import weights

from nnlm import build, load
from nnlm.config.load import load_config
from nnlm.network.checkpoint import load_checkpoint, save_checkpoint

pytestmark = pytest.mark.usefixtures("project")

ADAPT = ("init_from=run", "output=new", "data.train=news.txt", "data.valid=news.txt", "data.test=null")
EXTEND = (*ADAPT, "data.vocabulary.extend=true")
STILL = ("training.optimizer.learning_rate=0", "training.max_steps=1")
TIED = "model.layers=[{type: embedding, size: 8}, {type: nce, noise: 8, tie: true}]"


@pytest.fixture(autouse=True)
def _news(project):
    Path("news.txt").write_text("zebra a zebra b\n" * 40 + "a yak zebra zebra\n" * 20 + "gnu\n")


def counts(run):
    spec = load(run, **CPU).graph.schema["tokens"]
    return dict(zip(spec.vocabulary, spec.counts.tolist(), strict=True))


@pytest.mark.parametrize(
    ("rule", "added"),
    [("", "zebra yak gnu"), ("min_count: 2", "zebra yak"), ("size: 8", "zebra"), ("file: list", "okapi gnu")],
)
def test_extend_adds_the_rules_words_after_the_sources(trained, rule, added):
    Path("list").write_text("okapi\na\ngnu\n")
    train(*ADAPT, *STILL, f"data.vocabulary={{extend: true, {rule}}}")
    assert vocabulary("new") == vocabulary() + added.split()


@pytest.mark.parametrize("model", [TIED, "model.layers.2={type: softmax}", "model.layers.2.noise=8"])
def test_known_words_keep_their_rows_and_their_odds_wherever_they_move(model):
    train(model, max_steps=5)
    Path("list").write_text("zebra\nd\n<unk>\na\n</s>\nyak\ngnu\nb\n")
    train(model, *ADAPT, *STILL, "data.vocabulary.file=list")
    assert vocabulary("new") == Path("list").read_text().split()
    kept = ["</s>", "<unk>", "a", "b", "d"]
    there, here = ([vocabulary(run).index(word) for word in kept] for run in ("run", "new"))
    old, new = weights("run"), weights("new")
    for name in old.keys() & {"embedding1.table", "output.weight", "output.bias"}:
        assert np.array_equal(new[name][here], old[name][there])
    before, after = (load(run, **CPU).step_many(["a"], [None])[0][0] for run in ("run", "new"))
    assert after[here] - after[here[0]] == approx(before[there] - before[there[0]], abs=1e-5)


def test_new_words_start_as_likely_as_they_are_common():
    """The source's <unk> is trained, and what follows it is known."""
    Path("train.txt").write_text(chain_text(0, 2500).replace("d", "<unk>").replace("é", "<unk>"), "utf-8")
    train()
    model = build("config.yaml", EXTEND, **CPU)
    words = model.graph.schema["tokens"].vocabulary
    after = dict(zip(words, np.exp(model.step_many(words, [None] * len(words))[0]), strict=True))
    zebra, yak, unknown = map(words.index, ("zebra", "yak", "<unk>"))
    assert after["a"][zebra] / after["a"][yak] == approx(120 / 20, rel=0.02)
    assert after["zebra"] == approx(after["<unk>"])
    # Zebra has half of its share of the new text, as the rest goes to the source's words.
    odds = (120 / 302 / 2) / (counts("run")["<unk>"] / sum(counts("run").values()))
    assert after["c"][zebra] / after["c"][unknown] == approx(odds, rel=0.01)


def test_an_unknown_word_that_the_source_never_saw_starts_as_a_new_one(trained):
    train(*ADAPT, *STILL, "data.vocabulary={extend: true, size: 8}")
    bias = dict(zip(vocabulary("new"), weights("new")["output.bias"][:, 0], strict=True))
    assert bias["zebra"] - bias["<unk>"] == approx(np.log(120 / 21), abs=0.02)


def test_the_noise_is_half_the_sources_and_the_model_learns_the_new_words(trained):
    assert "7 of its 7 symbols are kept, and 3 are new" in train(*EXTEND, epochs=15).stderr
    old, new = counts("run"), counts("new")
    news = {"</s>": 61, "zebra": 120, "a": 60, "b": 40, "yak": 20, "gnu": 1}
    for word in [*WORDS, "zebra", "yak", "gnu"]:
        expected = (old.get(word, 0) / sum(old.values()) + news.get(word, 0) / 302) / 2
        assert new[word] / sum(new.values()) == approx(expected, abs=1e-3)
    figures = evaluate("new")
    assert figures["oov"] == 0 and figures["perplexity"] < 1.6 and abs(figures["ln_z_mean"]) < 0.3


def test_a_prepared_corpus_and_characters_extend_too():
    train("data.units=chars", max_steps=2)
    nnlm("prepare", "text", "news.txt", "--units=chars", "-o", "news.h5")
    train(*EXTEND, *STILL, "data.train=news.h5")
    assert vocabulary("new") == vocabulary() + list("zerykgnu")


def test_it_resumes_without_its_source_but_not_with_another_rule(trained):
    train(*EXTEND, "output=whole")
    train(*EXTEND, epochs=1)
    for other in ("data.vocabulary.min_count=2", "data.vocabulary.extend=false"):
        assert "data.vocabulary has changed" in refusal(*train_arguments(*EXTEND, other))
    shutil.rmtree("run")
    train(*EXTEND)
    assert bits("new/last.h5") == bits("whole/last.h5")


def test_a_run_resumes_that_began_when_init_from_ignored_the_vocabulary(trained):
    train(*ADAPT, "output=whole")
    train(*ADAPT, epochs=1)
    assert "data.vocabulary has changed" in refusal(*train_arguments(*ADAPT, "data.vocabulary.size=4"))
    config = load_config(Path("config.yaml"), [*ADAPT, "data.vocabulary.size=4"])
    last = load_checkpoint(Path("new/last.h5"), training=True)
    save_checkpoint(replace(last, config=config), Path("new/last.h5"))
    assert "data.vocabulary has changed" in refusal(*train_arguments(*EXTEND))
    assert "resuming at step" in train(*ADAPT, "data.vocabulary.size=4").stderr
    assert bits("new/last.h5") == bits("whole/last.h5")


def test_such_a_run_resumes_after_its_ignored_word_list_has_moved(trained):
    train(*ADAPT, "output=whole")
    train(*ADAPT, epochs=1)
    Path("list").write_text("a\nb\n")
    config = load_config(Path("config.yaml"), [*ADAPT, "data.vocabulary.file=list"])
    last = load_checkpoint(Path("new/last.h5"), training=True)
    save_checkpoint(replace(last, config=config), Path("new/last.h5"))
    Path("list").rename("moved")
    assert "data.vocabulary is not used" in train(*ADAPT, "data.vocabulary.file=moved").stderr
    assert bits("new/last.h5") == bits("whole/last.h5")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("init_from=null", "needs init_from"),
        ("data.vocabulary.size=6", "already has 7 symbols"),
        ("data.vocabulary={file: list}", "lists none of the text's words"),
        ("model.layers.0.size=9", "'embedding1.table' has shape (7, 8) there, and (10, 9) here"),
    ],
)
def test_mistakes_are_named(trained, setting, message):
    Path("list").write_text("ZEBRA\nYAK\n")
    assert message in refusal(*train_arguments(*EXTEND, setting))


def test_a_text_in_another_case_is_refused(trained):
    """Its words are all added, so no count of OOVs shows the mistake."""
    Path("upper.txt").write_text("A B A ZEBRA\n")
    Path("cased.txt").write_text("A b a zebra\n")
    extended = train(*EXTEND, *STILL, "data.train=[cased.txt, upper.txt]", code=2).stderr
    mixed = train(*STILL, "output=mixed", "data={train: [news.txt, cased.txt, upper.txt]}", code=2).stderr
    for log, other in (extended, "init_from"), (mixed, Path("news.txt").resolve()):
        assert f"upper.txt and {other} differ in letter case, as in 'A' and 'a'" in log
        assert log.count("letter case") == 1
