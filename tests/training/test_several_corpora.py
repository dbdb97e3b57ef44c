"""`data.train` as a list, and `data.valid` as a mapping."""

import shutil
import signal
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from language_rig import CPU, vocabulary
from pytest import approx
from runs import (
    CONFIG,
    bits,
    evaluate,
    metrics,
    nnlm,
    refusal,
    report,
    signal_in_step,
    train,
    train_arguments,
)

from nnlm import build, load
from nnlm.config.load import load_config
from nnlm.metrics.curves import draw, read_metrics

pytestmark = pytest.mark.usefixtures("project")

MIXED = "data.train=[{path: train.txt, weight: 0.5}, {path: news.txt, weight: 2.5}]"
SETS = "data.valid={news: news.txt, chain: valid.txt}"
REGRESSION = "model.layers=[{type: linear, size: 4}, {type: mse}]"


@pytest.fixture(autouse=True)
def _news(project):
    Path("news.txt").write_text("zebra a zebra b\n" * 40 + "a yak zebra zebra\n" * 20 + "gnu\n")


def counted(name):
    lines = [line.split() for line in Path(name).read_text("utf-8").splitlines() if line.strip()]
    return Counter(word for line in lines for word in [*line, "</s>"])


def schema(*settings):
    return build("config.yaml", settings, **CPU).graph.schema


def write_corpus(name, lengths, **streams):
    """Each stream is its data, or a mapping of its datasets."""
    with h5py.File(name, "w") as file:
        for stream, given in streams.items():
            datasets = given if isinstance(given, dict) else {"data": given}
            for key, value in ({"offsets": np.cumsum([0, *lengths])} | datasets).items():
                file[f"{stream}/{key}"] = value


def test_the_vocabulary_is_the_union_and_the_noise_goes_by_the_weights():
    assert "news.txt: weight 2.5, 755 frames an epoch" in train(MIXED, max_steps=1).stderr
    spec, chain, news = load("run", **CPU).graph.schema["tokens"], counted("train.txt"), counted("news.txt")
    expected = {word: chain[word] + 5 * news[word] for word in {*chain, *news, "<unk>"}}
    assert dict(zip(spec.vocabulary, spec.counts.tolist(), strict=True)) == expected


@pytest.mark.parametrize("mode", ["unordered", "streamed"])
def test_the_model_learns_the_weighted_probabilities(mode, monkeypatch):
    monkeypatch.setattr("nnlm.data.batching.mixture.RUN_FRAMES", 16)  # so that these small corpora mix finely
    for word in "ab":
        Path(word).write_text(f"{word}\n" * 6000)
    corpora = "data={train: [{path: a, weight: 0.5}, {path: b, weight: 1.5}]}"
    train(corpora, "model.layers=[{type: embedding, size: 4}, {type: softmax}]", mode=mode, schedule="linear")
    first = np.exp(load("run", **CPU).step_many(["</s>"], [None])[0][0])
    assert first[[vocabulary().index(word) for word in "ab"]] == approx([0.25, 0.75], abs=0.06)


def test_size_ranks_with_weights_and_min_count_counts_without():
    nnlm("prepare", "text", "news.txt", "-o", "news.h5")
    heavy = "data.train=[train.txt, {path: news.h5, weight: 100}]"
    tokens = schema(heavy, "data.vocabulary.size=6")["tokens"]
    assert tokens.vocabulary == ["</s>", "<unk>", "zebra", "a", "b", "yak"]
    assert tokens.counts[1] == 100 + sum(counted("train.txt")[word] for word in "cdé")
    assert {"yak", "gnu"} & set(schema(heavy, "data.vocabulary.min_count=2")["tokens"].vocabulary) == {"yak"}


@pytest.mark.parametrize("units", ["chars", "{type: sentencepiece, size: 20}"])
def test_units_cover_all_the_texts(units):
    settings = MIXED, f"data.units={units}"
    train(*settings, max_steps=1)
    assert evaluate("run", "news.txt")["oov"] == evaluate("run", "train.txt")["oov"] == 0
    assert "resuming at step 1" in train(*settings, max_steps=2).stderr
    assert report("info", "run/config.yaml")["vocabulary_size"] == len(vocabulary())


