"""Cleaning raw text: the rules, and that neither cores, blocks nor line ends change the result."""

import subprocess
import sys
import textwrap
import tracemalloc
import unicodedata
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from runs import nnlm as command
from runs import refusal, report

import nnlm
from nnlm.data.corpus.reader import Corpus
from nnlm.data.text import cleaning, numerals, sentences
from nnlm.data.text.cleaning import TextSettings, clean_text, read_cleaned, suggest
from nnlm.errors import InputError
from nnlm.formats import text as reading

SPEECH = {"case": "lower", "punctuation": "remove", "sentences": "split", "unicode": "nfkc"}
PROSE = (
    "Mr. Brown, who had kept the mill since 1871, came down to the river every day before the bells rang. "
    '"Is the water high?" asked he. Nobody answered him, for it was a well-known thing that he never '
    "listened to Dr. Grey or to anyone else. They paid him $5 million for it! So the story goes down there."
)


def spoken(language="en", **changes):
    return TextSettings(**SPEECH | {"numbers": "spell", "language": language} | changes)


def lines_of(text):
    return [" ".join(line.split()) for line in text.split("\n") if line.strip()]


def cleaned(text, settings):
    return " | ".join(lines_of(clean_text(text + "\n", settings)))


def read(path, settings, threads=1):
    return lines_of(b"".join(read_cleaned(Path(path), settings, threads=threads)).decode())


@pytest.mark.parametrize(
    ("language", "raw", "expected"),
    [
        ("en", "‘Don’t,’ said the boys' well-known aunt—twice.", "don't said the boys well known aunt twice"),
        ("en", "Mr. and Mrs. Li saw Dr. Wu. He left.", "mister and missus li saw doctor wu | he left"),
        ("en", "St. Paul is in Main St. now", "saint paul is in main street now"),
        ("en", '"Why? Tell me!" said he. "No. It was I."', "why | tell me said he | no | it was i"),
        ("en", "J. K. Smith has No. 5.", "j k smith has number five"),
        ("en", "In 1905, the 1980s, 2005", "in nineteen oh five the nineteen eighties two thousand five"),
        ("en", "the 21st of 1,250", "the twenty first of one thousand two hundred and fifty"),
        ("en", "3.05 or 12 % or 3½", "three point zero five or twelve percent or three one half"),
        ("en", "$1, $2.50, £3 million", "one dollar two dollars fifty cents three million pounds"),
        ("en", "007 at 9:05, v1.2.3", "zero zero seven at nine oh five v one two three"),
        ("en", "## CHAPTER XIV\n\n**A** _b_ [link](http://x.y/z)[2]", "chapter fourteen | a b link"),
        ("en", "BOOK I\nFOR MY PART I READ PART IV", "book one | for my part i read part four"),
        ("en", "PART I'LL TAKE, THE BOOK CIVIL WAR", "part i'll take the book civil war"),
        ("en", "<s> A <unk>, [noise] <UNK> <i>Tag</i> </s>", "<s> a <unk> [noise] <UNK> tag </s>"),
        ("en", "\ufb01ne\u00a0ＡＢ soft\u00adly \x1b[1;32mgreen\x1b[m", "fine ab softly green"),
        ("de", "Am 3. Mai kam z. B. Dr. Weiß. Gut.", "am dritten mai kam zum beispiel doktor weiß | gut"),
        ("de", "Der 2. Weg: 1.000 € und 2,5%", "der zweite weg eintausend euro und zwei komma fünf prozent"),
        ("de", "„Wer?“ fragte er. »Ich.« Dann ging er.", "wer fragte er | ich | dann ging er"),
        ("fr", "« C’est 10 000 € ! » Il part.", "c'est dix mille euros | il part"),
        (
            "zh",
            "他说：“好。”2005年有105人！涨了3.5%？",
            "他说 好 | 二零零五年有一百零五人 | 涨了百分之三点五",
        ),
        ("ru", "А. С. Пушкин жил. Ёж съел 25!", "а с пушкин жил | ёж съел двадцать пять"),
        ("tr", "IŞIK İstanbul'da %5 arttı.", "ışık istanbul'da yüzde beş arttı"),
        ("uk", "П’ять, 5", "п'ять п'ять"),
        ("ar", "كَتَبَ، ٣ كتـــب؟ نعم.", "كَتَبَ ثلاثة كتب | نعم"),
        ("fa", "می\u200cروم.", "می\u200cروم"),
        ("hi", "यह हिंदी है। वह ५ किताबें!", "यह हिंदी है | वह पाँच किताबें"),
        ("th", "ที่นี่ มี 21 คน!", "ที่นี่ มี ยี่สิบเอ็ด คน"),
    ],
)
def test_text_becomes_what_is_spoken(language, raw, expected):
    assert cleaned(raw, spoken(language)) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"case": "upper"}, '"IT’S 3.5," MR. LI-WU SAID... *YES*!'),
        ({"punctuation": "remove"}, "It's 3.5 Mr Li Wu said Yes"),
        ({"punctuation": "separate"}, '" It\'s 3.5 , " Mr . Li - Wu said ... Yes !'),
        ({"sentences": "split"}, '"It’s 3.5," Mr. Li-Wu said... | *Yes*!'),
        ({"numbers": "spell", "language": "en-GB"}, '"It’s three point five," Mister Li-Wu said... *Yes*!'),
    ],
)
def test_each_setting_works_alone(settings, expected):
    assert cleaned('"It’s 3.5," Mr. Li-Wu said... *Yes*!', TextSettings(**settings)) == expected


