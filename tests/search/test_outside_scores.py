"""Further scores that come with the lists, and rescoring without a model."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from edit_distance import distance
from language_rig import CPU, Opened
from runs import ONE_CORE, nnlm, refusal, report

import nnlm as api

pytestmark = pytest.mark.usefixtures("project")


def write(name, lines):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return lines


def read(name):
    return list(map(json.loads, Path(name).read_text("utf-8").splitlines()))


def noisy_lists(name, seed, **more):
    """`big` knows more of the errors than the recognizer does. `more` makes further fields from those."""
    random, lines = np.random.default_rng(seed), []
    for number in random.permutation(60).tolist():
        truth, listed = random.choice([*"abcd"], 5).tolist(), []
        for _ in range(5):
            words = np.where(random.random(5) < 0.7, truth, random.choice([*"abcd"], 5)).tolist()[
                : random.integers(4, 6)
            ]
            errors = distance(truth, words)
            score, big = -20 - errors + random.normal(0, [2, 1])
            fields = {field: make(errors) for field, make in more.items()}
            listed.append({"text": " ".join(words), "score": score, "big": big, **fields})
        listed.sort(key=lambda each: -each["score"])
        lines.append({"id": f"r{number % 3}-{number}", "hypotheses": listed, "reference": " ".join(truth)})
    return write(name, lines)


@pytest.mark.parametrize("has_model", [False, True])
def test_json_and_cost_files_rank_as_a_plain_computation(trained, has_model):
    lines, model = noisy_lists("lists.jsonl", 0), api.load("run", **CPU)
    rows = {f"{line['id']}-{k}": each for line in lines for k, each in enumerate(line["hypotheses"], 1)}
    Path("kaldi").mkdir()
    for file, field in {"text": "text", "ac_cost": "score", "big_cost": "big"}.items():
        values = (each[field] if file == "text" else -each[field] for each in rows.values())
        Path("kaldi", file).write_text("".join(map("{} {}\n".format, rows, values)))
    texts, opened = [each["text"] for each in rows.values()], Opened.network()
    scored = zip(texts, model.score_tokens(texts), strict=True)
    lm = {text: opened(text.split(), each.log_probs).sum() for text, each in scored}

    def total(each):
        own = each["score"] + 0.8 * each["big"] + 0.5 * len(each["text"].split())
        return own + has_model * 0.2 * lm[each["text"]]

    weight = {"big": 0.8, "word-penalty": -0.5} | ({"lm_weight": 0.2} if has_model else {})
    best = {line["id"]: max(line["hypotheses"], key=total)["text"] for line in lines}
    for lists in "lists.jsonl", "kaldi":
        assert (model.rescore if has_model else api.rescore)(
            lists, weight=weight, nbest="out.jsonl"
        ).best == best
        written = {line["id"]: line["hypotheses"] for line in read("out.jsonl")}
        assert list(written) == [line["id"] for line in lines]
        for line in lines:
            expected = sorted(map(total, line["hypotheses"]), reverse=True)
            assert [each["nnlm_total"] for each in written[line["id"]]] == pytest.approx(expected, abs=1e-4)
        again = api.rescore("out.jsonl")
        assert (again.best, again.changed) == (best, 0)


@pytest.mark.parametrize("model", [[], ["run"]])
def test_tuning_finds_a_scores_worth_and_prints_options_that_repeat_it(trained, model):
    for seed, name in enumerate(["dev.jsonl", "test.jsonl"]):
        noisy_lists(name, seed, **{"other lm": lambda errors: -1.0 - errors % 2})
    command = ["rescore", *model, "test.jsonl", *ONE_CORE]
    tuned = report(*command, "--tune=dev.jsonl")
    assert tuned["weight"]["big"] > 0.5 and tuned["errors_after"] < 0.8 * tuned["errors_before"]
    options = shlex.split(nnlm(*command, "--tune=dev.jsonl").stdout.splitlines()[0])[1:]
    assert report(*command, *options) == tuned | {"tune": None}


def test_a_score_without_a_weight_is_named_and_does_not_count():
    noisy_lists("lists.jsonl", 0)
    result = nnlm("rescore", "lists.jsonl")
    assert " 0 of 60 utterances changed" in result.stdout and "do not count: big;" in result.stderr


def test_numbers_that_are_no_scores_are_not_tuned():
    noisy_lists("plain.jsonl", 0)
    more = {"wer": lambda n: 20 * n, "wordAccuracy": lambda n: -n, "start": lambda n: 1e3 / (1 + n)}
    noisy_lists("more.jsonl", 0, **more, confidence=lambda n: 0.5**n, is_best=lambda n: n == 0)
    plain, found = (nnlm("rescore", name, "--tune", name) for name in ("plain.jsonl", "more.jsonl"))
    assert found.stdout == plain.stdout.replace("plain", "more")
    assert "wer, wordAccuracy, start, confidence;" in found.stderr and "references" not in plain.stderr


@pytest.mark.parametrize("leak", [lambda errors: -errors, lambda errors: int(errors == 0)])
def test_a_score_that_knows_the_references_needs_a_given_weight(leak):
    noisy_lists("leaky.jsonl", 0, reward=leak)
    noisy_lists("fair.jsonl", 1, reward=lambda errors: -1.0 - errors % 2)
    for lists, tuning in ("leaky.jsonl", "fair.jsonl"), ("fair.jsonl", "leaky.jsonl"):
        assert "leaky.jsonl: 'reward' seems to be made from" in refusal("rescore", lists, "--tune", tuning)
    assert "seems to be made from" in nnlm("rescore", "leaky.jsonl", "--weight=reward=1").stderr
    assert "references" not in nnlm("rescore", "leaky.jsonl", "--weight=reward=0").stderr


def test_a_score_in_quotes_is_named_as_the_cause():
    noisy_lists("quoted.jsonl", 0, small=lambda errors: f"-{errors % 2}.5")
    noisy_lists("bare.jsonl", 1, small=lambda errors: -0.5 - errors % 2)
    for arguments in "quoted.jsonl --tune=bare.jsonl", "quoted.jsonl --weight=small=1":
        assert "line 1: 'small' is a number in quotes" in refusal("rescore", *arguments.split())
    assert report("rescore", "quoted.jsonl", "--weight=small=0")["changed"] == 0
    assert "lm_weight" not in refusal("rescore", "bare.jsonl", "--weight=xyz=1")


def test_subtracting_without_a_model_is_tuned_or_given_a_weight():
    """The recognizer leans to the word that its transcripts are full of."""
    Path("own.arpa").write_text("\\data\\\nngram 1=4\n\\1-grams:\n-99 <s>\n-1 </s>\n-0.1 a\n-1 b\n\\end\\\n")
    listed = [{"text": "a", "score": -2}, {"text": "b", "score": -3}]
    write("lists.jsonl", [{"id": number, "hypotheses": listed, "reference": "b"} for number in range(40)])
    command = "rescore", "lists.jsonl", "--subtract=own.arpa"
    assert "has no default weight" in refusal(*command)
    for way in "--tune=lists.jsonl", "--subtract-weight=1":
        assert report(*command, way)["errors_after"] == 0


def test_a_score_must_be_in_both_sets_and_in_every_hypothesis():
    lines = noisy_lists("more.jsonl", 0, small=lambda errors: -1.0 - errors % 2)
    noisy_lists("plain.jsonl", 1)
    command = "rescore", "more.jsonl", "--tune=plain.jsonl"
    assert "'small' and plain.jsonl has none" in refusal(*command)
    assert "plain.jsonl lacks the score 'small'" in nnlm(*command, "--weight=small=0.1").stderr
    assert list(report("rescore", "plain.jsonl", "--tune=more.jsonl")["weight"]) == ["big"]
    lines[2]["hypotheses"][1]["small"] = None
    write("more.jsonl", lines)
    assert "line 3: a hypothesis has no finite 'small'" in refusal(
        "rescore", "more.jsonl", "--weight=small=1"
    )
    assert report(*command, "--weight=small=0")["weight"]["small"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lists.jsonl --weight=bug=1", "no score 'bug'; did you mean 'big'?"),
        ("lists.jsonl --weight=big", "give a name and a finite number"),
        ("lists.jsonl --weight=big=nan", "give a name and a finite number"),
        ("lists.jsonl --weight=big=1 --weight=big=2", "given twice"),
        ("lists.jsonl --weight=word_penalty=1 --word-penalty=2", "given twice"),
        ("run lists.jsonl --weight=lm_weight=-1", "--lm-weight is -1"),
        ("run lists.jsonl --weight=also_weight_1=1", "no score 'also_weight_1'"),
        ("lists.jsonl --lm-weight=1", "needs a model"),
        ("lists.jsonl --context", "needs a model"),
        ("run", "is a model"),
        ("lists.jsonl --nbest=lists.jsonl", "also an input"),
        ("lists.jsonl -o best.jsonl", "give --nbest best.jsonl"),
    ],
)
def test_wrong_arguments_are_refused(trained, arguments, message):
    write("lists.jsonl", [{"id": "u", "hypotheses": [{"text": "a", "score": -1, "big": -2}]}])
    assert message in refusal("rescore", *arguments.split())


def test_a_second_model_shares_the_weight_of_the_first(trained):
    noisy_lists("lists.jsonl", 0)
    model = api.load("run", **CPU)
    first = model.rescore("lists.jsonl", also=[model], weight={"also_weight_1": 0.25}, nbest="once.jsonl")
    second = model.rescore("once.jsonl", nbest="twice.jsonl")
    assert (first["lm_weight"], first["also_weights"]) == (0.15, [0.25])
    assert [second["lm_weight"], *map(second["weight"].get, ["nnlm_lm", "nnlm_also_1"])] == [
        0.2,
        0.075,
        0.125,
    ]
    assert api.rescore("once.jsonl", tune="once.jsonl").errors_after < first.errors_after
    assert second.best == first.best == api.rescore("twice.jsonl").best


def test_means_per_token_get_no_default_weights(trained):
    listed = [{"text": text, "score": -0.4 - rank / 100} for rank, text in enumerate("ab")]
    write("lists.jsonl", [{"id": number, "hypotheses": listed} for number in range(10)])
    assert "seem to be means" in refusal("rescore", "run", "lists.jsonl", *ONE_CORE)
    assert report("rescore", "run", "lists.jsonl", "--lm-weight=0", *ONE_CORE)["changed"] == 0


def test_spellings_of_the_same_words_do_not_sway_the_tuner():
    lines = noisy_lists("plain.jsonl", 0)
    for line in lines:
        first, *others = line["hypotheses"]
        variants = [first | {"text": first["text"] + mark, "score": first["score"] - 1e-6} for mark in "!?,;"]
        listed = [first, *variants, *others]
        line["hypotheses"] = [each | {"text": each["text"].capitalize() + "."} for each in listed]
    write("cased.jsonl", lines)
    plain, cased = (api.rescore(name, tune=name) for name in ("plain.jsonl", "cased.jsonl"))
    assert cased.weights == plain.weights and cased.ignored == ["letter case", "punctuation"]
    assert (cased.errors_after, cased.errors_oracle) == (plain.errors_after, plain.errors_oracle)


def test_lists_ranked_by_their_means_need_no_weights(trained):
    """By the sums alone, the hypothesis that stops early would win."""
    scores = {"a b c d": -2.0, "a b c a": -2.2, "a b d d": -2.4, "a b c c": -2.6, "a": -1.4}
    listed = [{"text": text, "score": score} for text, score in scores.items()]
    write("whisper.jsonl", [{"id": f"u{number}", "hypotheses": listed} for number in range(30)])
    assert report("rescore", "run", "whisper.jsonl", *ONE_CORE)["word_penalty"] == -0.5
    assert report("rescore", "run", "whisper.jsonl", "--lm-weight=0", *ONE_CORE)["changed"] == 0
