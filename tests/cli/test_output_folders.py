"""In an output folder, nnlm replaces only what it wrote there."""

from pathlib import Path

import pytest
from runs import snapshot

from nnlm.errors import InputError
from nnlm.outputs import guarding_inputs, note_input, open_folder

pytestmark = pytest.mark.usefixtures("project")

FOLDER = Path("out")


def write(**contents):
    with open_folder(FOLDER, contents) as files:
        for name, content in contents.items():
            files[name].write(content.encode())


def found():
    return {path.name: path.read_text() for path in FOLDER.glob("[!.]*")}


def test_its_own_files_are_replaced_or_removed_and_others_stay():
    write(text="1", ref="1", costs="1")
    (FOLDER / "notes").write_text("mine")
    (FOLDER / "costs").write_text("edited")
    write(text="2")
    assert found() == {"text": "2", "notes": "mine", "costs": "edited"}


@pytest.mark.parametrize("kind", ["foreign", "edited", "link"])
def test_a_file_of_the_users_is_refused(kind):
    write(costs="1", **({"text": "1"} if kind == "edited" else {}))
    if kind == "link":
        Path("transcripts").write_text("mine")
        (FOLDER / "text").symlink_to("../transcripts")
    else:
        (FOLDER / "text").write_text("mine")
    before = snapshot()
    with pytest.raises(InputError, match="out/text would be replaced"):
        write(costs="2", text="2")
    assert snapshot() == before


def test_a_failure_leaves_the_folder_as_it_was():
    write(text="1", ref="1")
    before = snapshot()
    with pytest.raises(KeyError), open_folder(FOLDER, ["text"]) as files:
        files["absent"]
    assert snapshot() == before


def test_a_file_of_its_own_stays_while_it_is_an_input():
    write(text="1", ref="1")
    with guarding_inputs():
        note_input(FOLDER / "ref")
        write(text="2")
    assert found() == {"text": "2", "ref": "1"}
    write(text="3", ref="3")
    assert found() == {"text": "3", "ref": "3"}
