"""Reading and writing lattices in each of their forms."""

import base64
import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from lattice_rig import (
    IDS,
    kaldi_binary,
    kaldi_text,
    random_lattices,
    read_kaldi_text,
    routes,
    slf,
    write_slf,
    write_words,
)
from pytest import approx
from runs import ONE_CORE, nnlm, refusal, report

from nnlm import InputError
from nnlm.formats.ark import Destination
from nnlm.formats.lattice import open_lattices
from nnlm.formats.lattice_files import read_lattices
from nnlm.search.lattice.paths import ordered

pytestmark = pytest.mark.usefixtures("project")

LATTICES = random_lattices(3, 5)
TABLE = {number: word for word, number in IDS.items()}
UNCHANGED = ("--lm-weight=0", "--acoustic-scale=0.5", *ONE_CORE)

# What Kaldi's lattice-copy makes of this text, compact and not.
TEXT = "u1 \n0 1 1 1.5,-2,3_4\n0 1 2 0.25,8,5_5\n1 0.5,0,7\n\nu2 \n\n"
COMPACT = (
    "eNorNVS49ndTHRsDA0NZanJJfpEAkJWcn1uQmFySk1hSkpmcamLCxAABzAyNUZkMCMDEgA4a6iEYIccIxQwMB+xBBBPYHAYGFqg4"
    "E1xtgx2QcASxWaEYoo/BHmYOO5JNpUYkOXxqVNZUBob/UIDubAALEimo"
)
NOT_COMPACT = (
    "eNorNVS49ndTHRsDA0NZanJJfhEHkJWTWFKSmZxqwsQAAcwMTWGNDAjAyoAOGupBGKGegYERzDpgDyKYoHog8g12QMKRGUkfI1Qf"
    "O8JAkD4GFixqWNBsZsSihhWrGlRQakSUx6dGZU1lYPgPBeiGAADQzil4"
)


@pytest.fixture(autouse=True)
def _words(project):
    write_words()


def copied(source, *options, ids=IDS, stdin=None):
    """Each lattice's paths, as the command writes them again."""
    nnlm(
        "rescore",
        "run",
        source,
        "--write-lattices=ark,t:new",
        *ONE_CORE,
        "--lm-weight=0",
        *options,
        stdin=stdin,
    )
    return listed(read_kaldi_text(Path("new").read_text(), ids))


def listed(lattices, aligned=True):
    return {
        key: sorted(
            (route.words, round(route.graph * 1024), round(route.acoustic * 1024), route.alignment * aligned)
            for route in routes(arcs)
        )
        for key, arcs in lattices.items()
    }


@pytest.mark.parametrize("compact", [True, False])
def test_every_kind_of_archive_gives_the_same_paths(trained, compact):
    text = kaldi_text(LATTICES, compact)
    files = {
        "binary": kaldi_binary(LATTICES, compact),
        "double.lat": kaldi_binary(LATTICES, compact, "d"),
        "marked": re.sub(rb"(u00\d )", lambda key: key[0] + b"\0B", kaldi_binary(LATTICES, compact)),
        "text.gz": gzip.compress(text),
        "windows": b"\xef\xbb\xbf" + text.replace(b" \n", b"\n").replace(b"\n", b"\r\n"),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
        assert copied(name, "--words=words.txt") == listed(LATTICES), name
    for name in "-", "ark,t:-":
        assert copied(name, "--words=words.txt", stdin=text) == listed(LATTICES)


def test_a_decoding_folder_is_read_whole(trained):
    Path("decode").mkdir()
    Path("decode/num_jobs").write_text("3\n")
    for job, (key, arcs) in enumerate(LATTICES.items(), 1):
        Path(f"decode/lat.{job}.gz").write_bytes(gzip.compress(kaldi_binary({key: arcs})))
    assert copied("decode", "--words=words.txt") == listed(LATTICES)
    for jobs, cause in (4, "no lat.4.gz"), (2, "lat.3.gz is of another run"):
        Path("decode/num_jobs").write_text(f"{jobs}\n")
        assert cause in refusal("rescore", "run", "decode", "--words=words.txt", *UNCHANGED)


def test_kaldis_own_bytes_are_read_and_written(trained):
    def without_properties(content):
        """These flags say what is known about an FST, and Kaldi knows more."""
        return re.sub(rb"(?s)(?<=lattice44.{8}).{8}", b"", content)

    ids = {"<eps>": 0, "a": 1, "b": 2}
    Path("table").write_text("<eps> 0\na 1\nb 2\n")
    compact, other = (zlib.decompress(base64.b64decode(each)) for each in (COMPACT, NOT_COMPACT))
    for content in other, compact:
        assert copied("-", "--words=table", ids=ids, stdin=content) == listed(read_kaldi_text(TEXT, ids))
    Path("lat").write_bytes(compact)
    with open_lattices(Destination(Path("copy")), {1: "a", 2: "b"}) as writer:
        for lattice in read_lattices(Path("lat"), {1: "a", 2: "b"}):
            writer.write(ordered(lattice))
    assert without_properties(Path("copy").read_bytes()) == without_properties(compact)


def test_lattices_pass_through_a_pipe(trained):
    options = "--words=words.txt", "--write-lattices=-", *UNCHANGED
    piped = nnlm("rescore", "run", "-", *options, stdin=kaldi_text(LATTICES)).stdout_bytes
    assert copied("-", "--words=words.txt", stdin=piped) == listed(LATTICES)


@pytest.mark.parametrize(
    ("written", "read"), [("ark,scp:x,x.scp", "x.scp"), ("ark,t,scp:x,y", "scp:y"), ("x.gz", "x.gz")]
)
def test_written_lattices_are_read_back(trained, written, read):
    Path("lat").write_bytes(kaldi_text(LATTICES))
    nnlm("rescore", "run", "lat", "--words=words.txt", "--write-lattices", written, *UNCHANGED)
    assert copied(read, "--words=words.txt") == listed(LATTICES)


@pytest.mark.parametrize("on_nodes", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"base": 10, "suffix": ".lat"}, {"base": 1.0001, "long_names": True}, {"base": 0}]
)
def test_every_kind_of_slf_gives_the_same_paths(trained, on_nodes, options):
    write_slf("htk", LATTICES, on_nodes=on_nodes, **options)
    assert copied("htk", "--words=words.txt") == listed(LATTICES, aligned=False)


