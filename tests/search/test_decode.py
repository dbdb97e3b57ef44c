"""`nnlm decode`, as a user would run it."""

import json
import re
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
from nnlm.formats.nbest_files import read_nbest
from nnlm.formats.word_lists import read_hotwords

pytestmark = pytest.mark.usefixtures("project")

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
    binary = Path(__file__).parents[1] / "formats/bigram.klm"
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
    scores = {f"{copy}{key}": 4 * SCORES[key] for copy in range(20) for key in ("u1", "u2")}
    texts = {key: "a b" if key.endswith("2") else "zebra a" for key in scores}
    np.savez("dev.npz", **scores)
    Path("ref").write_text("".join(f"{key} {text}\n" for key, text in texts.items()))
    command = [*DECODE, "dev.npz", "--ngram", "lm.arpa", "--ref", "ref"]
    assert report(*command)["wer_after"] > 0
    found = report(*command, "--tune", "dev.npz", "--tune-ref", "ref", "--word-penalty", "0.25")
    assert (found["wer_after"], found["tune"]["wer_after"], found["word_penalty"]) == (0, 0, 0.25)
    printed = nnlm(*command, "--tune", "dev.npz", "--tune-ref", "ref").stdout
    assert report(*command, *printed.splitlines()[0].split()[1:])["wer_after"] == 0

    decoder = api.Decoder("tokens.txt", ngram=api.Ngram("lm.arpa"))
    assert decoder.tune(scores, texts)["lm_weight"] > 0.3
    assert decoder.decode(4 * SCORES["u2"]).text == "a b"


def test_a_little_data_leaves_the_weights_near_the_untuned_ones():
    decoder = api.Decoder("tokens.txt", ngram=api.Ngram("lm.arpa"))
    names = {"u": 2 * heard("a|ab", "a|_b"), "v": 2 * heard("a|ba", "a|b_")}  # the unknown words are right
    weights = decoder.tune(names, {"u": "a ab", "v": "a ba"})
    assert weights["oov_penalty"] == 0 and weights["lm_weight"] > 0.1 and abs(weights["word_penalty"]) < 0.5
    assert decoder.decode(SCORES["u1"]).text == "zebra a"

    many = {f"u{number}": 2 * heard("a|" * 49 + "ab", "a|" * 49 + "_b") for number in range(40)}
    decoder = api.Decoder("tokens.txt", ngram=api.Ngram("lm.arpa"), beam=4)
    assert decoder.tune(many, dict.fromkeys(many, "a " * 49 + "ab"))["oov_penalty"] < 0


def test_untuned_weights_prefer_a_word_to_its_misspelling_but_spell_a_clear_name():
    np.savez("two.npz", u=heard("zebre", "zebra"), v=heard("a|bare"))
    result = nnlm(*DECODE, "two.npz", "--ngram=lm.arpa")
    assert result.stdout == "u zebra\nv a bare\n" and "warning" not in result.stderr


@pytest.mark.parametrize("lists", ["lists", "lists.jsonl"])
def test_lists_keep_the_ranking_the_recordings_and_the_missing(lists):
    Path("order").write_text("u1 talk 7 9\nu2 talk 1.5 3\nu3 call 0 1\n")
    Path("ref").write_text(BEST + "u4 a b\n")
    counting = "--missing=deletions", "--json"
    options = "--context", "--segments=order", "--word-penalty=0.7", "--ref=ref", f"--nbest={lists}"
    first = json.loads(decoded(*FUSED, *options, *counting))
    again = json.loads(nnlm("rescore", lists, "--nbest=again.jsonl", *counting).stdout)
    assert (again["changed"], again["errors_after"], first["errors_after"]) == (0, 2, 2)
    for name in lists, "again.jsonl":
        found = read_nbest(Path(name), in_context=True)
        assert found.recordings == [["u3"], ["u2", "u1"]]
        assert (found.first_pass, found.references["u4"]) == ((1, 0.7, {}), "a b")


