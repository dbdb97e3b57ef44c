"""Every way of marking words: what is printed, timed and boosted. The search against brute force."""

import base64
import itertools
import math
import re
from collections import defaultdict
from pathlib import Path

import kenlm
import numpy as np
import pytest
from language_rig import UNIGRAMS, Opened, arpa

import nnlm
from nnlm.errors import InputError
from nnlm.search.ctc.alphabet import Alphabet
from nnlm.search.ctc.hotwords import Hotwords

# GPT-2's and icefall's letters for some bytes, as their own lists have them.
GPT2 = ["Ġcaf", "Ã©", "Ġ", "ä»Ĭ", "å¤", "©", "Ċ", "ok", "Ġthe", "##", "@@", "|", "<|endoftext|>"]
ICEFALL = ["▁ƊĢŔ", "▁ƊĢō", "▁ƌ", "Ĵ", "Ĥ", "▁WI", "FI", "▁ƎĽĥ", "<sos/eos>", "<unk>"]
WHISPER = [base64.b64encode(each).decode() for each in (b" caf", b"\xc3", b"\xa9", b" au", b"\xe4\xbb\x8a")]


def heard(symbols, said):
    """Two frames for each symbol that is said, and the second is the blank, which is column 0."""
    columns = [column for each in said for column in (symbols.index(each) + 1, 0)]
    return 12.0 * np.eye(len(symbols) + 1)[columns]


@pytest.mark.parametrize(
    ("symbols", "said", "text", "times"),
    [
        (["walk@@", "ing", "home", "@@"], "walk@@ ing home walk@@", "walking home walk", [0, 4, 6]),
        (["walk", "##ing", "|", "[SEP]", "##"], "walk ##ing [SEP] walk", "walking walk", [0, 6]),
        (
            ["walk", "ing</w>", "<unk>", "</w>"],
            "walk ing</w> <unk> walk </w>",
            "walking <unk> walk",
            [0, 4, 6],
        ),
        (["walk", "ing▁", "a▁"], "walk ing▁ a▁", "walking a", [0, 4]),
        (["▁in▁the", "m", "▁a"], "▁a ▁in▁the m", "a in them", [0, 2, 3.5]),
        (["▁caf", "<0xC3>", "<0xA9>", "<0x20>", "a"], "▁caf <0xC3> <0xA9> <0x20> a", "café a", [0, 8]),
        (GPT2, "Ġcaf Ã© Ġ ä»Ĭ å¤ © ok Ċ ok <|endoftext|>", "café 今天ok ok", [0, 6, 8, 12, 16]),
        (WHISPER, " ".join(WHISPER), "café au今", [0, 6, 8]),
        (ICEFALL, "▁ƊĢŔ ▁ƊĢō ▁WI FI ▁ƌ Ĵ Ĥ ▁ƎĽĥ", "ので WIFI 呃的", [0, 2, 4, 8, 14]),
        # Latvian and Maltese have those letters too.
        (["▁ša", "ž", "▁kaš", "ā"], "▁ša ž ▁kaš ā", "šaž kašā", [0, 4]),
        (["Ġ", "o", "ġ", "|"], "Ġ o ġ | o", "Ġoġ o", [0, 8]),
        # Paraformer, wenet's two kinds, SenseVoice, XLS-R in Thai, and a list of words.
        (["打", "开", "wi@@", "fi", "吧"], "打 开 wi@@ fi 吧 吧", "打开 wifi 吧吧", [0, 2, 4, 8, 10]),
        (["打", "开", "<space>", "o", "k"], "打 开 o k <space> o", "打开ok o", [0, 2, 4, 10]),
        (["打", "开", "▁WI", "FI"], "打 ▁WI FI 开", "打 WIFI开", [0, 2, 6]),
        (["<|zh|>", "▁", "今天", "好", "。"], "<|zh|> ▁ 今天 好 。", "今天好。", [4, 4.5, 6, 8]),
        (["ก", "า", "|"], "ก า | ก", "กา ก", [0, 6]),
        (["今", "天", "o", "ok"], "今 天 ok o", "今 天 ok o", [0, 2, 4, 6]),
    ],
)
def test_text_and_times(symbols, said, text, times):
    decoder, scores = nnlm.Decoder(["<blank>", *symbols]), heard(symbols, said.split())
    assert decoder.decode(scores).text == " ".join(decoder.alphabet.greedy(scores)) == text
    stream = decoder.stream()
    for stop in range(2, len(scores) + 1, 2):
        assert stream.feed(scores[stop - 2 : stop]) == decoder.decode(scores[:stop]).text
    timed = decoder.timed_words(scores, 1)
    assert "".join(each.word for each in timed) == text.replace(" ", "")
    assert [each.start for each in timed] == times


