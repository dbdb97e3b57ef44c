"""`nnlm decode`, as a user would run it."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import kaldi_native_io
import numpy as np
import pytest
from language_rig import arpa
from runs import ONE_CORE, nnlm, refusal, report, train
from series import integers
from speech import KEYS, predict_text, write_config, write_utterances

import nnlm as api

SYMBOLS = ["<pad>", "|", "a", "b", "c", "z", "e", "r"]
DECODE = ["decode", "--tokens", "tokens.txt", *ONE_CORE]
FUSED = ["--ngram", "lm.arpa", "--lm-weight", "1"]


def heard(text, rival=None):
    """A frame for each character, where _ is the blank. The rival's are a little less likely."""
    rows = np.eye(len(SYMBOLS))
    frames = [
        rows[[0 if each == "_" else SYMBOLS.index(each) for each in line]] for line in (text, rival or text)
    ]
    probabilities = 0.6 * frames[0] + 0.4 * frames[1] + 1e-9
    return np.log(probabilities).astype(np.float32)


SCORES = {"u2": heard("_a|cc_", "_a|bb_"), "u1": heard("zebbr_e||a", "zebbr_a||a"), "u3": heard("__")}
GREEDY, BEST = "u2 a c\nu1 zebre a\nu3\n", "u2 a b\nu1 zebra a\nu3\n"


@pytest.fixture(autouse=True)
def _inputs(project):
    Path("tokens.txt").write_text("".join(f"{symbol} {index}\n" for index, symbol in enumerate(SYMBOLS)))
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("ref").write_text(BEST)
    np.savez("scores.npz", **SCORES)


def decoded(*options, scores="scores.npz"):
    return nnlm(*DECODE, scores, *options).stdout


def test_a_language_model_overrules_the_recognizer(trained):
    assert decoded() == GREEDY
    assert decoded(*FUSED) == decoded(*FUSED, "--lm", "run") == BEST
    np.savez("chain.npz", u=heard("a|b|a", "a|b|c"))  # in the training text, a never follows b
    assert decoded(scores="chain.npz") == "u a b a\n"
    assert decoded("--lm", "run", "--unnormalized", "--lm-weight=1", scores="chain.npz") == "u a b c\n"


def test_a_kenlm_binary_is_read():
    binary = Path(__file__).parents[1] / "data/bigram.klm"
    assert decoded("--ngram", binary, "--lm-weight", "1") == BEST


def test_the_report_has_the_fields_of_rescore_which_reads_the_lists(trained):
    found = report(*DECODE, "scores.npz", *FUSED, "--ref=ref", "--nbest=lists", "-o", "best", "--margin=30")
    assert (found["wer_before"], found["wer_after"], found["words"], found["changed"]) == (50, 0, 4, 2)
    assert Path("best").read_text() == BEST
    options = ["--lm-weight=0", "--lm-cost-weight=0", *ONE_CORE]
    again = report("rescore", "run", "lists", *options)
    assert found.keys() <= again.keys()
    assert (again["wer_before"], again["wer_after"], again["hypotheses"]) == (0, 50, found["hypotheses"])
    assert report("rescore", "run", "lists", *options, "--lm-cost-weight=1")["changed"] == 0
    assert report(*DECODE, "scores.npz", "--ref", "lists/ref", "--nbest", "lists")["wer_oracle"] == 0
    assert report(*DECODE, "scores.npz")["best"] == {"u2": "a c", "u1": "zebre a", "u3": ""}
    assert report(*DECODE, "scores.npz", "--ref", "ref", "--error-unit", "char")["wer_after"] == 25


def test_tuning_finds_weights_that_the_default_misses_and_keeps_those_given():
    np.savez("dev.npz", u2=4 * SCORES["u2"], u1=4 * SCORES["u1"])
    command = [*DECODE, "dev.npz", "--ngram", "lm.arpa", "--ref", "ref"]
    assert report(*command)["wer_after"] > 0
    found = report(*command, "--tune", "dev.npz", "--tune-ref", "ref", "--word-penalty", "0.25")
    assert (found["wer_after"], found["tune"]["wer_after"], found["word_penalty"]) == (0, 0, 0.25)
    printed = nnlm(*command, "--tune", "dev.npz", "--tune-ref", "ref").stdout
    assert report(*command, *printed.splitlines()[0].split()[1:])["wer_after"] == 0

    decoder = api.Decoder("tokens.txt", ngram=api.Ngram("lm.arpa"))
    assert decoder.tune({"u": 4 * SCORES["u2"]}, {"u": "a b"})["lm_weight"] > 0.3
    assert decoder.decode(4 * SCORES["u2"]).text == "a b"