def test_lists_keep_the_first_passs_weights_and_so_its_ranking(trained):
    Path("hot").write_text("a c :0.3\n")
    weights = "--lm-weight=0.05", "--word-penalty=0.7", "--oov-penalty=-0.4", "--hotwords=hot"
    best = decoded("--ngram=lm.arpa", *weights, "--nbest=lists", "--margin=30")
    assert nnlm("rescore", "run", "lists", "--lm-weight=0", *ONE_CORE).stdout.splitlines() == sorted(
        best.splitlines()
    )
    options = {"lm_weight": 0.05, "word_penalty": 0.7, "oov_penalty": -0.4, "margin": 30}
    decoder = api.Decoder("tokens.txt", ngram=api.Ngram("lm.arpa"), hotwords={"a c": 0.3}, **options)
    lists = read_nbest(Path("lists"))
    assert lists.first_pass == (0.05, 0.7, {})
    for key, found in zip(SCORES, decoder.decode_many(SCORES.values(), 10), strict=True):
        totals = [ac + 0.05 * lm + 0.7 * len(text.split()) for text, ac, lm in lists.lists[key]]
        assert totals == pytest.approx([each.cost for each in found], abs=1e-3)


def test_a_folder_of_lists_replaces_only_what_decode_wrote_there():
    Path("data").mkdir()
    Path("data/text").write_text("u1 the true words\n")
    assert "data/text would be replaced" in refusal(*DECODE, "scores.npz", "--nbest=data")
    decoded("--nbest=lists", "--ref=ref")
    Path("lists/notes").write_text("mine")
    decoded("--nbest=lists", "--nbest-size=1")
    assert Path("lists/text").read_text() == "u2-1 a c\nu1-1 zebre a\nu3-1\n"
    assert Path("lists/notes").exists() and not Path("lists/ref").exists()


@pytest.mark.parametrize("value", [-100, 0, -np.inf, np.log(1 / 8)])
def test_rows_that_pad_a_batch_are_no_frames(value):
    padded = {key: np.vstack([each, np.full((9, 8), value)]) for key, each in SCORES.items()}
    np.savez("padded.npz", **padded)
    options = *FUSED, "--word-penalty=-4", "--ctm=-"
    assert decoded(*options, scores="padded.npz") == decoded(*options)
    if value == -100:  # joined chunks have them in the middle
        np.savez("padded.npz", **{key: np.roll(each, 3, axis=0) for key, each in padded.items()})
        assert decoded(*options, scores="padded.npz") == decoded(*options)
    if value != 0:
        np.savez("padded.npz", **{key: np.exp(each) for key, each in padded.items()})
        assert decoded(*options, "--probabilities", scores="padded.npz") == decoded(*options)


def test_an_undecided_frame_within_an_utterance_is_a_frame_also_in_a_stream():
    scores = np.vstack([heard("a|"), np.zeros((1, 8)), heard("|b"), np.zeros((3, 8))])
    decoder = api.Decoder("tokens.txt")
    assert decoder.timed_words(scores, 1)[-1].start == 4
    stream = decoder.stream()
    for row in scores:
        stream.feed(row[None])
    assert stream.finish() == [decoder.decode(scores)] == [decoder.decode(scores[:5])]


def test_times_need_the_frame_shift_unless_the_symbols_are_wav2vec2s():
    assert decoded("--ctm=-").startswith("u2 1 0.020 0.020 a")
    Path("tokens.txt").write_text(Path("tokens.txt").read_text().replace("|", "<space>"))
    assert "give --frame-shift" in refusal(*DECODE, "scores.npz", "--ctm=ctm")


def test_words_have_times_and_confidences():
    lines = [line.split() for line in decoded(*FUSED, "--ctm", "-", "--frame-shift", "100").splitlines()]
    assert [" ".join(line) for line in lines] == [
        "u2 1 0.100 0.100 a 1.000",
        "u2 1 0.300 0.200 b 0.267",
        "u1 1 0.000 0.700 zebra 0.833",
        "u1 1 0.900 0.100 a 1.000",
    ]


@pytest.mark.parametrize("line", ["a b", "a b\t2.5", "a b :2", "a b:2.5", "A B: 2", "# names\na\xa0b # ours"])
def test_a_hotword_is_favored(line):
    Path("hot").write_text(f"{line}\n", "utf-8")
    assert decoded("--hotwords", "hot") == GREEDY.replace("a c", "a b")


def test_a_boost_can_be_too_small():
    Path("hot").write_text("b\nzebra :0.1\n")
    assert decoded("--hotwords", "hot", "--hotword-boost", "0.1") == GREEDY