@pytest.mark.parametrize("language", numerals.LANGUAGES)
def test_each_language_spells_different_numbers_differently(language):
    numbers = [*range(130), 999, 1000, 1001, 1100, 1905, 2005, 21000, 100000, 1000000, 2500001]
    spelled = [cleaned(str(number), spoken(language)) for number in numbers]
    assert len(set(spelled)) == len(numbers)
    assert not any(map(str.isdecimal, cleaned("1.5 2,5 3% $4.20 1/2 5e 9:30 " + "9" * 40, spoken(language))))


def test_digits_that_are_newer_than_python_do_no_harm():
    assert cleaned("am \U00011f51. Mai \U0001ccf1 2", spoken("de")).endswith(" zwei")


@pytest.mark.parametrize("width", [40, 56, 72, 100])
def test_a_wrapped_paragraph_gives_the_sentences_of_an_unwrapped_one(width):
    wrapped = textwrap.fill(PROSE, width, break_on_hyphens=False)
    whole = cleaned(PROSE, spoken())
    assert whole.count("|") == 4
    raw = f"CHAPTER ONE\n{wrapped}\n    -- A. Miller\n%\n# The next one\n{wrapped}"
    assert cleaned(raw, spoken()) == f"chapter one | {whole} | a miller | the next one | {whole}"


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_wrapped_line_may_end_with_an_abbreviation_or_an_initial(form):
    raw = "Élodie était déjà là, très gênée, with our Mrs.\nMoffat. Then she saw the good young Mr. É.\nZola."
    assert cleaned(unicodedata.normalize(form, raw), spoken()) == (
        "élodie était déjà là très gênée with our missus moffat | then she saw the good young mister é zola"
    )


def test_a_wrapped_paragraph_need_not_end_a_sentence():
    raw = 'Her father, who loved her, replied, "Ah!\nmy dear," and he then began to read out\nthis letter:'
    assert "|" not in cleaned(raw, spoken())


def test_wrapped_chinese_and_broken_words_are_joined_without_a_space():
    sentence = "我们今天在这里讨论一个已经讨论过很多次的问题" * 2
    assert cleaned(textwrap.fill(f"{sentence}。{sentence}。", 30), spoken("zh")) == f"{sentence} | {sentence}"
    raw = (
        "Das ist eine lange Zeile mit einer Silben-\ntrennung, und danach kommen noch die Ein-\nund Ausgänge."
    )
    assert "silbentrennung und danach kommen noch die ein und ausgänge" in cleaned(raw, spoken("de"))


@pytest.mark.parametrize("ends", [[""], ["", "", "?"], ["."], [""] * 30 + [" corp."]])
def test_lines_that_are_sentences_stay_apart(ends):
    lines = [f"please turn on the light in room {'x' * (at % 5)}y{ends[at % len(ends)]}" for at in range(62)]
    assert cleaned("\n".join(lines), spoken()).count("|") == len(lines) - 1
    assert suggest("\n".join(lines)).sentences == "lines"


def test_suggestions_follow_the_language_and_the_recognizer():
    assert suggest(PROSE) == suggest(textwrap.fill(PROSE).replace("\n", "\r\n")) == spoken()
    assert suggest(PROSE, ["<blk>", "<unk>", "▁THE", "S", "ED"]) == spoken(case="upper")
    assert suggest("Das Wetter ist heute schön. Wir gehen deshalb mit den Kindern spazieren.") == spoken("de")
    assert suggest("今天的天气很好。我们带孩子们去公园散步。") == spoken("zh")
    welsh = suggest("Mae'r tywydd yn braf heddiw. Rydyn ni'n mynd am dro gyda'r plant yn y prynhawn.")
    assert (welsh.language, welsh.numbers) == ("cy", "keep")
    assert suggest("").language is None


def test_cleaning_again_changes_no_word():
    random = np.random.default_rng(0)
    parts = [
        "Mr",
        "st",
        "I",
        "İ",
        "ß",
        "Σ",
        "é",
        "e\u0301",
        "ǅ",
        "中",
        "कि",
        "1",
        "20",
        "½",
        "²",
        "th",
        "<unk>",
    ]
    parts += [*".,'’-$%&!。\u200d\u00ad", " ", " ", " ", "[noise]", "\n"]
    texts = ["".join(random.choice(parts, 12)) + "\n" for _ in range(400)]
    for language, case, numbers in product(["en", "tr"], ["keep", "lower", "upper"], ["keep", "spell"]):
        settings = spoken(language, case=case, numbers=numbers)
        for text in texts:
            once = clean_text(text, settings)
            assert lines_of(clean_text(once, settings)) == lines_of(once), (text, settings)