def test_a_source_is_extended_by_the_words_of_all(trained):
    Path("more.txt").write_text("okapi a\n")
    train(
        "init_from=run",
        "output=new",
        "data.train=[news.txt, more.txt]",
        "data.vocabulary.extend=true",
        epochs=1,
    )
    assert vocabulary("new") == [*vocabulary(), "zebra", "yak", "gnu", "okapi"]


def test_a_list_of_one_is_that_path(trained):
    train("data.train=[train.txt]", "output=listed")
    assert bits("listed/last.h5") == bits("run/last.h5")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"mode": "streamed", "reset": "never"}, {"chunk_size": "null", "batch_size": 32}], ids=str
)
def test_a_stopped_run_ends_with_the_same_bits(options, monkeypatch):
    monkeypatch.setattr("nnlm.data.batching.mixture.RUN_FRAMES", 100)
    options |= {"epochs": 3, "schedule": "cosine"}
    train(MIXED, SETS, "output=whole", **options)
    with signal_in_step(metrics("whole")[0]["step"] + 3, signal.SIGTERM):
        train(MIXED, SETS, code=128 + signal.SIGTERM, **options)
    train(MIXED, SETS, **options)
    assert bits("run/last.h5") == bits("whole/last.h5")
    assert [row["valid"] for row in metrics()] == [row["valid"] for row in metrics("whole")]


def test_other_corpora_weights_or_sets_do_not_resume():
    train(MIXED, SETS, max_steps=1)
    for change, message in {
        "data.train.1.weight=2": "data.train.1.weight was 2.5, and is now 2.0",
        "data.train.0.path=test.txt": "test.txt) has other content",
        "data.train=[train.txt, news.txt, test.txt]": "data.train.2 was added",
        "data.valid={news: news.txt}": "data.valid.chain was removed",
        "data.valid={chain: valid.txt, news: news.txt}": "the first validation set was data.valid.news",
    }.items():
        assert message in refusal(*train_arguments(MIXED, SETS, change))


def test_every_set_is_reported_and_the_first_steers():
    """Training on one text makes the other ever less likely."""
    Path("other.txt").write_text("a a a\nb b b\n")
    log = train("data.valid={other: other.txt, chain: valid.txt}", epochs=9, patience=2).stderr
    rows = metrics()
    other, chain = ([row["valid"][name]["perplexity"] for row in rows] for name in ("other", "chain"))
    assert [row["valid_perplexity"] for row in rows] == other
    assert np.argmin(other) < np.argmin(chain) and len(rows) == np.argmin(other) + 3
    assert "; valid.other perplexity" in log and "; valid.chain perplexity" in log
    assert evaluate("run/last.h5", "valid.txt")["perplexity"] == approx(chain[-1], rel=1e-5)
    Path("other.txt").unlink()
    assert evaluate("run")["perplexity"] == approx(min(other), rel=1e-5)
    figure = draw({"run": read_metrics(Path("run"))}, "epoch", None)
    drawn = {axes.get_ylabel(): list(axes.lines[0].get_ydata()) for axes in figure.axes[:-1]}
    assert drawn == {"valid_perplexity": other, "valid.chain.perplexity": chain}


def test_paths_are_relative_to_the_config_and_move_with_the_run(project):
    Path("sub").mkdir()
    text = CONFIG.replace("train.txt", "[../train.txt, {path: ../news.txt}]")
    Path("sub/config.yaml").write_text(text.replace("valid.txt", "{a: ../valid.txt, b: b.txt}"))
    data = load_config(Path("sub/config.yaml"), ["data.train.0.weight=3", "data.valid.c=1e3"]).data
    assert [(each.path, each.weight) for each in data.train] == [
        (project / "train.txt", 3),
        (project / "news.txt", 1),
    ]
    assert data.valid == {"a": project / "valid.txt", "b": project / "sub/b.txt", "c": project / "1e3"}
    Path("[1]").touch()
    assert load_config(Path("config.yaml"), ["data.train=[1]"]).data.train == project / "[1]"
    train(MIXED, SETS, max_steps=1)
    for name in ("run", "train.txt", "news.txt", "valid.txt", "test.txt"):
        shutil.move(name, "sub")
    assert "resuming at step 1" in train(config="sub/run/config.yaml", max_steps=2).stderr