def test_words_have_times_and_confidences():
    lines = [line.split() for line in decoded(*FUSED, "--ctm", "-", "--frame-shift", "100").splitlines()]
    assert [" ".join(line) for line in lines] == [
        "u2 1 0.100 0.100 a 1.000",
        "u2 1 0.300 0.200 b 0.400",
        "u1 1 0.000 0.700 zebra 0.880",
        "u1 1 0.900 0.100 a 1.000",
    ]


@pytest.mark.parametrize("line", ["a b", "a b 2", "a b\t2.5", "a b :2"])
def test_a_hotword_is_favored(line):
    Path("hot").write_text(f"{line}\n")
    assert decoded("--hotwords", "hot") == GREEDY.replace("a c", "a b")


def test_a_boost_can_be_too_small():
    Path("hot").write_text("b\nzebra 0.1\n")
    assert decoded("--hotwords", "hot", "--hotword-boost", "0.1") == GREEDY


def test_a_word_list_closes_the_vocabulary():
    Path("words.txt").write_text("<eps> 0\na 1\nb 2\nzebra 3\n#0 4\n")
    assert decoded("--words", "words.txt") == BEST


def test_every_kind_of_file_gives_the_same():
    with kaldi_native_io.FloatMatrixWriter("ark,scp:s.ark,s.scp") as writer, h5py.File("s.h5", "w") as file:
        for key, scores in SCORES.items():
            writer.write(key, scores)
            file[key] = scores
    np.savez_compressed("logits.npz", **{key: np.float16(each[None] + 7) for key, each in SCORES.items()})
    np.savez("zeros.npz", **{key: np.where(each < -9, -np.inf, each) for key, each in SCORES.items()})
    np.savez("posteriors.npz", **{key: np.exp(each) for key, each in SCORES.items()})
    for name in "s.ark", "scp:s.scp", "s.h5", "logits.npz", "zeros.npz":
        assert sorted(decoded(*FUSED, scores=name).splitlines()) == sorted(BEST.splitlines())
    assert decoded(*FUSED, "--probabilities", scores="posteriors.npz") == BEST
    assert nnlm(*DECODE, "ark:-", *FUSED, stdin=Path("s.ark").read_bytes()).stdout == BEST


def test_symbols_may_be_spelled_and_listed_in_other_ways():
    Path("vocab.json").write_text(json.dumps({symbol: SYMBOLS.index(symbol) for symbol in sorted(SYMBOLS)}))
    assert decoded("--tokens", "vocab.json") == GREEDY
    Path("tokens.txt").write_text("\n".join(["<blk>", "▁", *SYMBOLS[2:], "#0", "#1"]), "utf-8")
    assert decoded() == GREEDY
    Path("tokens.txt").write_text("\n".join(["-", "_", *SYMBOLS[2:]]))
    assert "has no blank" in refusal(*DECODE, "scores.npz")
    assert decoded("--blank", "-", "--word-boundary", "_") == GREEDY
    assert decoded("--blank", "-").startswith("u2 a _ c\n")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda scores: scores[:, 1:], [], "has 7 scores a frame, but tokens.txt has 8 symbols"),
        (lambda scores: scores.T, [], "transpose"),
        (lambda scores: scores[0], [], "of shape (8,)"),
        (
            lambda scores: scores * [[1], [1], [np.nan], [1], [1], [1]],
            [],
            "'u2' (bad.npz): frame 2 holds NaN",
        ),
        (lambda scores: scores - np.inf, [], "frame 0 holds NaN or infinity"),
        (np.exp, [], "holds probabilities, not their logs"),
        (np.asarray, ["--probabilities"], "for logs, leave out --probabilities"),
        (lambda scores: np.abs(scores), [], "holds costs"),
        (lambda scores: np.array([{}]), [], "not an array of numbers"),
    ],
)
def test_bad_scores_are_named(change, options, message):
    np.savez("bad.npz", u2=change(SCORES["u2"]))
    Path("best").write_text("must survive")
    assert message in refusal(*DECODE, "bad.npz", *options, "-o", "best", "--ctm", "ctm", "--frame-shift=10")


