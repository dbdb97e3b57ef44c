"""The real speech, music and noise without the phrase. No speaker, track or fold is in two splits."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mixing import RATE, read
from sources import debian_package, download, find, unpack

from nnlm.errors import InputError

# What stands in for an archive that the data folder lacks.
PUBLIC = {
    "read-speech.tar": "https://www.openslr.org/resources/31/train-clean-5.tar.gz",
    "noise.tar": "https://github.com/karolpiczak/ESC-50/archive/refs/heads/master.tar.gz",
}
OPTIONAL = {"train": "an4.tar", "test": "librispeech-ctc/audio.tar"}  # more English speakers
# Debian's packages, and which of their files to take.
SPEECH = {
    "train": {
        "asterisk-core-sounds-en-g722": "",
        "fillets-ng-data-cs": "/cs/",
        "ktuberling-data": "/sounds/(?!nl/)",
    },
    "threshold": {
        **{f"asterisk-core-sounds-{language}-g722": "" for language in ("fr", "it", "ru")},
        "tuxpaint-stamps-default": "_desc_(be|bg|ca|el|ro)",  # studio voices alone set too low a threshold
    },
    "test": {"fillets-ng-data-nl": "/nl/"},
}
MUSIC = {
    "train": {"drascula-music": "", "asterisk-moh-opsound-g722": ""},
    "threshold": {"hyperrogue-music": "/music/(?!hr-savino)"},  # FFmpeg cannot read those
    "test": {"singularity-music": ""},
}
_ESC_10 = r"/\d-[^/]*\.opus$|-(0|1|10|11|12|20|21|38|40|41)\.wav$"  # also among all of ESC-50


class Sources:
    """Takes what the data folder has, and fetches the rest into the cache."""

    def __init__(self, data: Path, cache: Path) -> None:
        self.data, self.cache = data, cache

    def archive(self, name: str) -> Path:
        path = self.data / name
        if not path.exists():
            try:
                path = download(PUBLIC[name], self.cache / "downloads" / f"{name}.gz")
            except InputError as error:
                raise InputError(f"{error}. You can also save it as {name} in a data folder") from error
        return unpack(path, self.cache / "unpacked" / f"{Path(name).stem}-{path.stat().st_size}")

    def packages(self, patterns: dict[str, str]) -> list[Path]:
        paths = []
        for name, pattern in patterns.items():
            folder = self.data / "debian" / name
            paths += find(folder if folder.exists() else debian_package(name, self.cache), pattern)
        return [path for path in paths if path.stat().st_size and path.parent.name != "silence"]

    def read_speech(self, split: str) -> list[Path]:
        """A name starts with the speaker. Of 14, five train, three set the threshold and six test."""
        paths = find(self.archive("read-speech.tar"))
        speakers = sorted({path.name.split("-")[0] for path in paths})
        if len(speakers) < 5:
            raise InputError(f"read-speech.tar needs at least 5 speakers, and has {len(speakers)}")
        ends = [len(speakers) * 5 // 14, len(speakers) * 8 // 14]
        own = dict(zip(SPEECH, np.split(speakers, ends), strict=True))[split]
        return [path for path in paths if path.name.split("-")[0] in own]

    def speech(self, split: str) -> dict[str, list[Path]]:
        groups = {"english": self.read_speech(split), "speech": self.packages(SPEECH[split])}
        if split in OPTIONAL and (self.data / OPTIONAL[split]).exists():
            groups["english"] += find(self.archive(OPTIONAL[split]))
        return groups

    def recordings(self, split: str) -> dict[str, list[Path]]:
        return self.speech(split) | {"music": self.packages(MUSIC[split])}

    def noise(self, split: str) -> list[Path]:
        """A name starts with its fold, and the last fold is the test's."""
        paths = find(self.archive("noise.tar"), _ESC_10)
        last = max(path.name[0] for path in paths)
        if own := [path for path in paths if (path.name[0] == last) == (split == "test")]:
            return own
        raise InputError("noise.tar needs clips of at least two folds")

    def words(self) -> list[str]:
        """The running text that the training speakers read."""
        folders = sorted({path.parent for path in self.read_speech("train")})
        texts = [path.read_text("utf-8") for folder in folders for path in sorted(folder.glob("*.trans.txt"))]
        if words := re.findall(r"[a-z']+", " ".join(texts).lower()):
            return words
        raise InputError("read-speech.tar lacks LibriSpeech's transcripts, the *.trans.txt files")


def minutes(paths: list[Path], most_seconds: int = 180) -> Iterator[np.ndarray]:
    """Joins recordings into stretches of a minute or more. Of a long one it takes only the start."""
    pieces = []
    for path in paths:
        pieces.append(read(path, most_seconds))
        if sum(map(len, pieces)) >= 60 * RATE or path == paths[-1]:
            yield np.concatenate(pieces)
            pieces = []
