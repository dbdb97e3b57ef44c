"""Decode recordings with PocketSphinx and its English model.

Usage: make_lattices.py AUDIO_TAR REFERENCES FOLDER

FOLDER gets an HTK lattice for each utterance of REFERENCES, and a copy of those as `ref`.
Standard output gets PocketSphinx's own hypotheses.
"""

import io
import sys
import tarfile
from pathlib import Path

import soundfile
from pocketsphinx import Decoder


def main(audio: Path, references: Path, folder: Path) -> None:
    keys = {line.split()[0] for line in references.read_text().splitlines()}
    folder.mkdir(parents=True, exist_ok=True)
    decoder = Decoder(loglevel="ERROR")
    with tarfile.open(audio) as archive:
        for member in sorted(archive, key=lambda member: member.name):
            if (key := Path(member.name).stem) in keys and (file := archive.extractfile(member)):
                samples, _ = soundfile.read(io.BytesIO(file.read()), dtype="int16")
                decoder.start_utt()
                decoder.process_raw(samples.tobytes(), full_utt=True)
                decoder.end_utt()
                print(key, decoder.hyp().hypstr)  # asking for it also puts posteriors on the links
                decoder.get_lattice().write_htk(str(folder / f"{key}.slf"))
    (folder / "ref").write_text(references.read_text())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
