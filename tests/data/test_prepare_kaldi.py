import gzip
from pathlib import Path

import h5py
import kaldi_native_io as kaldi
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from speech_rig import invoke, prepared, refusal

_random = np.random.default_rng(0)
MATRICES = {
    key: _random.normal(size=(rows, 3)).astype(np.float32) for key, rows in [("b", 12), ("é", 1), ("a", 5)]
}
ALIGNMENTS = {key: list(range(len(MATRICES[key]))) for key in sorted(MATRICES)}


def write(specifier, items, writer=kaldi.FloatMatrixWriter, *more):
    with writer(specifier) as table:
        for key, value in items.items():
            table.write(key, np.float64(value) if writer is kaldi.DoubleMatrixWriter else value, *more)


def assert_same(found, expected, atol=0.0):
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert_allclose(found[key], value, rtol=0, atol=atol)


@pytest.fixture(autouse=True)
def _features_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ark,scp:f.ark,f.scp", MATRICES)


@pytest.mark.parametrize("given", ["x.ark", "x.scp", "ark,s,cs:x.ark", "scp:x.scp", "x.ark.gz", "-", "ark:-"])
@pytest.mark.parametrize("form", ["binary", "double", "text"])
def test_every_way_to_give_matrices(given, form):
    writer = kaldi.DoubleMatrixWriter if form == "double" else kaldi.FloatMatrixWriter
    write(f"ark,{'t,' * (form == 'text')}scp:x.ark,x.scp", MATRICES, writer)
    content = Path("x.ark").read_bytes()
    Path("x.ark.gz").write_bytes(gzip.compress(content))
    assert_same(prepared("kaldi", given, stdin=content).features, MATRICES, atol=1e-5 * (form == "text"))


@pytest.mark.parametrize("method", ["kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"])
def test_compressed_matrices_decode_as_in_kaldi(method):
    write("ark:x.ark", MATRICES, kaldi.CompressedMatrixWriter, getattr(kaldi.CompressionMethod, method))
    with kaldi.SequentialFloatMatrixReader("ark:x.ark") as reader:
        expected = {key: matrix.copy() for key, matrix in reader}
    assert_same(prepared("kaldi x.ark").features, expected, atol=1e-5)


def test_ranges_include_both_ends():
    place = Path("f.scp").read_text().split()[1]
    Path("r.scp").write_text(f"x {place}[2:4,1:2]\ny {place}[:,0:1]\nz {place}[10:13,0:1]\nw {place}[0:20]\n")
    whole = MATRICES["b"]
    assert_same(
        prepared("kaldi r.scp --skip-bad").features,
        {"x": whole[2:5, 1:], "y": whole[:, :2], "z": whole[10:, :2]},
    )


@pytest.mark.parametrize("given", ["a.ark", "a.scp", "a.txt", "a.gz"])
def test_alignments_are_matched_by_key(given):
    write("ark,scp:a.ark,a.scp", ALIGNMENTS, kaldi.Int32VectorWriter)
    write("ark,t:a.txt", ALIGNMENTS, kaldi.Int32VectorWriter)
    Path("a.gz").write_bytes(gzip.compress(Path("a.ark").read_bytes()))
    found = prepared(f"kaldi f.ark --alignments {given}")
    assert_same(found.targets, {key: ALIGNMENTS[key] for key in MATRICES})
    assert found.streams["targets"].vocabulary is None


def test_alignments_must_fit_their_frames_and_classes():
    Path("ali").write_text("a 0 1\nb 0 1 2 1\né 2\n")
    assert "12 frames, but its alignment has 4" in refusal("kaldi f.scp --alignments ali")
    assert "class 2 is beyond" in refusal("kaldi f.scp --alignments ali --subsampled 3 --classes 2")
    found = prepared("kaldi f.scp --alignments ali --subsampled 3 --classes 4")
    assert found.streams["targets"].vocabulary == ["0", "1", "2", "3"]
    assert_array_equal(found.targets["b"], [0, 1, 2, 1])


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ("words", [["no", "on"], [], ["n\xa0o"]]),
        ("chars", [["n", "o", "<space>", "o", "n"], [], [*"n\xa0o"]]),
    ],
)
def test_transcripts(units, expected):
    Path("text").write_bytes("\ufeffa\tn\xa0o\r\n\r\né\r\nb  no   on ".encode())
    found = prepared(f"kaldi f.ark --transcripts text --units {units}")
    vocabulary = found.streams["targets"].vocabulary
    assert vocabulary == sorted({symbol for symbols in expected for symbol in symbols})
    assert [[vocabulary[index] for index in ids] for ids in found.targets.values()] == expected