def test_slf_lines_may_come_in_any_order_and_nodes_have_any_numbers(trained):
    text = re.sub(r"\b([ISE]|start|end)=(\d+)", r"\1=\g<2>07", slf(LATTICES["u000"]))
    Path("u000.slf").write_text("\n\n".join(np.random.default_rng(0).permutation(text.splitlines())), "utf-8")
    assert copied("u000.slf", "--words=words.txt")["u000"] == listed(LATTICES, aligned=False)["u000"]


def test_words_whose_bytes_look_like_spaces_or_comments_stay_whole(trained):
    for word in "voilà", "\u00e0b", "#1", "a=b", "'em", "元", "1e3":
        links = "".join(f"J={n} S={n} E={n + 1} W={word}\n" for n in range(12))
        Path("u.slf").write_text("N=13 L=12\n" + "".join(f"I={n}\n" for n in range(13)) + links, "utf-8")
        assert nnlm("rescore", "run", "u.slf", *ONE_CORE).stdout.split() == ["u", *[word] * 12]


def test_slf_without_a_word_list_gets_one(trained):
    write_slf("htk", LATTICES)
    Path("htk/ref").write_text("".join(f"{key} a\n" for key in LATTICES))
    assert report("rescore", "run", "htk", "--write-lattices=ark,t:new", *UNCHANGED)["words"] == 3
    ids = {
        word: int(number)
        for word, number in map(str.split, Path("new.words.txt").read_text("utf-8").splitlines())
    }
    assert listed(read_kaldi_text(Path("new").read_text(), ids)) == listed(LATTICES, aligned=False)


def test_an_slf_header_gives_the_scales_and_times_give_the_frames(trained):
    Path("u.slf.gz").write_bytes(
        gzip.compress(
            b"lmscale=10 wdpenalty=-5 acscale=2 prscale=3\r\n"
            b'N=3 L=2\r\nI=0 t=0 W="a"\r\nI=1 t=0.03 W=\\303\\251\r\n'
            b"I=2 t=0.05 W=</s>\r\nJ=0 S=0 E=1 a=-7 l=-2 r=-1\r\nJ=1 S=1 E=2 a=-1\r\n"
        )
    )
    ((words, graph, acoustic, alignment),) = copied("u.slf.gz", "--words=words.txt")["u"]
    assert (words, acoustic, alignment) == (("a", "é"), 8 * 1024, (1,) * 5)
    assert graph == round(1024 * (2 + (3 + 5) / 10))
    assert report("rescore", "run", "u.slf.gz", *ONE_CORE)["acoustic_scale"] == 0.2


