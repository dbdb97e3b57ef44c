"""JSON lists, and those of ESPnet and NeMo, as those tools write them."""

import gzip
import json
from pathlib import Path

import pytest
from runs import nnlm, refusal

from nnlm.errors import InputError
from nnlm.formats.nbest import open_nbest
from nnlm.formats.nbest_files import read_nbest

pytestmark = pytest.mark.usefixtures("project")

LISTS = {
    "v": [("Don't go, \u201cZoë\u201d.", -0.5), ("Do go, Zoe!", -12.25)],
    "u": [('"Yes"', -1.0), ("", -3.0)],
}
EXPECTED = {key: [(text, -score, 0) for text, score in listed] for key, listed in LISTS.items()}
LINES = [
    {"id": key, "hypotheses": [{"text": f" {text}", "score": score} for text, score in listed]}
    for key, listed in LISTS.items()
]
JSONL = "".join(json.dumps(line) + "\n" for line in LINES)
ONE = '{"id": "u", "hypotheses": [{"text": "a", "score": -1}]}\n'


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return Path(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lists.jsonl.gz", JSONL),
        ("lists", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("titled.jsonl", "Lists of [dev]\n\n" + JSONL),
        ("null.jsonl", JSONL.replace('{"id"', '{"recording": "r", "start": null, "id"')),
        ("clock.jsonl", JSONL.replace('{"id"', '{"recording": "r", "start": "0:01", "id"')),
        ("whisper.jsonl", JSONL.replace('"text": "', '"text": "<|en|><|0.00|>').replace("!", "!<|1.20|>")),
        ("lists.json", json.dumps(LINES, indent=2)),
    ],
)
def test_json_is_read_however_it_was_saved(name, text):
    assert read_nbest(write(name, text)).lists == EXPECTED


def test_written_lists_keep_their_spelling_and_other_fields():
    extra = {"audio": {"path": "é\ud800.wav"}, "reference": " Yes! ", "recording": 7, "start": 2}
    lines = [
        line | extra | {"hypotheses": [each | {"tokens": [1]} for each in line["hypotheses"]]}
        for line in LINES
    ]
    result = nnlm("rescore", "-", "--nbest=-", "-o", "best", stdin="\n".join(map(json.dumps, lines)))
    assert Path("best").read_text("utf-8") == f'u "Yes"\nv {LISTS["v"][0][0]}\n'
    written = list(map(json.loads, result.stdout.splitlines()))
    for line in written:
        del line["nnlm_weights"]
        assert [each.pop("nnlm_total") for each in line["hypotheses"]] == [s for _, s in LISTS[line["id"]]]
    assert written == lines


def test_an_empty_list_is_an_empty_hypothesis():
    assert (
        "100.00% after" in nnlm("rescore", "-", stdin='{"id": 1, "hypotheses": [], "reference": "a"}').stdout
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no lists"),
        (ONE + ONE[:30], "line 2 is not JSON"),
        (ONE + "7", "line 2 is not a JSON object"),
        (ONE + "\n" + ONE, "line 3: the id 'u' is also at bad.jsonl, line 1"),
        (ONE.replace("hypotheses", "nbest"), "there is no 'hypotheses'"),
        ('{"id": "u", "hypotheses": ["a"]}', "not a list of objects"),
        (ONE.replace("score", "logprob"), "hypothesis 1: there is no 'score'"),
        (ONE.replace("-1", "-Infinity"), "'score' is -inf, not a finite number"),
        (ONE.replace("-1", "9" * 400), "not a finite number"),
        (ONE.replace("-1", '-1, "word_penalty": 2'), "rename it, as to 'my_word_penalty'"),
        (ONE.replace("-1", '-1, "lm_cost": 2'), "own use for the name 'lm_cost'"),
        (ONE.replace('"a"', r'"\ud800"'), "not text"),
        (ONE.replace('"u"', '"v", "reference": "a"') + ONE, "line 2 has no 'reference'"),
        (ONE.replace("-1}", '0.9}, {"text": "b", "score": 0.1}'), "give their natural logs"),
        (json.dumps({"id": 1, "hypotheses": [{"text": "a", "score": n} for n in range(11)]}), "negate them"),
    ],
)
def test_bad_json_is_refused(text, message):
    assert message in refusal("rescore", write("bad.jsonl", text))