@pytest.mark.parametrize(
    ("symbols", "said", "hotword", "times"),
    [
        (["今", "天", "气", "<space>"], "今 天 <space> 气 天 气", "天气", 2),
        (["▁", "今天", "气很", "好"], "今天 气很 好", "天气", 1),
        (["今天", "气很", "好"], "今天 气很 好", "天 气", 1),
        (["打", "开", "wi@@", "fi", "s"], "打 开 wi@@ fi 打 开 wi@@ s", "打开WiFi", 1),
        (["打", "开", *"wif"], "打 开 w i f i", "打开wifi", 1),
        (["打", "开", "\uff0c", "▁o", "k"], "打 \uff0c 开 ▁o k \uff0c k", "打开", 0),
        (["打", "开", "\uff0c", "▁o", "k"], "打 \uff0c 开 ▁o k \uff0c k", "开ok", 1),
        (ICEFALL, "▁WI FI ▁ƌ Ĵ Ĥ ▁ƎĽĥ", "wifi呃的", 1),
        (GPT2, "ä»Ĭ å¤ © ok", "天ok", 1),
        (["▁Paris", "▁paris", "▁PARIS", ",", "ian"], "▁Paris , ▁paris ▁PARIS ▁Paris ian", "paris", 3),
        (["▁Paris", "▁paris", "▁PARIS", ",", "ian"], "▁Paris , ▁paris ▁PARIS ▁Paris ian", "Paris", 1),
        (["▁Mr", ".", '▁"', "Mr"], '▁Mr ▁Mr . ▁" Mr . .', "Mr.", 2),
        (["▁in▁the", "▁end"], "▁in▁the ▁end", "the end", 1),
    ],
)
def test_a_hotword_is_found_wherever_the_text_is_cut(symbols, said, hotword, times):
    best = nnlm.Decoder(["<blank>", *symbols], hotwords={hotword: 0.5}).decode(heard(symbols, said.split()))
    assert best.boost == 0.5 * times


def test_a_hotword_in_two_spellings_counts_once():
    symbols = ["▁Paris", "▁paris"]
    decoder = nnlm.Decoder(["<blank>", *symbols], hotwords={"paris": 1, "Paris": 2})
    assert decoder.decode(heard(symbols, symbols)).boost == 3


def test_a_list_with_two_markings_is_refused_unless_one_is_named():
    symbols = ["walk@@", "ing", "##s"]
    with pytest.raises(nnlm.InputError, match=r"more than one way, as in '##s' and 'walk@@'"):
        nnlm.Decoder(["<blank>", *symbols])
    for mark, text in ("@@", "walking ##s"), ("##", "walk@@ ings"):
        assert (
            nnlm.Decoder(["<blank>", *symbols], word_boundary=mark).decode(heard(symbols, symbols)).text
            == text
        )


def joined(old, new):
    return lambda pieces: "".join(pieces).replace(old, new)


def from_bytes(spellings):
    return list(spellings), lambda pieces: b"".join(map(spellings.get, pieces)).decode(errors="replace")


# The symbols, and the text of some pieces as their own tools make it.
MARKINGS = {
    "##": (["a", "b", "##b", "今"], lambda pieces: " ".join(["", *pieces]).replace(" ##", "")),
    "@@": (["a@@", "b", "今", "天"], lambda pieces: " ".join([*pieces, ""]).replace("@@ ", "")),
    "</w>": (["a", "a</w>", "b</w>", "</w>"], joined("</w>", " ")),
    "anywhere": (["▁a", "b▁", "b▁a", "b"], joined("▁", " ")),
    "space": (["今", "天", "a", "<space>"], joined("<space>", " ")),
    "pieces": (["▁a", "今天", "天", "今"], joined("▁", " ")),
    "punctuated": (["▁a", "天\uff0c", "天", "\uff0c"], joined("▁", " ")),
    "no marking": (["今", "天", "a", "b"], " ".join),
    "gpt2": from_bytes({"Ġa": b" a", "b": b"b", "ä»": "今".encode()[:2], "Ĭ": "今".encode()[2:]}),
    "icefall": from_bytes({"▁a": b" a", "▁ƎĽĥ": " 的".encode(), "▁ƌ": b" \xe5", "ĴĤ": b"\x91\x83"}),
}
CHARACTERS = UNIGRAMS | {"今": (-0.9, -0.3), "天": (-1.2, -0.1), "的": (-1, 0)}


