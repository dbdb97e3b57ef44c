"""Whatever input one command takes, every command that reads that kind of input takes, to the same result."""

import gzip
import json
import lzma
import os
import shutil
from contextlib import chdir
from pathlib import Path

import click
import h5py
import kaldi_native_io
import numpy as np
import pytest
from every_command import COMMANDS, LATTICES, PARAMETERS, TAKE_CTC, WRITTEN, good, write_inputs
from recorded import record, sweep, wav_bytes, write_wav_archive
from runs import ONE_CORE, nnlm, refusal, train
from speech import write_config
from speed import fix_speed

pytestmark = pytest.mark.usefixtures("project")

# What a path holds, by its parameter's name. A new command's are tested once they stand here.
KINDS = {
    "checkpoint": ["model"],
    "data": ["text", "recordings", "features"],
    "text": ["text"],
    "valid": ["text"],
    "ngram_fit": ["text"],
    "cache_fit": ["text"],
    "dynamic_fit": ["text"],
    "ngram": ["ngram"],
    "subtract": ["ngram"],
    "lists": ["nbest"],
    "tune": ["nbest"],
    "ref": ["words"],
    "tune_ref": ["words"],
    "labels": ["labels"],
    "transcripts": ["labels"],
    "references": ["labels", "alignments"],
    "alignments": ["alignments"],
    "segments": ["segments"],
    "regions": ["timed words"],
    "vocab": ["symbols"],
    "tokens": ["symbols"],
    "lm": ["model"],
    "also": ["model"],
    "like": ["model"],
    "words": ["phrases"],
    "hotwords": ["phrases"],
}
KINDS_FOR = {
    ("prepare text", "inputs"): ["text"],
    ("ngram", "inputs"): ["text"],
    ("prepare audio", "inputs"): ["recordings"],
    ("prepare kaldi", "inputs"): ["features"],
    ("align", "data"): ["recordings", "features"],
    ("align", "references"): ["labels"],
    ("decode", "data"): ["recordings", "features"],
    ("decode", "tune"): ["one file of features"],
    ("decode", "ref"): ["transcripts"],
    ("decode", "tune_ref"): ["transcripts"],
    ("detect", "data"): ["recordings", "features"],
    ("detect", "references"): ["timed words"],
    ("info", "path"): ["model"],
    ("rescore", "lists"): ["nbest", "lattices"],
    ("rescore", "tune"): ["nbest", "lattices"],
    ("rescore", "words"): ["word ids"],
}
ONE_FORM = {"sentencepiece"}
ONE_READER = {("prepare table", "inputs"), ("train", "config"), ("plot", "runs")}

PLAIN = {
    "model": "run",
    "text": "short.txt",
    "ngram": "lm.arpa",
    "nbest": "utterance.nbest",
    "lattices": LATTICES["lists"],
    "word ids": LATTICES["words"],
    "words": "words",
    "symbols": "symbols",
    "one file of features": "plain.ark",
    "phrases": "phrases",
    "transcripts": "labels",
    "recordings": "stdin.wav",  # so its key is that of a recording on standard input
    "features": "plain.ark",
    "labels": "labels",
    "alignments": "alignments",
    "segments": "segments",
    "timed words": "timed",
}
LINES = ["{}.gz", "{}.xz", "windows/{}", "- < {}", "<( {} )"]
FORMS = {
    "model": ["run/", "run/best.h5", "copied"],
    "text": LINES,
    "ngram": LINES[:3],
    "nbest": LINES[:3],
    "lattices": [*LINES, "ark:{}", "ark:- < {}"],
    "word ids": LINES,
    "words": LINES,
    "symbols": LINES,
    "one file of features": ["plain.ark.gz", "- < plain.ark", "<( plain.ark )", "feats.scp", "datasets.h5"],
    "phrases": LINES,
    "transcripts": LINES,
    "labels": [*LINES, "ark:{}", "l?bels"],
    "segments": LINES,
    "timed words": [*LINES, "t?med"],
    "alignments": [*LINES, "ark,t:{}", "ali.ark", "ali.scp", "ali.*.gz", "ali.hdf", "vad.ark"],
    "recordings": [
        *("stdin.flac", "stdin.sph", "stdin.aiff", "stdin", "stdin.wav.gz", "sounds", "kaldi", "cut"),
        *("- < stdin.wav", "- < stdin.flac", "- < list", "- < wav.ark", "<( list )", "scp:- < list"),
        *("list", "list.gz", "windows/list", "scp:list", "wav.scp", "wav.ark", "ark:wav.ark"),
        *("nemo.json", "voices.tsv", "commands --allow-pipes", "long.wav --segments cut/segments"),
        *("two/stdin.wav --channel 1", "10ms.wav stdin.wav --skip-bad"),
    ],
    "features": [
        *("plain.ark.gz", "ark:plain.ark", "- < plain.ark", "ark:- < plain.ark", "<( plain.ark )", "unnamed"),
        *("feats.scp", "scp:feats.scp", "feats.list", "- < feats.scp", "<( feats.scp )", "kaldi"),
        *("returnn.hdf", "datasets.h5", "nan.ark plain.ark --skip-bad"),
    ],
}
SAMPLES = sweep(seconds=0.25)
CLASSES = [0, 1] * 11 + [1]  # one a frame