def test_a_number_in_a_hotword_is_a_word_unless_it_is_marked_as_a_boost():
    Path("hot").write_text("route 66\nweb 2.0\nat 10:30\nair 380 :2\nair 320:1.5\nc#\t-1\n")
    boosts = {"route 66": 5, "web 2.0": 5, "at 10:30": 5, "air 380": 2, "air 320": 1.5, "c#": -1}
    assert read_hotwords(Path("hot"), 5) == boosts
    Path("hot").write_text("b 66\n")
    assert "write a number as it is spoken" in refusal(*DECODE, "scores.npz", "--hotwords", "hot")
    Path("tokens.txt").write_text("\n".join(SYMBOLS).replace("z", "6"))
    np.savez("digits.npz", u=heard("a|z_z", "b|z_z"), v=heard("a", "b"))
    assert decoded("--hotwords", "hot", scores="digits.npz") == "u b 66\nv a\n"


@pytest.mark.parametrize(
    ("typed", "letters"),
    [("Ab", "ab"), ("Ab", "AB"), ("A\u2019", "a'"), ("E\u0301a", "éa"), ("É", "e\u0301")],
)
def test_a_hotword_takes_the_recognizers_case_and_form(typed, letters):
    decoder = api.Decoder(["<pad>", "|", *letters, "<0x45>"], hotwords={typed: 3})
    best = decoder.decode(9 * np.eye(5)[[2, 3]])
    assert (best.text, best.boost) == (letters, 3)


def test_a_cased_recognizer_gets_its_hotwords_as_typed():
    scores = np.log([[0.1, 0.1, 0.5, 0.3]])
    assert api.Decoder(["<pad>", "|", "a", "A"], hotwords={"A": 2}).decode(scores).text == "A"
    with pytest.raises(api.InputError, match="cannot spell"):  # though it has each of its bytes
        api.Decoder(["<pad>", "cat", "tab"], hotwords={"bat": 2})


@pytest.mark.parametrize(
    "listed",
    [
        "<eps> 0\na 1\nb 2\nzebra 3\n#0 4\n",
        "a b zebra",
        "# animals\na, b,zebra\n",
        ";;; A header of many words\nA  AH0\nB  B IY1\nZEBRA  Z IY1 B R AH0\n",
        "<unk>\na\t/\u0259/\nb\t/bi/\nzebra\t/zibr\u0259/\n\u4f60\u597d ni3 hao3\n",
        "A  AH0\nB  B IY1\nZEBRA  Z IY1 B R AH0\n",
        "a 1.0 ah_S\nb 0.5 b_B iy_E\nzebra 1.0 z_B iy_I b_I r_I ah_E\n",
        "a ▁a\nb ▁ b\nzebra ▁zebra\n",
    ],
)
def test_a_word_list_closes_the_vocabulary(listed):
    Path("words.txt").write_text(listed, "utf-8")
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


def columns(symbols):
    return {symbol: column for column, symbol in enumerate(symbols)}


def save_json(**files):
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    "lines",
    [
        ["<pad>", " ", *"abczer", ""],
        ["<pad> 0", "  1", *(f"{s} {SYMBOLS.index(s)}" for s in "abczer")],
    ],
)
def test_a_space_may_be_a_symbol(lines):
    Path("tokens.txt").write_text("\r\n".join(lines))
    save_json(vocab=columns(["<pad>", " ", *"abczer"]))
    assert decoded() == decoded("--tokens=vocab.json") == GREEDY


def test_a_vocabulary_may_be_nested_under_languages():
    save_json(vocab={"tur": columns(SYMBOLS)})
    assert decoded("--tokens=vocab.json") == GREEDY
    save_json(vocab={"eng": columns(SYMBOLS[::-1]), "tur": columns(SYMBOLS)})
    assert "eng, tur; give --target-lang" in refusal(*DECODE, "scores.npz", "--tokens=vocab.json")
    assert decoded("--tokens=vocab.json", "--target-lang=tur") == GREEDY
    assert api.Decoder("vocab.json", target_lang="tur").decode(SCORES["u2"]).text == "a c"
    assert "no languages" in refusal(*DECODE, "scores.npz", "--target-lang=tur")


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"</s>": 9, "<s>": 8, "r": 7}},
        {"tokenizer_config": {"added_tokens_decoder": {"0": {"content": "<pad>"}, "7": {"content": "r"}}}},
    ],
)
def test_added_tokens_follow_the_vocabulary_and_silent_ones_need_no_column(files):
    save_json(vocab=columns(SYMBOLS[:-1]), **files)
    assert decoded("--tokens=vocab.json") == GREEDY
    save_json(added_tokens=["r"])
    assert "added_tokens.json" in refusal(*DECODE, "scores.npz", "--tokens=vocab.json")


