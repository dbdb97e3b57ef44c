"""Every way of marking words: what is printed, timed and boosted. Other libraries cut the pieces."""

import base64

import numpy as np
import pytest

import nnlm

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
