import csv
import gzip
import lzma
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from nnlm.cli.flags import flag
from nnlm.cli.main import prepare
from nnlm.data.corpus.reader import Corpus
from nnlm.errors import InputError, spelling_options
from nnlm.formats import table

NAN = np.nan
XY = "--features x --targets y"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Prepare one text, or files by name, and give each stream's values, offsets and names."""
    monkeypatch.chdir(tmp_path)

    def run(files, options="", stdin=None):
        files = files if isinstance(files, dict) else {"in.csv": files}
        for name, content in files.items():
            if name != "-":
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["table", *files, "-o", "out.h5", *options.split()]
        with spelling_options(flag):
            result = CliRunner().invoke(prepare, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        with Corpus(tmp_path / "out.h5") as corpus:
            found = {"keys": corpus.keys()}
            for name, stream in corpus.streams.items():
                found[name] = np.concatenate(list(stream.blocks())).tolist()
                found[f"{name}/offsets"] = stream.offsets.tolist()
                found[f"{name}/names"] = stream.columns or stream.vocabulary
            return found

    return run


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,-2\n1234.25,\n3,4\n",
        '\ufeff"X", " y ",\r\n"1.5", -2,\r\n1234.25,NA,\r\n\r\n3,4,\r\n,,\r\n',
        "x;y\r1,5;\u22122\r1.234,25;#N/A\r3;4",
        'x,y\n"1,5",-2\n"1 234,25",\n3,4\n',
        'x,y\n1.5,-2\n"1,234.25"\n3,4\n',
        "sep=|\ny|x\n-2|1.5\n|1'234.25\n4|3e0\n",
        "Plot of x and y\nRate\t100\n\n# by hand\nx\ty\n[V]\t[m]\n1.5\t-2\n1234.25\tNaN\n3\t4\n",
        "# x y\n  1,5   -2\n# a pause\n1234,25 nan\n3 4 \n",
        "Log\nx,y\nV,m\n1.5,-2\n1234.25,\n\ufeffLog\nx,y\nV,m\n3,4\n",
        'note,x,y\n"two\nlines",1.5,-2\n#3,1234.25,\n"a ""b"", c",3,4\n',
    ],
)
def test_files_as_people_save_them(run, text):
    corpus = run(text, XY)
    assert corpus["features"] == [[1.5], [1234.25], [3]]
    assert_array_equal(corpus["targets"], [[-2], [NAN], [4]])
    assert corpus["features/offsets"] == corpus["targets/offsets"] == [0, 3]