@pytest.mark.parametrize("between", ["\n\n", "\n", " "], ids=["paragraphs", "lines", "one line"])
def test_blocks_passages_line_ends_and_cores_change_nothing(tmp_path, monkeypatch, between):
    paragraph = textwrap.fill(PROSE, break_on_hyphens=False) if between == "\n\n" else PROSE
    text, expected = between.join([paragraph] * 40), cleaned(PROSE, spoken()).split(" | ") * 40
    monkeypatch.setattr(sentences, "PASSAGE_CHARACTERS", 700)
    monkeypatch.setattr(cleaning, "PASSAGES_BEFORE_WORKERS", 2)
    for block, end, threads in (7, "\r\n", 1), (100, "\r", 1), (5000, "\n", 2 if between == " " else 1):
        monkeypatch.setattr(reading, "BLOCK_CHARACTERS", block)
        (tmp_path / "raw.txt").write_text(text, "utf-8-sig", newline=end)
        assert read(tmp_path / "raw.txt", spoken(), threads) == expected


def test_workers_do_not_run_the_script_that_started_them(tmp_path):
    (tmp_path / "raw.txt").write_text("One, Two.\n" * 60_000)
    script = """
        import nnlm, nnlm.data.text.cleaning as cleaning
        print("started")
        cleaning.PASSAGES_BEFORE_WORKERS, cleaning.clean_text = 0, None  # so only a worker can clean
        print(nnlm.prepare_text("raw.txt", output="a.h5", case="lower", threads=2).words)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n120000\n", "")


def test_the_work_goes_on_without_workers(tmp_path, monkeypatch):
    (tmp_path / "raw.txt").write_text(PROSE)
    monkeypatch.setattr(cleaning, "PASSAGES_BEFORE_WORKERS", 0)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert read(tmp_path / "raw.txt", spoken(), threads=2) == cleaned(PROSE, spoken()).split(" | ")


@pytest.mark.parametrize("sentence", ["It is so. ", "今天天气很好。"])
def test_one_long_line_needs_little_memory(tmp_path, monkeypatch, sentence):
    monkeypatch.setattr(sentences, "PASSAGE_CHARACTERS", 2000)
    monkeypatch.setattr(reading, "BLOCK_CHARACTERS", 2000)
    (tmp_path / "raw.txt").write_text(sentence * 20_000, "utf-8")
    cleaned(sentence * 2, spoken())  # whatever is loaded once
    tracemalloc.start()
    count = sum(
        len(lines_of(block.decode())) for block in read_cleaned(tmp_path / "raw.txt", spoken(), threads=1)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 20_000
    assert peak < (tmp_path / "raw.txt").stat().st_size / 2


def test_prepare_cleans_the_text_and_a_list_keeps_its_ids(project):
    Path("raw.txt").write_text("The well-known UNK. The End!\n")
    Path("words.txt").write_text("<eps> 0\nTHE 1\nThe 2\nWELL-KNOWN 3\n... 4\nUNK 5\n")
    flags = ["--case=lower", "--punctuation=remove", "--sentences=split", "--vocab=words.txt", "--unk=UNK"]
    command("prepare", "text", "raw.txt", *flags, "-o", "a.h5")
    with Corpus(Path("a.h5")) as corpus:
        tokens = corpus.streams["tokens"]
        assert tokens.vocabulary[:8] == ["<eps>", "the", "The", "WELL-KNOWN", "...", "UNK", "well", "known"]
        assert np.concatenate(list(tokens.blocks())).tolist() == [1, 6, 7, 5, 1, 5]
    assert "case: lower" in report("info", "a.h5")["attributes"]["text"]
    assert nnlm.prepare_text(lines=["A b", "a B"], output="b.h5", case="upper").vocabulary_size == 4


def test_strings_can_be_split_into_sentences(project):
    assert (
        nnlm.prepare_text(lines=["It is. It was.", "Why?"], output="a.h5", sentences="split").sentences == 3
    )


def test_bad_settings_and_texts_are_named(project):
    prepare = "prepare", "text", "train.txt", "-o", "a.h5"
    assert "--numbers needs --language" in refusal(*prepare, "--numbers=spell")
    assert "cannot be spelled in the language 'cy'" in refusal(*prepare, "--numbers=spell", "--language=cy")
    assert "such as en, de or zh" in refusal(*prepare, "--language=English")
    with pytest.raises(InputError, match="give one of: lines, split"):
        nnlm.prepare_text("train.txt", output="a.h5", sentences="splits")
    Path("train.txt").write_text("... !\n")
    assert "no words after cleaning" in refusal(*prepare, "--punctuation=remove")
    assert TextSettings(language=False).language == "no"
