"""How a phrase is pronounced, by espeak-ng, and what sounds nearly like it."""

import re
import shutil
import subprocess
import unicodedata
from functools import cache

import numpy as np

from nnlm.errors import InputError

Phonemes = tuple[str, ...]  # in IPA. A vowel carries its stress mark, and " " separates words

ENGLISH_ACCENTS = ("en-us",) * 5 + ("en-gb",) * 2 + ("en-gb-scotland", "en-029", "en-us-nyc")
FEWEST, MOST = 3, 20  # phonemes. The model hears two seconds
STRESS = "ˈˌ"
_VOWELS = "aeiouyæɐɑɒɔəɘɚɛɜɝɞɤɨɪɯɵɶʉʊʌʏøœᵻ"
_OTHER_VOWELS = ("iː", "ɪ", "eɪ", "ɛ", "æ", "ɑː", "oʊ", "uː", "ʌ", "aɪ", "aʊ", "ɔɪ", "ɜː", "ə")
_OTHER_CONSONANTS = (*"pbtdkɡfvθszʃhmnlɹwj", "tʃ", "dʒ")
# What speakers say instead of espeak-ng's English, above all when they speak clearly or with an accent.
_VARIANTS = {
    "ɾ": ("t",),
    "ɐ": ("ə", "a", "æ", "ʌ"),
    "ə": ("ʌ", "ɑ", "ɐ"),
    "ɚ": ("ɜɹ", "ə", "ɛɹ"),
    "ᵻ": ("ɪ", "ə"),
    "ɪ": ("i", "ə"),
    "æ": ("a", "ɑ"),
    "ɛ": ("e",),
    "oʊ": ("o", "əʊ"),
    "eɪ": ("e",),
    "ɹ": ("ɾ",),
}


def espeak(text: str, voice: str, *options: str) -> bytes:
    if not shutil.which("espeak-ng"):
        raise InputError("espeak-ng is not installed. It is a package of that name in apt, dnf and Homebrew")
    command = ["espeak-ng", "-b", "1", "-v", voice, *options]
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    if result.returncode:
        raise InputError(f"espeak-ng has no language {voice!r}. `espeak-ng --voices` lists them")
    return result.stdout


def plain_words(text: str) -> str:
    """Without punctuation, some of which a synthesizer would take as markup."""
    text = unicodedata.normalize("NFC", text).replace("’", "'")
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join("".join(kept).split())


@cache
def pronounce(text: str, language: str) -> Phonemes:
    ipa = espeak(plain_words(text), language, "-q", "--ipa", "--sep=_").decode()
    words = re.sub(r"\(.*?\)|[-\u200d]", "", ipa).split()  # (en) marks a word of another language
    return tuple(filter(None, "_ _".join(words).split("_")))


def check_phrase(phrase: str, language: str) -> Phonemes:
    """The phrase's phonemes, if the synthesizers can say it and the model can learn it."""
    if not re.fullmatch(r"[a-z]{2,3}(-[a-z0-9]+)*", language):
        raise InputError(f"{language!r} is not a language code such as en-us or de")
    for character in phrase:
        if unicodedata.category(character)[0] not in "LMNP" and not character.isspace():
            raise InputError(f"Cannot say {character!r} in {phrase!r}. Write it as a word")
    for word in plain_words(phrase).split():
        if any(c.isalpha() and not unicodedata.name(c, "").startswith("LATIN") for c in word):
            # espeak-ng names the letters of a foreign script, or hands them to another language.
            spoken = espeak(word, language, "-q", "--ipa").decode()
            is_spelled = len(pronounce(word, language)) > 5 * len(word)
            if language.startswith("en") or "(" in spoken or is_spelled:
                raise InputError(f"Cannot say {word!r} in {language}. Try another --language or spelling")
    phonemes = pronounce(phrase, language)
    count = len(phonemes) - phonemes.count(" ")
    if not FEWEST <= count <= MOST or not any(map(is_vowel, phonemes)):
        raise InputError(
            f"{phrase!r} has {count} phonemes. It needs {FEWEST} to {MOST}, and a vowel among them"
        )
    return phonemes


def is_vowel(phoneme: str) -> bool:
    return any(letter in _VOWELS for letter in phoneme)


def accent(language: str, random: np.random.Generator) -> str:
    return str(random.choice(ENGLISH_ACCENTS)) if language in ("en", "en-us") else language


def vary(phonemes: Phonemes, random: np.random.Generator) -> Phonemes:
    """The same words as someone else might say them."""
    varied = []
    for phoneme in phonemes:
        sound = phoneme.lstrip(STRESS)
        stress = phoneme.removesuffix(sound)
        if sound in _VARIANTS and random.random() < (0.5 if sound == "ɾ" else 0.15):
            sound = str(random.choice(_VARIANTS[sound]))
        if is_vowel(sound) and random.random() < 0.15:
            stress = "ˌ" if stress != "ˌ" else "ˈ"
        if sound == " " and random.random() < 0.15:
            sound = ", "  # a pause
        varied.append(stress + sound)
    return tuple(varied)


def near_miss(phonemes: Phonemes, random: np.random.Generator) -> Phonemes:
    """A part of the phrase, or the phrase with other sounds in it. A third or more of it is gone."""
    places = [index for index, phoneme in enumerate(phonemes) if phoneme != " "]
    fewest = max(2, -(-len(places) // 3))
    while True:
        count = random.integers(fewest, max(fewest, len(places) * 2 // 3) + 1)
        kind = random.choice(["start", "end", "run", "scattered"], p=[0.3, 0.3, 0.15, 0.25])
        first = {"start": 0, "end": len(places) - count}.get(kind, random.integers(len(places) - count + 1))
        changed = (
            random.choice(places, count, replace=False) if kind == "scattered" else places[first:][:count]
        )
        dropped = kind in ("start", "end") and random.random() < 0.35
        result = [
            phoneme if index not in changed else "" if dropped else _another(phoneme, random)
            for index, phoneme in enumerate(phonemes)
        ]
        if any(map(is_vowel, result)):
            return tuple(filter(None, "_".join(result).strip("_ ").split("_")))


def _another(phoneme: str, random: np.random.Generator) -> str:
    sound = phoneme.lstrip(STRESS)
    choices = _OTHER_VOWELS if is_vowel(sound) else _OTHER_CONSONANTS
    unlike = [other for other in choices if other[0] != sound[0] and other not in _VARIANTS.get(sound, ())]
    return phoneme.removesuffix(sound) + str(random.choice(unlike))
