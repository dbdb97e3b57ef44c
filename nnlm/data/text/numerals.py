"""Numbers, their signs and a few abbreviations, as they are spoken. Unicode's CLDR spells whole numbers."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, final

import regex


class _Language(NamedTuple):
    decimal_mark: str
    point: str  # that mark's name
    percent: str  # with {} for the number
    money: str = ""  # the dollar, euro and pound, each as singular/plural where those differ


LANGUAGES = {
    "ar": _Language(".", "فاصلة", "{} بالمئة", "دولار يورو جنيه"),
    "cs": _Language(",", "čárka", "{} procent"),
    "da": _Language(",", "komma", "{} procent", "dollar euro pund"),
    "de": _Language(",", "Komma", "{} Prozent", "Dollar Euro Pfund"),
    "en": _Language(".", "point", "{} percent", "dollar/dollars euro/euros pound/pounds"),
    "es": _Language(",", "coma", "{} por ciento", "dólar/dólares euro/euros libra/libras"),
    "fa": _Language(".", "ممیز", "{} درصد"),
    "fi": _Language(",", "pilkku", "{} prosenttia"),
    "fr": _Language(",", "virgule", "{} pour cent", "dollar/dollars euro/euros livre/livres"),
    "he": _Language(".", "נקודה", "{} אחוז"),
    "hi": _Language(".", "दशमलव", "{} प्रतिशत", "डॉलर यूरो पाउंड"),
    "hu": _Language(",", "egész", "{} százalék", "dollár euró font"),
    "id": _Language(",", "koma", "{} persen"),
    "it": _Language(",", "virgola", "{} per cento", "dollaro/dollari euro sterlina/sterline"),
    "ja": _Language(".", "点", "{}パーセント", "ドル ユーロ ポンド"),
    "ko": _Language(".", "점", "{} 퍼센트", "달러 유로 파운드"),
    "nl": _Language(",", "komma", "{} procent", "dollar euro pond"),
    "no": _Language(",", "komma", "{} prosent", "dollar euro pund"),
    "pl": _Language(",", "przecinek", "{} procent"),
    "pt": _Language(",", "vírgula", "{} por cento", "dólar/dólares euro/euros libra/libras"),
    "ru": _Language(",", "запятая", "{} процентов", "доллар/долларов евро фунт/фунтов"),
    "sv": _Language(",", "komma", "{} procent", "dollar euro pund"),
    "th": _Language(".", "จุด", "{}เปอร์เซ็นต์"),
    "tr": _Language(",", "virgül", "yüzde {}", "dolar avro sterlin"),
    "uk": _Language(",", "кома", "{} відсотків"),
    "vi": _Language(",", "phẩy", "{} phần trăm"),
    "zh": _Language(".", "点", "百分之{}", "美元 欧元 英镑"),
}
_UNSPACED = ("ja", "th", "zh")
_CURRENCIES = "$€£"
_YEARS = {"en": range(1100, 2100), "de": range(1100, 2000), "nl": range(1100, 2000), "sv": range(1100, 2000)}
_LONGEST_NUMBER, _LONGEST_UNGROUPED = 15, 9  # digits; longer ones are read one by one
_ORDINAL_ENDINGS = {"en": "st|nd|rd|th", "fr": "er|ème|e", "nl": "ste|de|e"}
_ABBREVIATIONS = {
    "en": {"mr": "Mister", "mrs": "Missus", "dr": "Doctor", "st": "Saint", "etc": "et cetera", "&": "and"},
    "de": {"dr": "Doktor", "nr": "Nummer", "usw": "und so weiter", "bzw": "beziehungsweise", "&": "und"},
    "fr": {"mme": "Madame", "mlle": "Mademoiselle", "dr": "Docteur", "etc": "et cetera", "&": "et"},
    "es": {"sr": "Señor", "sra": "Señora", "dr": "Doctor", "etc": "etcétera", "&": "y"},
}
_GERMAN_MONTHS = "Januar|Februar|März|April|Mai|Ju[nl]i|August|September|Oktober|November|Dezember"
_AS_USUALLY_WRITTEN = str.maketrans("-\u02bc\u3007", " '零", ",\u200b")
_ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_ROMAN_NUMERAL = regex.compile(r"C{0,3}(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})")
_DIVISION = r"(?:CHAPTER|Chapter|VOLUME|Volume|BOOK|PART)"
_HEADING = regex.compile(rf"(?rm)^[^\w\n]{{0,80}}{_DIVISION} ")
_DIGIT = regex.compile(r"\d")


@final
class Numerals:
    """`spell` sees one word. `in_context` comes before it, and settles what depends on the neighbours."""

    def __init__(self, code: str) -> None:
        self._code, self._language = code, LANGUAGES[code]
        self._space = "" if code in _UNSPACED else " "
        self._abbreviations = _ABBREVIATIONS.get(code, {})
        names = "|".join(filter(str.isalpha, self._abbreviations)) or "(?!)"
        letter = r"[\p{L}\p{N}\p{M}]"
        self._abbreviation = regex.compile(
            rf"(?i)(?<!{letter}|(?!\p{{Han}}){letter}'|{letter}[\u200c\u200d]+)({names})(?!{letter})\.?|&"
        )
        group = r"[,\u066c]" if self._language.decimal_mark == "." else r"[.']"
        self._number = regex.compile(
            r"(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?![\d:])"
            r"|(?P<above>[1-9])[/\u2044](?P<below>[2-9])(?![\d/])(?<!/...)"
            rf"|(?P<sign>[{_CURRENCIES}%])?"
            rf"(?P<whole>[1-9]\d{{0,2}}(?:(?:,\d\d){{0,6}}{group}\d{{3}})+(?!\d)|\d+)"
            r"(?:(?<!\d[.,]\d+)[.,\u066b](?P<fraction>\d+)(?![.,]?\d))?"  # but not in a date or a version
            rf"(?:(?P<sign>[{_CURRENCIES}%\u066a])"
            rf"|(?i:(?P<ordinal>{_ORDINAL_ENDINGS.get(code, '(?!)')})|(?P<plural>'?s))(?!\p{{L}}))?"
        )
        self._whole = lru_cache(1 << 14)(self._by_rules)

    @cached_property
    def _engine(self) -> Any:
        from unicode_rbnf import RbnfEngine

        return RbnfEngine.for_language(self._code)

    def _by_rules(self, number: int, rules: str = "numbering") -> str:
        if self._code == "en" and "year" not in rules:
            rules += "-verbose"  # "one hundred and one"
        spoken: str = self._engine.format_number(number, ruleset_names=[f"spellout-{rules}"]).text
        return " ".join(spoken.translate(_AS_USUALLY_WRITTEN).split())

    def spell(self, word: str) -> str:
        if word.isalpha():
            return self._abbreviations.get(word.casefold(), word)
        if "".join(_DIGIT.findall(word)).isdecimal():  # `regex` also knows digits that are too new for Python
            word = self._number.sub(lambda match: self._apart(match, self._spoken(match)), word)
        if self._abbreviations:
            word = self._abbreviation.sub(self._in_full, word)
        return word

    def _in_full(self, match: regex.Match[str]) -> str:
        return self._apart(match, self._abbreviations.get((match[1] or "&").casefold(), match[0]))

    def _apart(self, match: regex.Match[str], spoken: str) -> str:
        """Set the words apart from letters and numbers, but not from punctuation."""
        text, (start, end) = match.string, match.span()
        before, after = text[max(start - 1, 0) : start], text[end : end + 2]
        joins = after[:1].isalnum() or after[1:].isdecimal()
        return self._space * before.isalnum() + spoken + self._space * joins

    def _spoken(self, match: regex.Match[str]) -> str:
        if match["hour"]:
            return self._time(int(match["hour"]), int(match["minute"]))
        if match["above"]:
            return self._ratio(int(match["above"]), int(match["below"]))
        written, fraction, sign = match["whole"], match["fraction"], match["sign"]
        digits, ending = "".join(_DIGIT.findall(written)), match["plural"] or ""
        is_plain = written == digits and not fraction and not sign
        if len(digits) > (_LONGEST_UNGROUPED if is_plain else _LONGEST_NUMBER) or (
            len(digits) > 1 and not int(digits[0])
        ):
            spoken = self._one_by_one(digits)
        elif match["ordinal"] and not fraction:
            spoken = self._whole(int(digits), "ordinal-masculine" if self._code == "fr" else "ordinal")
        elif is_plain and int(digits) in _YEARS.get(self._code, ()):
            spoken = self._whole(int(digits), "numbering-year")
        elif (
            is_plain
            and self._code == "zh"
            and len(digits) == 4
            and match.string.startswith("年", match.end())
        ):
            spoken = self._one_by_one(digits)
        else:
            spoken = self._whole(int(digits))
        if sign and sign in _CURRENCIES and self._language.money:
            return self._money(spoken, digits == "1", fraction, sign)
        if fraction:
            spoken = self._join(spoken, self._language.point, self._one_by_one(fraction))
        if sign and sign not in _CURRENCIES:
            return self._language.percent.format(spoken)
        if ending and self._code == "en" and digits.endswith("0"):  # a decade
            return f"{spoken[:-1]}ies" if spoken.endswith("y") else f"{spoken}s"
        return spoken + self._space * ending.isalpha() + ending

    def _join(self, *words: str) -> str:
        return self._space.join(filter(None, words))

    def _one_by_one(self, digits: str) -> str:
        return self._join(*(self._whole(int(digit)) for digit in digits))

    def _time(self, hour: int, minute: int) -> str:
        between = ""
        if self._code == "en" and minute < 10:
            between = "oh" if minute else "o'clock"
        return self._join(self._whole(hour), between, self._whole(minute) if minute else "")

    def _ratio(self, above: int, below: int) -> str:
        if self._code != "en" or above >= below:
            return f"{self._whole(above)} {self._whole(below)}"
        part = {2: "half", 4: "quarter"}.get(below) or self._whole(below, "ordinal")
        return f"{self._whole(above)} {part}{'s' * (above > 1)}"

    def _currency(self, sign: str, is_one: bool = False) -> str:
        return self._language.money.split()[_CURRENCIES.index(sign)].split("/")[0 if is_one else -1]

    def _money(self, spoken: str, is_one: bool, fraction: str | None, sign: str) -> str:
        if fraction and (len(fraction) != 2 or not self._space):
            return self._join(spoken, self._language.point, self._one_by_one(fraction), self._currency(sign))
        cents = self._whole(int(fraction)) if fraction and int(fraction) else ""
        if cents and self._code == "en":
            cents += " pence" if sign == "£" else " cent" if cents == "one" else " cents"
            if spoken == "zero":
                return cents
        return self._join(spoken, self._currency(sign, is_one), cents)

    def in_context(self, text: str) -> str:
        for pattern, replacement in self._phrases:
            text = pattern.sub(replacement, text)
        return text

    @cached_property
    def _phrases(self) -> list[tuple[regex.Pattern[str], str | Callable[[regex.Match[str]], str]]]:
        """Each pattern starts with what is rare in text, and looks back from there, which is far faster."""
        gap = r"[\u00a0\u202f\u2009]" if self._language.decimal_mark == "." else r"[ \u00a0\u202f\u2009]"
        phrases: list[tuple[str, str | Callable[[regex.Match[str]], str]]] = [
            (rf"[1-9](?<![\d.,].)\d{{0,2}}(?:{gap}\d{{3}})+(?!\d)", lambda found: "".join(found[0].split())),
            (rf"(\d)[ \u00a0\u202f]([{_CURRENCIES}%])(?! ?\d)", r"\1\2"),
            (rf"([{_CURRENCIES}])[ \u00a0](?=\d)", r"\1"),
        ]
        if self._code == "en":
            phrases += [
                (
                    rf"([{_CURRENCIES}])(\d[\d.,]* (?:thousand|million|billion|trillion))\b",
                    lambda found: f"{found[2]} {self._currency(found[1])}",
                ),
                (r"St(?<=(?:\b[A-Z][a-z]+|\d[a-z]{2}) St)\b(?!\.? [A-Z])", "Street"),
                (r"No(?<!\w..)\. ?(?=\d)", "Number "),
                (rf"[IVXLC](?<=\b{_DIVISION} .)[IVXLC]*\b(?!['\u2019])", _division_number),
            ]
        if self._code == "de":
            articles = r"(?<=\b(?i:([aiv]o?m|zu[mr]|beim|de[mns])|(der|die|das)) \d)"
            phrases += [
                (
                    rf"[0-9](?<![\d.].)(?:{articles}[0-9]?\.(?= \w)|[0-9]?\.(?= (?:{_GERMAN_MONTHS})))",
                    self._german_ordinal,
                ),
                (r"z(?<!\w.)\. ?B\.", "zum Beispiel"),
                (r"d(?<!\w.)\. ?h\.", "das heißt"),
            ]
        return [(regex.compile(pattern), replacement) for pattern, replacement in phrases]

    def _german_ordinal(self, match: regex.Match[str]) -> str:
        """Its ending follows the article, as in "am dritten Mai", "der dritte Mai" and "dritter Mai"."""
        return self._whole(int(match[0][:-1]), "ordinal") + ("n" if match[1] else "" if match[2] else "r")


def _division_number(match: regex.Match[str]) -> str:
    """The digits of a Roman numeral. Outside a heading, a lone I is the pronoun: "FOR MY PART I AGREE"."""
    numeral = match[0]
    is_pronoun = numeral == "I" and not _HEADING.match(match.string, 0, match.start())
    if is_pronoun or not _ROMAN_NUMERAL.fullmatch(numeral):
        return numeral
    values = [_ROMAN[letter] for letter in numeral]
    return str(sum(-value if value < after else value for value, after in pairwise([*values, 0])))