READ = [
    (command, parameter.name)
    for command, parameter in PARAMETERS
    if isinstance(parameter.type, click.Path) and parameter.name not in WRITTEN
]


def kinds_of(command, name):
    return KINDS_FOR.get((command, name), KINDS.get(name, []))


def test_every_input_has_its_kind():
    unknown = [(command, name) for command, name in READ if not kinds_of(command, name)]
    assert {reader for reader in unknown if reader[1] not in ONE_FORM} == ONE_READER


def write_recordings():
    for name in "stdin.wav", "stdin.flac", "stdin.aiff", "sounds/deep/stdin.wav":
        record(name, SAMPLES)
    record("stdin.sph", SAMPLES, format="NIST")
    record("two/stdin.wav", np.stack([SAMPLES[::-1], SAMPLES], axis=1))
    record("long.wav", np.concatenate([SAMPLES[::-1], SAMPLES, SAMPLES[::-1]]))
    record("10ms.wav", SAMPLES[:160])
    Path("stdin").write_bytes(wav_bytes(SAMPLES))
    write_wav_archive({"stdin": SAMPLES})
    write_files(
        {
            "list": "stdin stdin.sph",
            "commands": "stdin cat stdin.flac |",
            "kaldi/wav.scp": "stdin stdin.wav",
            "cut/wav.scp": "long long.wav",
            "cut/segments": "stdin long 0.25 0.5",
            "segments": "stdin stdin 0 0.2",
            "nemo.json": json.dumps({"audio_filepath": "stdin.wav", "duration": 0.25, "text": "no"}),
            "voices.tsv": "path\tsentence\nstdin.flac\tno",
        }
    )


def write_features(matrix):
    for specifier, values in {"ark,scp:plain.ark,feats.scp": matrix, "ark:nan.ark": matrix * np.nan}.items():
        with kaldi_native_io.FloatMatrixWriter(specifier) as writer:
            writer.write("stdin" if values is matrix else "bad", values)
    for original, copy in ("plain.ark", "unnamed"), ("feats.scp", "feats.list"), ("feats.scp", "kaldi"):
        shutil.copy(original, copy)
    with h5py.File("datasets.h5", "w") as file:
        file["stdin"] = matrix
    for name, inputs in {"returnn.hdf": matrix, "ali.hdf": CLASSES}.items():
        with h5py.File(name, "w") as file:
            file["inputs"], file["seqTags"], file["seqLengths"] = inputs, ["stdin"], [[len(inputs), 0]]


def write_alignments():
    for specifier in "ark,scp:ali.ark,ali.scp", "ark:| gzip > ali.1.gz":
        with kaldi_native_io.Int32VectorWriter(specifier) as writer:
            writer.write("stdin", CLASSES)
    with kaldi_native_io.FloatVectorWriter("ark:vad.ark") as writer:
        writer.write("stdin", np.float32(CLASSES))
    write_files({"alignments": f"stdin {' '.join(map(str, CLASSES))}"})


def write_files(lines):
    for name, line in lines.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{line}\n", "utf-8")