def test_a_tokenizers_settings_name_the_blank_the_boundary_and_the_case():
    save_json(
        vocab=columns(["_", "/", *"ABCZER"]),
        added_tokens={"<pad>": 8},
        special_tokens_map={"pad_token": {"content": "_"}},
        tokenizer_config={"word_delimiter_token": "/", "do_lower_case": True},
    )
    assert decoded("--tokens=vocab.json") == GREEDY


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


def test_references_in_another_case_are_folded_also_for_tuning():
    Path("upper").write_text("u1 ZEBRA A\nu2 A B\nu3\nu4 A\n")
    tuned = report(*DECODE, "scores.npz", "--tune=scores.npz", "--tune-ref=upper", "--missing=skip")["tune"]
    assert (tuned["wer_after"], tuned["ignored"]) == (50, ["letter case"])
    result = nnlm(*DECODE, "scores.npz", "--ref=upper", "--missing=skip")
    assert "50.00% after" in result.stdout and "1 missing (not counted)" in result.stdout


def test_a_dropped_utterance_is_refused_or_counted_also_in_the_lists_that_are_written(trained):
    np.savez("scores.npz", **SCORES | {"u1": np.full((3, len(SYMBOLS)), np.nan)})
    command = *DECODE, "scores.npz", *FUSED, "--ref=ref", "--skip-bad", "--nbest=lists"
    assert "1 of the 3 references in ref ('u1')" in nnlm(*command, code=2).stderr
    assert not list(Path().glob("lists/*"))
    assert report(*command, "--missing=deletions")["wer_after"] == 50
    assert "('u1')" in refusal("rescore", "run", "lists", *ONE_CORE)
    assert report(*command, "--missing=skip")["wer_after"] == 0
    assert report("rescore", "run", "lists", *ONE_CORE)["missing"] == 0


@pytest.mark.parametrize(
    ("letters", "reference", "expected"),
    [("éb", "e\u0301 b", (0, 2, "word")), ("你好", "你们好吗", (50, 4, "char"))],
)
def test_references_are_compared_as_text_and_in_their_scripts_unit(letters, reference, expected):
    Path("tokens.txt").write_text("\n".join(["<pad>", *letters]), "utf-8")
    Path("ref").write_text(f"u {reference}\n", "utf-8")
    np.savez("two.npz", u=9 * np.eye(3)[1:])
    found = report(*DECODE, "two.npz", "--ref=ref")
    assert (found["wer_after"], found["words"], found["error_unit"]) == expected


def test_a_model_that_lacks_all_words_is_refused():
    np.savez("other.npz", u=4 * heard("ar|ze|" * 30))
    assert "lacks 100% of the words" in refusal(*DECODE, "other.npz", "--ngram=lm.arpa", "-o", "best")
    assert decoded("--ngram=lm.arpa", "--lm-weight=0", scores="other.npz") == "u" + " ar ze" * 30 + "\n"


def test_a_model_in_another_case_scores_alike(trained):
    options = [["--ngram=lm.arpa", "--lm-weight=1"], ["--lm=run", "--lm-weight=1"]]
    lower = [decoded(*each) for each in options]
    Path("tokens.txt").write_text(Path("tokens.txt").read_text().upper())
    assert [decoded(*each) for each in options] == [
        re.sub(" .*", lambda m: m[0].upper(), each) for each in lower
    ]
    assert decoded().lower() != lower[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["scores.npz"], "an earlier utterance has this key"),
        (["--ref", "tokens.txt"], "'u2' is not in tokens.txt"),
        (["--tune", "scores.npz"], "--tune needs --tune-ref"),
        (["--ngram-weight", "0.5"], "needs --lm and --ngram"),
        (["--ctm", "./best"], "two outputs"),
        (["--ctm", "-", "--json"], "standard output"),
        (["--ctm", "tokens.txt", "--frame-shift=10"], "also an input"),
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