def test_lists_must_be_best_first_but_may_have_a_length_penalty():
    def lists(*listed):
        hypotheses = [{"text": text, "score": score} for text, score in listed]
        return write("lists.jsonl", json.dumps([{"id": n, "hypotheses": hypotheses} for n in range(10)]))

    assert len(read_nbest(lists(("a b c", -6), ("a b", -5), ("a b d", -7))).lists) == 10
    assert "not best first" in refusal("rescore", lists(("a b c", -6), ("a b d", -5), ("a b e", -7)))


def test_replaced_references_leave_no_lines_behind():
    write("lists.jsonl", ONE + '{"id": "gone", "reference": "b"}')
    nnlm("rescore", "lists.jsonl", "--ref", write("ref", "u a\n"), "--nbest=out.jsonl")
    assert read_nbest(Path("out.jsonl")).references == {"u": "a"}


def test_a_folders_further_costs_are_neither_misnamed_nor_left_stale():
    for name, value in {"text": "a", "ac_cost": 1, "score_cost": 2}.items():
        write(f"lists/{name}", f"u-1 {value}\n")
    assert "score_cost: nnlm has its own use" in refusal("rescore", "lists")
    write("again/big_cost.gz", "u-1 2\n")
    with pytest.raises(InputError, match="not made for"), open_nbest(Path("again"), None):
        pass


def espnet_job(folder, keys, spelling="tensor({})"):
    for rank in 0, 1:
        write(f"{folder}/{rank + 1}best_recog/text", "".join(f"{k} {LISTS[k][rank][0]}\n" for k in keys))
        scores = (f"{key} {spelling.format(LISTS[key][rank][1])}\n" for key in keys)
        write(f"{folder}/{rank + 1}best_recog/score", "".join(scores))


@pytest.mark.parametrize("spelling", ["{}", "tensor({:.4f})", "tensor({:.4e}, device='cuda:0')"])
def test_one_job_of_espnet(spelling):
    espnet_job("job", "vu", spelling)
    write("job/10best_recog/text", "u last\n"), write("job/10best_recog/score", "u -9\n")
    assert read_nbest(Path("job")).lists == EXPECTED | {"u": [*EXPECTED["u"], ("last", 9, 0)]}


def test_espnets_jobs_must_be_whole_and_of_one_run():
    write("test/text", "u only the best\n"), write("test/score", "u tensor(-1.)\n")
    for job, key in enumerate("uv", 1):
        write(f"test/logdir/keys.{job}.scp", f"{key} {key}.wav\n")
    espnet_job("test/logdir/output.1", "u")
    assert "keys.2.scp, line 1: 'v' has no hypothesis" in refusal("rescore", "test")
    espnet_job("test/logdir/output.2", "v")
    assert read_nbest(Path("test")).lists == read_nbest(Path("test/logdir")).lists == EXPECTED
    espnet_job("test/logdir/output.3", "v")
    assert "of an earlier run" in refusal("rescore", "test")


def nemo_manifest(keys, **fields):
    lines = (json.dumps({"audio_filepath": f"/data/{key}.wav", "duration": 1.0, **fields}) for key in keys)
    return write("manifest.json", "\n".join(lines))


def test_nemos_rows_follow_its_manifest():
    rows = write(
        "preds", "".join(f"{text}\t{score}\n" for listed in LISTS.values() for text, score in listed)
    )
    found = read_nbest(rows, nemo_manifest("vu", text="a b"))
    assert (found.lists, found.references) == (EXPECTED, {"u": "a b", "v": "a b"})
    assert nnlm("rescore", rows, "--ref", nemo_manifest("vu")).stdout.startswith('u "Yes"\n')
    assert "give the manifest" in refusal("rescore", rows)
    assert "has 4 rows, and manifest.json has 3" in refusal("rescore", rows, "--ref", nemo_manifest("vuw"))


def test_nemos_rows_are_refused_with_another_manifest():
    keys = "abcdefghijkl"
    rows = write("preds.tsv", "".join(f"{key * 4}\t{-k}\n" for key in keys for k in (1, 2)))
    assert "these 4 rows seem to be of two" in refusal("rescore", rows, "--ref", nemo_manifest(keys[:6]))
    turned = write("turned", "".join(f"{key} {key * 4}\n" for key in reversed(keys)))
    assert "12 of 12 lists are nothing like" in refusal("rescore", rows, "--ref", turned)


def test_nemos_rows_are_refused_if_some_lists_are_shorter():
    sizes = {"aaaa": 2, "bbbb": 3, "cccc": 3, "dddd": 4}
    rows = write("preds.tsv", "".join(f"{text}\t{-k}\n" for text in sizes for k in range(sizes[text])))
    assert "line 1: these 3 rows seem to be of two" in refusal("rescore", rows, "--ref", nemo_manifest(sizes))
