"""A command replaces only the files that it wrote and that nobody has changed since."""

import pytest

from sb3_ext.cli import outputs


def test_an_unchanged_output_is_replaced_and_holds_only_its_content(tmp_path):
    path = tmp_path / "new" / "figure"
    for content in (b"first", b"second", b"first"):
        outputs.write({path: content})
        assert path.read_bytes() == content
    assert len((path.parent / outputs.LEDGER).read_text().splitlines()) == 2


@pytest.mark.parametrize("name", ["edited.svg", "copy.svg", "folder"])
def test_a_file_of_the_users_stops_every_write(tmp_path, name):
    outputs.write({tmp_path / "edited.svg": b"output"})
    (tmp_path / "edited.svg").write_bytes(b"my output")
    (tmp_path / "copy.svg").write_bytes(b"output")
    (tmp_path / "folder").mkdir()
    with pytest.raises(FileExistsError, match=name):
        outputs.write({tmp_path / "other.svg": b"new", tmp_path / name: b"new"})
    assert not (tmp_path / "other.svg").exists()
    assert (tmp_path / "edited.svg").read_bytes() == b"my output" and (tmp_path / "copy.svg").read_bytes() == b"output"


def test_an_output_is_still_known_after_a_write_that_was_cut_short(tmp_path, monkeypatch):
    def interrupt(*unused):
        raise KeyboardInterrupt

    path = tmp_path / "results.csv"
    outputs.write({path: b"first"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "atomic_writer", interrupt)
        outputs.write({path: b"second"})
    with (tmp_path / outputs.LEDGER).open("ab") as ledger:
        ledger.write(b'{"file": "resu')
    for content in (b"third", b"fourth"):
        outputs.write({path: content})
    assert path.read_bytes() == b"fourth"