def test_a_repeated_or_doubled_label_is_not_guessed():
    Path("labels").write_text("a x\na y\nb two words\né z\n")
    assert "2 bad utterances" in refusal("kaldi f.ark --labels labels")
    assert prepared("kaldi f.ark --labels labels --skip-bad").keys == ["é"]


def test_bad_matrices_are_named_or_skipped():
    bad = {"wide": np.ones((2, 4)), "nan": np.full((2, 3), np.nan), "huge": np.full((2, 3), 1e300)}
    bad |= {"empty": np.ones((0, 0)), "a": MATRICES["b"]} | {f"n{i}": np.ones((1, 1)) for i in range(8)}
    write("ark:x.ark", bad, kaldi.DoubleMatrixWriter)
    message = refusal("kaldi f.ark x.ark")
    assert all(f"'{key}' (x.ark)" in message for key in list(bad)[:10])
    assert "and 3 more" in message
    assert_same(prepared("kaldi f.ark x.ark --skip-bad").features, MATRICES)


def test_a_truncated_archive_keeps_what_came_before():
    Path("f.ark").write_bytes(Path("f.ark").read_bytes()[:-5])
    for given in ("f.ark", "f.scp"):
        assert "truncated" in refusal(f"kaldi {given}")
        assert prepared(f"kaldi {given} --skip-bad").keys == ["b", "é"]


def test_no_damage_crashes_the_reader():
    write("ark:c.ark", MATRICES, kaldi.CompressedMatrixWriter, kaldi.CompressionMethod.kSpeechFeature)
    write("ark,t:t.ark", MATRICES)
    codes = set()
    for name in ("f.ark", "c.ark", "t.ark"):
        for position in range(24):
            content = bytearray(Path(name).read_bytes())
            content[position] = 0x7F if position % 2 else 0xFF
            Path("x.ark").write_bytes(content)
            codes.add(invoke("kaldi x.ark").exit_code)
    assert codes == {0, 2}


def test_commands_run_only_when_allowed():
    write("ark:x.ark", {"k": MATRICES["a"]})
    command = "touch ran; tail -c +3 x.ark |"
    for value in (command, f"{command}[0:1]", f"{command}:0", "| touch ran"):
        Path("p.scp").write_text(f"k {value}\n")
        refusal("kaldi p.scp")
        refusal("kaldi f.ark --alignments p.scp")
    for given in (command, f"ark:{command}", f"scp:{command}"):
        refusal("kaldi", given)
        refusal("kaldi f.ark --alignments", given)
    assert not Path("ran").exists()
    Path("p.scp").write_text(f"k {command}\n")
    assert_same(prepared("kaldi p.scp --allow-pipes").features, {"k": MATRICES["a"]})
    assert_same(prepared("kaldi --allow-pipes", "ark:cat f.ark |").features, MATRICES)


def test_a_dataset_an_utterance():
    with h5py.File("x.hdf", "w") as file:
        file.update(MATRICES | {"words": "not numbers"})
    assert_same(prepared("kaldi x.hdf --skip-bad").features, dict(sorted(MATRICES.items())))


def test_returnn_files_bring_their_targets():
    with h5py.File("x.hdf", "w") as file:
        file["inputs"] = np.concatenate(list(MATRICES.values()))
        file["seqTags"] = np.array([key.encode() for key in MATRICES])
        file["seqLengths"] = [[12, 1, 2], [1, 1, 0], [5, 1, 1]]
        file["targets/data/classes"], file["targets/labels/classes"] = [1, 0, 1], ["x", "y"]
        file["targets/data/age"], file["targets/labels/age"] = [[20.0], [30.0], [40.0]], ["dummy-label"]
        file.create_group("targets/size").attrs.update(classes=[2, 1], age=1)
    found = prepared("kaldi x.hdf")
    assert_same(found.features, MATRICES)
    assert_same(found.targets, {"b": [1, 0], "é": [], "a": [1]})
    assert_same(found.age, {"b": [[20]], "é": [[30]], "a": [[40]]})
    assert found.streams["targets"].vocabulary == ["x", "y"]
    Path("labels").write_text("a p\nb q\né p\n")
    assert list(prepared("kaldi x.hdf --labels labels").streams) == ["features", "targets"]
    with h5py.File("x.hdf", "r+") as file:
        file["seqLengths"][0, 0] = 11
    assert "seqLengths" in refusal("kaldi x.hdf")