def test_pocketsphinxs_language_model_is_recovered_from_its_posteriors(trained):
    language, acoustic = np.array([1.0, 3.0]), np.array([50.0, 30.0])
    p = np.exp(-language - acoustic / 20) / np.exp(-language - acoustic / 20).sum()
    Path("u.slf").write_text(
        "# Lattice generated by PocketSphinx\nstart=4\nend=0\nN=5\tL=6\nI=0\tt=0.09\tW=c\nI=1\tt=0.02\tW=a\n"
        "I=2\tt=0.04\tW=b\nI=3\tt=0.04\tW=!NULL\nI=4\tt=0.00\tW=!SENT_START\n"
        f"J=0\tS=1\tE=0\ta=-45\tp={p[0]}\nJ=1\tS=2\tE=0\ta=-20\tp={p[1]}\nJ=2\tS=3\tE=0\ta=-1\tp=0\n"
        f"J=3\tS=4\tE=1\ta=-5\tp={p[0]}\nJ=4\tS=4\tE=2\ta=-10\tp={p[1]}\nJ=5\tS=4\tE=3\ta=-1\tp=0\n"
    )
    first, second = copied("u.slf", "--words=words.txt")["u"]
    assert (first[0], second[0]) == (("a", "c"), ("b", "c"))
    assert (second[1] - first[1]) / 1024 == approx(2, abs=0.002)
    (arcs,) = read_kaldi_text(Path("new").read_text()).values()
    assert {arc.word: len(arc.alignment) for arc in arcs if arc.word in "ab"} == {"a": 7, "b": 5}
    assert report("rescore", "run", "u.slf", *ONE_CORE)["acoustic_scale"] == 0.05


def test_lattices_that_state_different_scales_need_one_to_be_given(trained):
    Path("set").mkdir()
    for key, scale in ("u", 1), ("v", 20):
        Path(f"set/{key}.slf").write_text(
            f"lmscale={scale}\nN=2 L=2\nI=0\nI=1\nJ=0 S=0 E=1 W=a a=-20 l=-5\nJ=1 S=0 E=1 W=b a=-30 l=-1\n"
        )
    command = "rescore", "run", "set", "--lm-weight=0", *ONE_CORE
    assert "v.slf has an acoustic scale of 0.05, and earlier lattices have 1" in refusal(*command)
    assert nnlm(*command, "--acoustic-scale=0.05").stdout == "u b\nv b\n"


@pytest.mark.parametrize("content", ["", "VERSION=1.0\nN=0 L=0\n", "start=0 end=1 N=2 L=0\nI=0\nI=1\n"])
def test_an_empty_slf_file_gets_an_empty_hypothesis(trained, content):
    Path("u.slf").write_text(content)
    result = nnlm("rescore", "run", "u.slf", *ONE_CORE)
    assert result.stdout == "u\n" and "are empty" in result.stderr


def read(content, name="lat.ark"):
    Path(name).write_bytes(content)
    return [ordered(lattice) for lattice in read_lattices(Path(name), TABLE)]


@pytest.mark.parametrize("compact", [True, False])
def test_a_binary_archive_that_is_cut_anywhere_is_refused(compact):
    content = kaldi_binary(random_lattices(1, 3), compact)
    for length in range(1, len(content), 3):
        with pytest.raises(InputError, match="truncated"):
            read(content[:length])


def test_a_text_archive_that_is_cut_anywhere_is_refused():
    content = TEXT.replace("0 1 1", "0 1 4").partition("\n\n")[0].encode() + b"\n"
    assert len(read(content)) == 1
    for length in range(1, len(content)):
        with pytest.raises(InputError, match="truncated"):
            read(content[:length])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lat.ark", kaldi_binary(LATTICES)),
        ("lat.ark", kaldi_binary(LATTICES, compact=False)),
        ("lat.ark", kaldi_text(LATTICES)),
        ("u.slf", slf(LATTICES["u000"], base=10).encode()),
    ],
    ids=["compact", "plain", "text", "slf"],
)
def test_damage_is_refused_or_leaves_a_lattice_in_order(name, content):
    random, refused = np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.choice(list(b"\0\xff\x7f 9-=\n"))
        try:
            for lattice in read(damaged, name):
                assert ((lattice.arcs.target > lattice.arcs.source) | (lattice.arcs.target == -1)).all()
                assert math.isfinite(lattice.arcs.graph.sum() + lattice.arcs.acoustic.sum())
        except InputError:
            refused += 1
    assert refused > 20