@pytest.fixture(scope="module")
def _files(tmp_path_factory):
    """With three models: of an utterance's label from recordings and from features, and of its frames'.

    The first two are also there as CTC models.
    """
    with chdir(folder := tmp_path_factory.mktemp("inputs")):
        write_inputs()
        write_recordings()
        write_alignments()
        write_files({"short.txt": "a b c\nd é", "words": "utterance a c", "labels": "stdin no"})
        write_files({"symbols": "<blank> 0\n<unk> 1\na 2\nno 3", "both": "stdin no\nlong yes"})
        write_files({"scores.ark": "stdin [ -9 -9 0 -9\n-9 -9 -1 0 ]", "phrases": "a :3"})
        write_files({"timed": "stdin 0.1 0.2 no"})
        write_config()
        nnlm("prepare", "audio", "stdin.wav", "long.wav", "--labels=both", "-o", "train.h5")
        train("output=hears")
        with h5py.File("train.h5") as file:
            write_features(file["features/data"][: len(CLASSES)])
        nnlm("prepare", "kaldi", "plain.ark", "--alignments=alignments", "-o", "train.h5")
        train("output=aligns")
        write_files({"other": "bad yes", "class.ark": f"bad [ {'1 ' * 40}]"})
        nnlm(
            "prepare",
            "kaldi",
            "plain.ark",
            "class.ark",
            "--labels=labels",
            "--labels=other",
            "-o",
            "train.h5",
        )
        train("output=reads")
        write_config("ctc")
        for model, kind, data in ("hears", "audio", "stdin.wav"), ("reads", "kaldi", "plain.ark"):
            nnlm("prepare", kind, data, "--transcripts=labels", "-o", "train.h5")
            train(f"output=ctc/{model}")
        Path("windows").mkdir()
        for path in [Path(name) for name in (*PLAIN.values(), "list") if Path(name).is_file()]:
            content = path.read_bytes()
            Path(f"{path}.gz").write_bytes(gzip.compress(content))
            Path(f"{path}.xz").write_bytes(lzma.compress(content))
            Path("windows", path).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    return folder


@pytest.fixture
def files(_files, trained, monkeypatch):
    fix_speed(monkeypatch)
    shutil.copytree(_files, ".", dirs_exist_ok=True)
    shutil.copy("run/best.h5", "copied")


def decoding_inputs(name, kind):
    given = {"checkpoint": "reads", "data": "plain.ark", "output": "new.txt", "word_penalty": "-9"}
    if kind in ("recordings", "segments"):
        given |= {"checkpoint": "hears", "data": "stdin.wav"}
    if name in ("also", "subtract"):
        given["lm"] = "run"
    if name.startswith("tune"):
        given |= {"tune": "plain.ark", "tune_ref": "labels"}
    if name in ("tokens", "lm", "also", "subtract", "ngram", "words", "hotwords"):
        given |= {"tokens": "symbols", "checkpoint": "scores.ark", "data": ""}
    return given


def other_inputs(command, name, kind):
    """What the command needs beside the input under test, by parameter."""
    if command == "decode":
        return decoding_inputs(name, kind)
    if (command, name) == ("align", "tokens"):
        return {"checkpoint": "scores.ark", "references": "labels", "frame_shift": "10", "output": "new.ctm"}
    if command == "init":
        text = "listed.txt" if name == "vocab" else "train.txt"
        Path("listed.txt").write_text("a no a\n" * 800)  # a list must cover most of the text
        return {"folder": "new", "text": text, "output": "new/config.yaml"}
    if command == "detect":
        return {"checkpoint": "detector", "data": "stdin.wav", "output": "new.txt"}
    if (command, name) == ("prepare audio", "like"):
        for place in "run/best.h5", "copied":
            shutil.copy("detector/best.h5", place)
        return {"inputs": "stdin.wav", "output": "new.h5"}
    given = good(command) | {"path": "run", "seed": "1", "text": "short.txt", "data": "short.txt"}
    if name.startswith("ngram_"):
        given["ngram"] = "lm.arpa"
    if name.startswith("cache_"):
        given["cache"] = "5"
    if kind in ("nbest", "words"):
        given |= {"ref": "words", "tune": PLAIN["nbest"], "tune_ref": "words"}
    if kind in ("lattices", "word ids"):
        given |= LATTICES | {"ref": "words", "tune": PLAIN["lattices"], "tune_ref": "words"}
    speech = {"data": "stdin.wav", "inputs": PLAIN["features" if "kaldi" in command else "recordings"]}
    if kind in ("recordings", "segments", "labels", "timed words"):
        given |= speech | {"checkpoint": "hears", "references": "labels"}
    if kind in ("features", "alignments"):
        given |= speech | {"checkpoint": "reads" if kind == "features" else "aligns", "data": "plain.ark"}
        given["references"] = "labels"
    if kind == "symbols" and command not in ("prepare text", "ngram"):
        given |= speech | {"transcripts": "labels"}
    if kind == "recordings":
        given["transcripts"] = "labels"  # in place of a manifest's own
    if command in TAKE_CTC and kind == "model":
        given |= {"data": "plain.ark", "references": "labels"}
    return given