def test_doubtful_references_get_a_warning():
    Path("ref").write_text("u1 ZEBRA A\nu2 A B\nu3\nu4 A\n")
    warnings = nnlm(*DECODE, "scores.npz", "--ref", "ref").stderr
    assert "--fold-case" in warnings and "1 of 4 references have no utterance" in warnings


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("--hotwords", "a\n\nb :high\n", "list.json, line 3: write words"),
        ("--hotwords", "a 1e999\n", "line 1: write words"),
        ("--hotwords", " \n", "is empty; list some words"),
        ("--words", "<eps> 0\n", "lists no words"),
        ("--tokens", '{"<pad>": 0,\n}', "line 2: this is not JSON"),
        ("--tokens", '{"<pad>": 0, "a": 2}', "an id from 0 up"),
    ],
)
def test_a_bad_list_is_named(option, content, message):
    Path("list.json").write_text(content)
    assert message in refusal(*DECODE, "scores.npz", option, "list.json")


def test_bad_utterances_can_be_skipped():
    np.savez("bad.npz", **SCORES, u4=SCORES["u1"] * np.nan)
    result = nnlm(*DECODE, "bad.npz", "--skip-bad")
    assert result.stdout == GREEDY and "'u4'" in result.stderr


def test_damaged_archives_are_named():
    with kaldi_native_io.FloatMatrixWriter("ark:s.ark") as writer:
        writer.write("u1", SCORES["u1"])
    for name in "s.ark", "scores.npz":
        Path(name).write_bytes(Path(name).read_bytes()[:-40])
        assert "truncated" in refusal(*DECODE, name)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**45, 8)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("u.npy", header.getvalue())
    assert "damaged" in refusal(*DECODE, "huge.npz")


def test_a_model_in_another_case_is_refused(trained):
    Path("tokens.txt").write_text(Path("tokens.txt").read_text().upper())
    Path("list").write_text("zebra\n")
    for option in ["--ngram", "lm.arpa"], ["--lm", "run"], ["--words", "list"]:
        assert "another letter case" in refusal(*DECODE, "scores.npz", *option, "--lm-weight=1")
    assert "cannot spell the hotword 'zebra'" in refusal(*DECODE, "scores.npz", "--hotwords", "list")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["scores.npz"], "an earlier utterance has this key"),
        (["--ref", "tokens.txt"], "'u2' is not in tokens.txt"),
        (["--tune", "scores.npz"], "--tune needs --tune-ref"),
        (["--ngram-weight", "0.5"], "needs --lm and --ngram"),
        (["--ctm", "./best"], "two outputs"),
        (["--ctm", "-", "--json"], "standard output"),
        (["--ctm", "scores.npz", "--frame-shift=10"], "also an input"),
        (["--nbest", "ref"], "not a folder"),
    ],
)
def test_a_mistake_is_named(options, message):
    assert message in refusal(*DECODE, "scores.npz", "-o", "best", *options)


@pytest.mark.parametrize("symbols", [["<space>", "a", "b"], ["a", "b", "zebra"]])
def test_an_own_model_decodes_as_its_scores_do(symbols):
    write_utterances(integers(1, 0, 3, [3, 1, 4, 1, 2, 2]), symbols)
    write_config("ctc")
    train()
    greedy = predict_text("train.h5")
    Path("ref").write_text("".join(f"{key} {' '.join(greedy[key])}\n" for key in KEYS))
    nnlm("predict", "run", "train.h5", "-o", "s.h5", *ONE_CORE)
    Path("tokens.txt").write_text("\n".join(["<blank>", *symbols]))
    own = report("decode", "run", "train.h5", *FUSED, "--ref=ref", "-o", "-", "--ctm=own.ctm", *ONE_CORE)
    assert own["wer_before"] == 0 < own["wer_after"]
    assert report(*DECODE, "s.h5", *FUSED, "--ctm=other.ctm", "--frame-shift=10")["best"] == own["best"]
    assert Path("own.ctm").read_text() == Path("other.ctm").read_text() != ""


def test_a_language_model_is_no_recognizer_nor_the_reverse(trained):
    assert "'ctc' output" in refusal("decode", "run", "test.txt", *ONE_CORE)
    assert "--tokens FILE" in refusal("decode", "scores.npz")
    write_utterances(integers(1, 0, 2, [1] * 6), ["a", "b"])
    write_config("ctc")
    train("output=ctc")
    assert "needs a language model" in refusal(*DECODE, "scores.npz", "--lm", "ctc", "--lm-weight=1")