@pytest.mark.parametrize("seed", range(3))
def test_normalization_is_that_of_the_frames_repeated_by_weight(seed):
    rng = np.random.default_rng(seed)
    one, two = rng.normal(size=(30, 2)).astype(np.float32), rng.normal([5, -9], [2, 3], (12, 2))
    write_corpus("one.h5", [10, 20], features={"data": one, "columns": ["x", "y"]}, targets=one)
    write_corpus("two.h5", [12], features={"data": two[:, ::-1], "columns": ["y", "x"]}, targets=two)
    data = (
        "data={train: [{path: one.h5, weight: 0.8}, {path: two.h5, weight: 1.2}], normalize: mean-variance}"
    )
    spec, repeated = schema(data, REGRESSION)["features"], np.concatenate([one] * 2 + [two] * 3)
    assert spec.shift == approx(repeated.mean(0)) and spec.scale == approx(repeated.std(0))
    assert spec.span == approx(np.ptp(repeated, axis=0))


def test_transcripts_are_matched_by_spelling():
    """Each frame shows its letter. The second corpus has other ids, and the longest transcript."""
    for name, letters, said in ("one.h5", "ab", "ab"), ("two.h5", "cb", "cbcbc"):
        ids = np.tile([letters.index(letter) for letter in said], 20)
        shown = np.eye(3)[["abc".index(letter) for letter in said] * 20]
        targets = {"data": ids, "vocabulary": list(letters)}
        write_corpus(name, [len(said)] * 20, features=shown, targets=targets)
    settings = "data={train: [one.h5, {path: two.h5, weight: 2}]}", "model.layers=[{type: ctc}]"
    train(*settings, epochs=15, optimizer="{learning_rate: 0.1}")
    spec = load("run", **CPU).graph.schema["targets"]
    assert (spec.vocabulary, spec.counts.tolist()) == (["a", "b", "c"], [20, 100, 120])
    assert evaluate("run", "one.h5")["errors"] == evaluate("run", "two.h5")["errors"] == 0


def test_corpora_that_do_not_fit_together_are_named():
    write_corpus("one.h5", [4], features=np.ones((4, 2)), targets=np.ones(4))
    write_corpus("wide.h5", [4], features=np.ones((4, 3)), targets=np.ones(4))
    for units in ("words", "chars"):
        nnlm("prepare", "text", "news.txt", "--units", units, "-o", f"{units}.h5")
    for data, message in {
        "[one.h5, wide.h5]": "2 columns of numbers in 'features', but data.train.1 has 3",
        "[train.txt, one.h5]": "the streams tokens, but data.train.1 has features, targets",
        "[words.h5, train.txt, chars.h5]": "data.train.2 has other units (chars)",
        "[one.h5, one.h5], vocabulary: {size: 5}": "data.vocabulary applies to text",
        "[train.txt, words.h5], units: chars": "words.h5 is a corpus",
        "[train.txt, /dev/null], units: {type: sentencepiece, size: 9}": "can be read only once",
    }.items():
        assert message in refusal(*train_arguments(f"data={{train: {data}}}"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.train=[]", "data.train: is empty"),
        ("data.train={path: train.txt}", "data.train: should be a path, or a list"),
        ("data.train=[train.txt, gone.txt]", "gone.txt does not exist"),
        ("data.train=[train.txt, {weight: 2}]", "data.train.1.path: this key is required"),
        ("data.train=[{path: train.txt, wieght: 2}]", "did you mean 'weight'"),
        ("data.train=[{path: train.txt, weight: 0}]", "data.train.0.weight: should be greater than 0"),
        ("data.train=[{path: train.txt, weight: .nan}]", "data.train.0.weight: should be"),
        ("data.train=[{path: train.txt, weight: 1e30}]", "data.train.0.weight: should be less"),
        ("data.train=[{path: train.txt, weight: 1e-30}]", "an epoch may be empty"),
        ("data.valid={}", "data.valid: is empty"),
        ("data.valid=[valid.txt]", "data.valid: should be a path, or a mapping of names"),
        ("data.valid={../x: valid.txt}", "should be letters, digits"),
        ("data.valid={a: valid.txt, b: null}", "data.valid.b: should be a path"),
        ("data.valid={a: valid.txt, b: gone.txt}", "data.valid.b: "),
    ],
)
def test_mistakes_are_named(setting, message):
    assert message in refusal(*train_arguments(setting))
