"""Which recordings the detector learns from, and which are held out.

Its weights are shipped, so training takes nothing that is only under the GPL. The held-out sets share no
speaker, piece of music or recording of noise with it or with each other. docs/reference/builtin-vad.md gives
the credits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sources import debian_package, find, unpack

ASTERISK_TONES = r"/(beep|beeperr|\w+-2tone|confbridge-join|confbridge-leave)\.g722"
ASTERISK_NOT_SPEECH = rf"{ASTERISK_TONES}|/silence/|jingle|monkeys\."
KART_UNDER_GPL = r"/(anvil|ball_bounce|bzzt|shoot|ugh|wee|klabauter_dance)\.ogg"
GLEST_VOICES = r"techs/.*(ack|select)\d*\.wav"


class Recordings(NamedTuple):
    speech: dict[str, list[Path]]  # by speaker, or by a group of speakers whom the files do not tell apart
    noise: list[Path]
    music: list[Path]
    tones: Sequence[Path] = ()
    soundfont: Path | None = None


def by_speaker(paths: list[Path], speaker: Callable[[Path], str]) -> dict[str, list[Path]]:
    voices = defaultdict(list)
    for path in paths:
        voices[speaker(path)].append(path)
    return voices


def gather(data: Path, unpacked: Path) -> dict[str, Recordings]:
    def archive(name: str, *patterns: str) -> list[Path]:
        return find(unpack(data / name, unpacked / name.replace("/", "-")), *patterns)

    def debian(package: str, *patterns: str) -> list[Path]:
        return find(debian_package(package, data), *patterns)

    def librispeech(paths: list[Path]) -> dict[str, list[Path]]:
        return by_speaker(paths, lambda path: f"librispeech-{path.name.split('-')[0]}")

    def prompts(*languages: str) -> dict[str, list[Path]]:
        packages = {f"asterisk-{code}": f"asterisk-core-sounds-{code}-g722" for code in languages}
        return {voice: debian(package, "", ASTERISK_NOT_SPEECH) for voice, package in packages.items()}

    def stamps(*languages: str) -> dict[str, list[Path]]:
        return {f"tuxpaint-{code}": debian("tuxpaint-stamps-default", f"_desc_{code}") for code in languages}

    train = Recordings(
        speech={
            **librispeech(archive("read-speech.tar")),
            **by_speaker(archive("an4.tar", "/an4_clstk/"), lambda path: f"an4-{path.parent.name}"),
            **by_speaker(archive("fsdd/recordings.tar.gz"), lambda path: f"fsdd-{path.name.split('_')[1]}"),
            **by_speaker(archive("wakewords.tar"), lambda path: f"picovoice-{path.parent.name}"),
            **prompts("en", "es", "fr", "it"),
            "gcin": debian("gcin-voice", r"/5\.ogg"),
            "megaglest": debian("megaglest-data", GLEST_VOICES, "attack"),
        },
        noise=[
            *archive("noise.tar", "/[12]-"),
            *debian("supertuxkart-data", "/sfx/", f"{KART_UNDER_GPL}|airport_pa"),
            *debian(
                "megaglest-data", r"/tilesets/(autumn|jungle|desert2|winter)/|(hit|walk|build|wolf|sheep)\d"
            ),
            *debian("hyperrogue-music", "/sounds/"),
            *debian("sonic-pi-samples", "/samples/"),
        ],
        music=[
            *debian("singularity-music"),
            *debian("hyperrogue-music", "/music/", "savino"),  # FFmpeg cannot open most of those
            *debian("supertuxkart-data", "/data/music/", f"{KART_UNDER_GPL}|_fast"),
            *debian("megaglest-data", "/music/", "manolo_camp"),  # who also wrote some of the hold music
        ],
        soundfont=debian_package("fluid-soundfont-gm", data) / "usr/share/sounds/sf2/FluidR3_GM.sf2",
    )
    others = list(librispeech(archive("librispeech-ctc/audio.tar")).items())
    valid = Recordings(
        speech={
            **dict(others[::2]),
            **stamps("bg", "ca", "el"),
            "fillets-nl": debian("fillets-ng-data-nl"),
        },
        noise=[*archive("noise.tar", "/3-"), *debian("supertux-data", "/sounds/")],
        music=[*debian("supertux-data", "/music/"), *debian("planetblupi-music-ogg")],
    )
    test = Recordings(
        speech={
            **dict(others[1::2]),
            **stamps("be", "da", "ro"),
            **prompts("ru"),
            "fillets-cs": debian("fillets-ng-data-cs", "/cs/"),
        },
        noise=[
            *archive("noise.tar", "/4-"),
            *debian("tuxpaint-stamps-default", "/(animals|household|town|vehicles)/", "_desc"),
        ],
        music=[
            *debian("asterisk-moh-opsound-g722"),
            *debian("wesnoth-1.16-music"),
            *debian("drascula-music"),
        ],
        tones=debian("asterisk-core-sounds-en-g722", ASTERISK_TONES),
    )
    return {"train": train, "valid": valid, "test": test}