def units(text):
    return " ".join(re.sub("[今天的呃\uff0c]", r" \g<0> ", text).split())


def acoustic_costs(scores, symbols, spell):
    """Spaces beside Chinese characters make no difference."""
    paths = defaultdict(list)
    for path in itertools.product(range(len(symbols) + 1), repeat=len(scores)):
        pieces = [symbols[column - 1] for column, _ in itertools.groupby(path) if column]
        paths[units(spell(pieces))].append(sum(scores.item(*pair) for pair in enumerate(path)))
    return {text: -np.logaddexp.reduce(each) for text, each in paths.items()}


@pytest.mark.parametrize("closed", [None, ["ab", "b", "今天", "天天今", "a今", "a天", "的呃"]])
@pytest.mark.parametrize("kind", MARKINGS)
def test_the_search_gives_what_brute_force_does(project, kind, closed):
    (symbols, spell), rng = MARKINGS[kind], np.random.default_rng(0)
    Path("lm.arpa").write_text(arpa(CHARACTERS), "utf-8")
    scores, model = np.log(rng.dirichlet(np.ones(len(symbols) + 1), 4)), kenlm.Model("lm.arpa")
    acoustic = acoustic_costs(scores, symbols, spell)
    hotwords = {"a a": 1.5, "天 今": 2.0, "今 a": -0.5, "的 呃": 1.0}
    hotwords = {phrase: boost for phrase, boost in hotwords.items() if phrase in acoustic}
    boosted = set(" ".join(hotwords).split())
    opened, costs = Opened(CHARACTERS, 10 ** CHARACTERS["<unk>"][0], "beam", boosted), {}
    if closed and kind == "no marking":  # it spells out a word that is no symbol
        closed = closed[1:]
    allowed = "|".join(units(word) for word in [*(closed or ()), *boosted])
    for text, cost in acoustic.items():
        if "\ufffd" in text or (closed and not re.fullmatch(f"( ({allowed}))*", f" {text}".rstrip())):
            continue
        words = text.replace("\uff0c", "").split()  # the model lacks that mark
        own = math.log(10) * np.array([score for score, _, _ in model.full_scores(" ".join(words))])
        boosts = [
            boost * len(re.findall(f"(?= {phrase} )", f" {text} ")) for phrase, boost in hotwords.items()
        ]
        costs[text] = cost - 0.7 * opened(words, own).sum() + 0.4 * len(text.split()) - sum(boosts)

    options = {"lm_weight": 0.7, "word_penalty": 0.4, "oov_penalty": 0, "beam": 1000, "margin": 1e9}
    decoder = nnlm.Decoder(["<blank>", *symbols], ngram="lm.arpa", hotwords=hotwords, words=closed, **options)
    (found,) = decoder.decode_many([scores], nbest=1000)
    assert all(each.oovs and not closed for each in found if "\ufffd" in each.text)  # a broken character pays
    found = [each for each in found if "\ufffd" not in each.text]
    assert {units(each.text): each.cost for each in found} == pytest.approx(costs, abs=2e-4)
    assert len(found) == len(costs) > 5


def test_a_word_list_overrules_a_recognizer_that_is_sure_of_another_character():
    symbols = ["今", "天", "气", "汽", "车"]
    scores = heard(symbols, "今天天汽汽车")
    scores[6, symbols.index("气") + 1] = 1
    assert nnlm.Decoder(["<blank>", *symbols], words=["今天", "天气", "汽车"]).decode(scores).words == [
        *"今天天气汽车"
    ]


def test_a_closed_search_drops_all_of_a_word_that_it_cannot_finish():
    symbols = ["好", "打", "开", "空", "调"]
    decoder = nnlm.Decoder(["<blank>", *symbols], words=["好", "打开空调"], beam=1)
    assert decoder.decode(heard(symbols, "好打开空")).text == "好"


def test_a_hotwords_refusal_blames_only_what_no_letter_case_can_spell():
    with pytest.raises(InputError, match=r"without '-'$"):
        Hotwords({"ab-ba": 1.0}, Alphabet(["<blk>", "|", "A", "B"], "tokens"))