GOOD = b"u \n0 1 2 1,1,\n1\n\n"
NODES = b"I=0\nI=1\n"
BAD = [
    ("lat", b"u \n0 1 2\n1 2 2\n2 1 2\n2\n\n", "lat, lattice 'u' has a cycle"),
    ("lat", b"u \n0 0 2\n0\n\n", "has a cycle"),
    ("lat", b"u \n0 1 2 nan,1,\n1\n\n", "has a cost of nan"),
    ("lat", b"u \n0 1 3\n1\n\n", "word 3 is not in --words"),
    ("lat", b"u \n0 1 a 1,1,\n1\n\n", "'0 1 a 1,1,' is neither"),
    ("lat", b"u \n0 1 2\n1\n1 2,2,\n\n", "two final weights"),
    ("lat", GOOD.replace(b"\n", b"\r"), "lattice 'u': its lines end in CR alone"),
    ("lat", b"u\r0 1 2\r1\r\r", "end in CR alone; convert them"),
    ("lat", GOOD + GOOD, "an earlier lattice"),
    ("lat", GOOD + b"v \n0 1 2\n", "lattice 'v': truncated"),
    ("lat.gz", gzip.compress(kaldi_binary(LATTICES))[:-60], "truncated"),
    ("lat.gz", GOOD, "Not a gzipped file"),
    ("lat", b"u \0BFM \4\1\0\0\0\4\1\0\0\0\0\0\0\0", "no lattice follows the key"),
    ("lat", kaldi_binary(LATTICES, False).replace(b"lattice4", b"standard"), "arcs of type 'standard'"),
    ("lat.ark", b"", "has no lattices"),
    ("lat.scp", b"u touch ran |\n", "is a command"),
    ("lat.scp", b"u gone.ark:2\n", "gone.ark"),
    ("u.slf", b"N=2 L=2\n" + NODES + b"J=0 S=0 E=1\nJ=1 S=1 E=0\n", "u.slf has a cycle"),
    ("u.slf", b"N=2 L=2\n" + NODES + b"J=0 S=0 E=1\n", "says L=2; it is truncated"),
    ("u.slf", b"N=2 L=1\n" + NODES + b"J=0 S=0", "E= needs a number"),
    ("u.slf", b"N=2 L=1\n" + NODES + b"J=0 S=0 E=2\n", "at 'J=0 S=0 E=2': E= names a node that has no line"),
    ("u.slf", b"N=2 L=1\n" + NODES + b"J=0 S=0 E=1 a=1,5\n", "a= needs a number"),
    ("u.slf", b"N=2 L=1 base=1\n" + NODES + b"J=0 S=0 E=1\n", "base=1"),
    ("u.slf", b"N=2 L=0\n" + NODES, "could start at any of 2 nodes"),
    ("u.slf", b"SUBLAT=x\nN=2 L=0\n" + NODES, "sub-lattices"),
    ("u.slf", b"N=2 L=0\nI=0\nI=0\n", "the same number"),
    ("u.slf", b"some text\n", "give an HTK lattice"),
    ("u.slf", b"N=2 L=1\n" + NODES + b"J=0 S=0 E=1 W=new\n", "'new' is not in --words"),
    ("my u.slf", b"N=0 L=0\n", "must be one word"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BAD, ids=[cause for *_, cause in BAD])
def test_a_bad_lattice_is_named_and_nothing_is_written(trained, name, content, cause):
    Path(name).write_bytes(content)
    for output in "best", "new":
        Path(output).write_text("must survive")
    assert cause in refusal(
        "rescore", "run", name, "--words=words.txt", "-o", "best", "--write-lattices=new", *UNCHANGED
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lat", "give their table with --words"),
        ("cr", "give their table with --words"),
        ("lat --words=words.txt --write-lattices=lat", "also an input"),
        ("lat --words=words.txt --write-lattices=words.txt", "also an input"),
        ("lat --words=words.txt --write-lattices=run/best.h5", "also an input"),
        ("lat --words=words.txt --write-lattices=x -o x", "give each its own name"),
        ("lat --words=words.txt --write-lattices=- --json", "only the lattices"),
        ("lat --words=words.txt --ref=ref", "'u' is not in ref"),
        ("lat --words=words.txt --tune=lat", "no references to tune on"),
        ("lat --words=train.txt", "is not 'word id'"),
        ("u.slf --write-lattices=-", "give --words"),
        ("u.slf --write-lattices=new.slf", "which .slf does not stand for"),
        ("u.slf --write-lattices=new.txt", "lattices in binary"),
        ("u.slf --tune=u.nbest --tune-ref=ref", "tune on the same kind"),
        ("u.nbest --tune=u.slf", "tune on the same kind"),
        ("u.nbest --acoustic-scale=1", "is for lattices"),
    ],
)
def test_options_that_cannot_work_are_refused(trained, arguments, cause):
    files = {"lat": GOOD, "ref": b"v a\n", "u.slf": b"N=0 L=0\n", "u.nbest": b"-1 -2 1 a\n"}
    for name, content in (files | {"cr": GOOD.replace(b"\n", b"\r")}).items():
        Path(name).write_bytes(content)
    assert cause in refusal("rescore", "run", *arguments.split(), "--lm-weight=1", *ONE_CORE)