def run(command, name, kind, form):
    """What the command prints and writes. The form is shell: `- < FILE` and `<( FILE )` are understood."""
    form, _, piped = form.partition(" < ")
    reader, writer = os.pipe()
    if form.startswith("<("):
        os.write(writer, Path(form.split()[1]).read_bytes())
        form = f"/dev/fd/{reader}"
    os.close(writer)
    if (command, name) == ("init", "text"):
        form += " train.txt"  # alone it would be too little
    shutil.rmtree("new", ignore_errors=True)
    given, words = other_inputs(command, name, kind) | {name: form}, command.split()
    for parameter in COMMANDS[command].params:
        if parameter.name in given and (parameter.required or parameter.name != "output"):
            words += parameter.opts[:1] if isinstance(parameter, click.Option) else []
            words += given[parameter.name].split()
        words += {"as_json": ["--json"], "device": ONE_CORE}.get(parameter.name, [])
    try:
        printed = nnlm(*words, stdin=Path(piped).read_bytes() if piped else None).stdout
    finally:
        os.close(reader)
    return figures(printed), content_of(Path(given["output"]))


def figures(printed):
    """Without the names of inputs, or counts of what was skipped."""
    if not printed.startswith("{"):
        return printed.removesuffix("\n").removesuffix("; 1 left out")
    unnamed = {"data": None, "path": None}
    return [json.loads(line, object_hook=lambda fields: fields | unnamed) for line in printed.splitlines()]


def content_of(path):
    if not path.exists():
        return None
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            content = {
                name: file[name][()].tolist() for name in names if isinstance(file[name], h5py.Dataset)
            }
    else:
        content = sorted(path.read_bytes()) if path.suffix == ".safetensors" else path.read_bytes()
    path.unlink()
    return content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name", "kind"), [(*reader, kind) for reader in READ for kind in kinds_of(*reader)]
)
def test_every_form_gives_what_the_plain_one_does(files, command, name, kind):
    if command in TAKE_CTC and name not in ("lm", "also", "subtract"):
        for model, place in ("hears", "hears/best.h5"), ("reads", "reads/best.h5"), ("reads", "run/best.h5"):
            shutil.copy(f"ctc/{model}/best.h5", place)
        shutil.copy("run/best.h5", "copied")
    if command == "detect":
        for place in "run/best.h5", "copied":
            shutil.copy("detector/best.h5", place)
    expected = run(command, name, kind, PLAIN[kind])
    assert any(expected)
    for form in FORMS[kind]:
        found = run(command, name, kind, form.format(PLAIN[kind]))
        if command == "align" and "--channel 1" in form:  # which CTM names
            assert found[0].split()[1] == "2"
            found = found[0].replace(" 2 ", " 1 "), found[1]
        assert found == expected, form


BEHIND = [
    ("recordings", "list", "stdin.sph"),
    ("recordings", "kaldi", "kaldi/wav.scp"),
    ("recordings", "cut", "cut/segments"),
    ("recordings", "sounds", "sounds/deep/stdin.wav"),
    ("recordings", "wav.scp", "wav.ark"),
    ("recordings", "nemo.json", "stdin.wav"),
    ("recordings", "10ms.wav stdin.wav --skip-bad", "10ms.wav"),
    ("recordings", "stdin.wav --segments segments", "segments"),
    ("features", "feats.scp", "plain.ark"),
    ("features", "kaldi", "kaldi/feats.scp"),
    ("features", "returnn.hdf", "returnn.hdf"),
]


@pytest.mark.parametrize(("kind", "form", "behind"), BEHIND)
def test_no_output_lands_on_a_file_behind_an_input(files, kind, form, behind):
    os.link(behind, "alias.h5")
    preparer, model = {"recordings": ("audio", "hears"), "features": ("kaldi", "reads")}[kind]
    for command in ["prepare", preparer], ["predict", model, *ONE_CORE]:
        assert "also an input" in refusal(*command, *form.split(), "-o", "alias.h5")


@pytest.mark.parametrize(
    ("form", "behind"), [("ali.scp", "ali.ark"), ("ali.*.gz", "ali.1.gz"), ("ali.hdf",) * 2]
)
def test_no_output_lands_on_alignments(files, form, behind):
    os.link(behind, "alias.h5")
    assert "also an input" in refusal("prepare", "kaldi", "plain.ark", "--alignments", form, "-o", "alias.h5")