@pytest.mark.parametrize(
    ("text", "options", "features"),
    [
        ("1,2,3\n4,5,6\n", "--features 3,1-2", [[3, 1, 2], [6, 4, 5]]),
        ("Title\n1,5 2,5\n3,5 4,5\n", "", [[1.5, 2.5], [3.5, 4.5]]),
        ("1, 2\n3, 4\n", "", [[1, 2], [3, 4]]),
        ("1,5\n2,5\n", "--decimal ,", [[1.5], [2.5]]),
        ("1,5\n2,5\n", "--separator ,", [[1, 5], [2, 5]]),
        ("1,5\n2,5\n", "--targets 2", [[1], [2]]),
        ("x\n1,5\n2,5\n\n\n", "--features x", [[1.5], [2.5]]),
        ("x,z\n1.234,1\n", "", [[1.234, 1]]),
        ("x;z\n1.234;1\n", "--decimal ,", [[1234, 1]]),
        ("x;z\n1.234;0.5\n", "", [[1.234, 0.5]]),
        (",x,z\n0,7,8\n1,9,10\n", "", [[7, 8], [9, 10]]),
    ],
)
def test_columns_and_settled_doubts(run, text, options, features):
    assert run(text, options)["features"] == features


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n,3\n", XY, "in.csv, line 3, column 'x': no value"),
        ("x,w\n1,2\n3,NA\n", "--weights w", "line 3, column 'w': no value"),
        ("x,y\n1,2\n3,inf\n", XY, "line 3, column 'y': 'inf' is not a finite number"),
        ("x,y\nbad,2\n1,3\n", "--features x", "line 2, column 'x': 'bad'"),
        ("x\n#DIV/0!\n1\n", "--features x", "line 2, column 'x': '#DIV/0!'"),
        ("x,y\n1,2\n1_0,3\n", XY, "line 3, column 'x'"),
        ("x;y\n1.234;2\n", XY, "line 2, column 'x': '1.234' .* --decimal"),
        ('x,y\n"1,234",2\n', XY, "line 2, column 'x': '1,234' .* --decimal"),
        ("x;y\n1.5;2\n2,5;3\n", XY, "line 3, column 'x': '2,5' .* --decimal"),
        ("1,5\n2,5\n", "", "line 1: .* --separator .* --decimal"),
        ("x,y\n1,2\n1,5,2\n", XY, "line 3: 3 cells"),
        ("x y z\n1 2 3\n1 3\n", XY, "line 3: 2 cells"),
        ("day,x,y\nMon,1,2\nTue,3,4\nTotal,4,6\n", XY, "line 4: 'Total'"),
        ("x,y\n1,2\nSource: a survey\n", XY, "line 3, .* footer"),
        ("y\n1\n\n2\n", "--targets y", "line 3: .* write NA"),
        ('x,y,note\n1,2,a\n3,4,"b\n5,6,c\n', XY, "line 3: a quote"),
        ("level,y\n1,2\n", "--features levle", "did you mean 'level'"),
        ("x,x\n1,2\n", "--features x", "columns 1 and 2"),
        ("1,2\n", "--features 3", "no column 3"),
        ("1;2\n", "--features x", "no header"),
        ("x,y\n", XY, "no rows"),
        ("", XY, "no rows"),
        (b"x,y\n1,2\n\xb5,3\n", XY, "line 3: byte 0xb5"),
        ("s,x\na,1\nb,2\na,3\n", "--sequence s", "line 4, column 's': sequence 'a' comes back"),
        ("s,x\ntrain,1\ntset,2\n", "--split s", "line 3, column 's': .* did you mean 'test'"),
        ("s\na\n", "--sequence s", "no column is left"),
        ("x,y\n1,2\n", "--targets x,y --labels", "one column"),
        ("x,y\n1,2\n", "--stream train=y", "can't be called 'train'"),
        ("x,y\n1,2\n", "--targets y --stream targets=x", "twice"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(run, tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        run(text, options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_one_column_shows_a_gap_by_na_or_empty_quotes(run):
    corpus = run('y\n1\nNA\n""\n2\n\n', "--targets y")
    assert_array_equal(corpus["targets"], [[1], [NAN], [NAN], [2]])
    assert "features" not in corpus


@pytest.mark.parametrize("value", ["inf", "-Infinity", "NULL", "ERR"])
def test_a_failed_first_reading_is_no_row_of_units(run, value):
    with pytest.raises(InputError, match=f"line 2, column 'x': '{value}' is not a finite number"):
        run(f"x,y\n{value},{value}\n1,2\n")


def test_the_column_numbers_of_pandas_are_not_taken_for_data(run):
    with pytest.raises(InputError, match=r"line 1: 0, 1, \.\.\. may be data"):
        run("0,1,2\n0.5,1.25,2.0\n")
    assert run("0,1,2\n1,1.25,2.0\n")["features"] == [[0, 1, 2], [1, 1.25, 2]]


def test_each_file_is_a_sequence(run):
    files = {
        "a.csv.gz": gzip.compress(b"u,v\n1,2\n3,4\n"),
        "b.tsv.xz": lzma.compress(b"V\tU\n6\t5\n"),
        "-": "",
    }
    assert run(files, stdin="u;v\n7;8\n") == {
        "keys": ["a", "b", "stdin"],
        "features": [[1, 2], [3, 4], [5, 6], [7, 8]],
        "features/offsets": [0, 2, 3, 4],
        "features/names": ["u", "v"],
    }
    with pytest.raises(InputError, match=r"b\.csv: its features would be u, w"):
        run({"a.csv": "u,v\n1,2\n", "b.csv": "u,w\n1,2\n"})


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_come_back_exactly(run, tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(table, "BLOCK_CELLS", int(random.integers(1, 100)))
    lengths = random.integers(1, 9, random.integers(1, 6))
    keys = [f"run {index}" for index in range(len(lengths))]
    values = random.normal(size=(lengths.sum(), 4)) * 10.0 ** random.integers(-8, 8, (lengths.sum(), 4))
    values[random.random(len(values)) < 0.3, 3] = NAN
    labels = ["up", *random.choice(["up", "a, b", ""], len(values) - 1)]
    splits = ["Train", *random.choice(["Train", "TEST", ""], len(values) - 1)]
    decimal, separator = random.choice([".", ","]), random.choice(list(",;\t|"))
    with (tmp_path / "table").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=random.choice(["\n", "\r\n"]))
        writer.writerow(["run", "class", "part", "a", "b", "w", "extra"])
        for *words, row in zip(np.repeat(keys, lengths), labels, splits, values.tolist(), strict=True):
            writer.writerow(words + [repr(value).replace(".", decimal).replace("nan", "") for value in row])

    options = "--sequence run --targets class --labels --split part --weights w --stream more=extra"
    corpus = run((tmp_path / "table").read_bytes(), options)

    assert corpus["keys"] == keys
    assert_array_equal(np.hstack([corpus[name] for name in ("features", "weights", "more")]), values)
    assert [[*corpus["targets/names"], ""][index] for index in corpus["targets"]] == labels
    for mask in ("train", "valid", "test"):
        expected = [int(split.lower() == mask) for split in splits]
        assert corpus.get(mask) == (expected if any(expected) else None)
    offsets = [corpus[name] for name in corpus if name.endswith("/offsets")]
    assert offsets == [[0, *lengths.cumsum()]] * len(offsets)


def test_memory_does_not_grow_with_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_CELLS", 1000)
    monkeypatch.setattr("nnlm.formats.text.BLOCK_CHARACTERS", 1000)
    peaks = []
    for rows in (2000, 2000, 12000):  # the first also pays for imports
        (tmp_path / "in.csv").write_text("x,y\n" + "1.5,2.5\n" * rows)
        tracemalloc.start()
        arguments = ["table", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.h5")]
        assert CliRunner().invoke(prepare, arguments).exit_code == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000