def write_returnn(path, inputs, **extra):
    """As RETURNN's SimpleHDFWriter does: sizes and labels are dummies, and a string is one frame."""
    lengths = [[len(inputs[key]) for key in inputs]]
    with h5py.File(path, "w") as file:
        file["inputs"], file["seqTags"] = np.concatenate(list(inputs.values())), list(inputs)
        for name, values in extra.items():
            are_strings = isinstance(values["a"], str)
            sequences = [[values[key]] if are_strings else values[key] for key in inputs]
            file[f"targets/data/{name}"] = [item for sequence in sequences for item in sequence]
            file[f"targets/labels/{name}"] = np.array([b"dummy-label"])
            file.require_group("targets/size").attrs[name] = [1, 1]
            lengths.append(list(map(len, sequences)))
        file["seqLengths"] = np.transpose(lengths if extra else [*lengths, [0] * len(inputs)])


def test_returnn_sizes_may_be_dummies_and_a_stream_may_hold_strings():
    write_returnn("extra.hdf", MATRICES, classes=ALIGNMENTS)
    assert_same(prepared("kaldi extra.hdf").targets, {key: ALIGNMENTS[key] for key in MATRICES})
    texts = {"b": "oh\u00a0no", "é": "", "a": "no"}
    write_returnn("orth.hdf", MATRICES, orth=texts)
    found = prepared("kaldi orth.hdf")
    assert_same(found.features, MATRICES)
    assert_same(found.targets, {"b": [1, 0], "é": [], "a": [0]})
    assert found.streams["targets"].vocabulary == ["no", "oh"]
    write_returnn("both.hdf", MATRICES, classes=ALIGNMENTS, orth=texts)
    assert_same(prepared("kaldi both.hdf").targets, {key: ALIGNMENTS[key] for key in MATRICES})


def test_returnn_inputs_with_several_time_axes_are_refused():
    write_returnn("flat.hdf", MATRICES, sizes={key: [1, len(matrix)] for key, matrix in MATRICES.items()})
    assert "several axes" in refusal("kaldi flat.hdf")


def test_returnn_alignments_may_have_a_file_of_their_own():
    write_returnn("feat.hdf", MATRICES)
    write_returnn("ali.hdf", ALIGNMENTS)
    found = prepared("kaldi feat.hdf --alignments ali.hdf")
    assert_same(found.targets, {key: ALIGNMENTS[key] for key in MATRICES})
    assert "give it as --alignments" in refusal("kaldi ali.hdf")
    assert "holds no alignments" in refusal("kaldi feat.hdf --alignments feat.hdf")


@pytest.mark.parametrize("specifier", ["ark:vad.ark", "ark,t:vad.ark"])
def test_compute_vads_floats_are_alignments(specifier):
    decisions = {key: np.float32(matrix[:, 0] > 0) for key, matrix in MATRICES.items()}
    write(specifier, decisions, kaldi.FloatVectorWriter)
    assert_same(prepared("kaldi f.ark --alignments vad.ark").targets, decisions)
    write(specifier, decisions | {"a": np.full(5, 0.5, np.float32)}, kaldi.FloatVectorWriter)
    assert "only integers" in refusal("kaldi f.ark --alignments vad.ark")
    assert prepared("kaldi f.ark --alignments vad.ark --skip-bad").keys == ["b", "é"]


def test_alignments_may_lie_in_several_files():
    for job, key in enumerate(ALIGNMENTS, 1):
        write(f"ark:| gzip > ali.{job}.gz", {key: ALIGNMENTS[key]}, kaldi.Int32VectorWriter)
    repeated = " ".join(f"--alignments ali.{job}.gz" for job in (1, 2, 3))
    for options in repeated, "--alignments ali.*.gz", "--alignments ark:ali.*.gz":
        assert_same(prepared(f"kaldi f.scp {options}").targets, {key: ALIGNMENTS[key] for key in MATRICES})
    assert "in quotes" in refusal("kaldi f.scp --alignments ali.1.gz ali.2.gz ali.3.gz")


def test_features_on_a_pipe_are_read_past_the_part_that_shows_what_they_are():
    matrices = {key: np.tile(matrix, (300, 1)) for key, matrix in MATRICES.items()}
    write("ark:x.ark", matrices)
    assert_same(prepared("kaldi -", stdin=Path("x.ark").read_bytes()).features, matrices)
