import os

import pytest
import safetensors.torch
import torch

from sccnf.errors import SccnfError
from sccnf.files.atomic import check_outputs, replacing
from sccnf.files.saved import FORMAT_VERSION, Saved, read_saved, write_saved


@pytest.fixture
def path(tmp_path):
    write_saved(tmp_path / "a.sccnf", Saved("field", {"width": 64}, {"weight": torch.arange(100.0)}))
    return tmp_path / "a.sccnf"


def test_settings_and_tensors_of_any_layout_come_back(path):
    base = torch.randn(3, 4)
    tensors = {
        "base": base,
        "shared": base.T,
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 2),
        "mask": base > 0,
        "half": base.bfloat16(),
    }
    settings = {"name": "größe", "nested": {"list": [1, 2.5, None]}}
    write_saved(path, Saved("guide", settings, tensors))
    saved = read_saved(path, "guide")
    assert (saved.kind, saved.settings) == ("guide", settings)
    torch.testing.assert_close(dict(saved.tensors), tensors, rtol=0, atol=0)


def test_saving_again_gives_the_same_bytes(path):
    before = path.read_bytes()
    write_saved(path, read_saved(path))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b": 64", b": 65"), "checksum"),
        (lambda data: data[:-10], "cut short"),
        (lambda data: b"", "not a .sccnf file"),
        (lambda data: b"x,y\n1,2\n" * 9, "not a .sccnf file"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(2)}), "not a .sccnf file"),
    ],
)
def test_damaged_and_foreign_files_are_refused_by_name(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SccnfError, match=rf"a\.sccnf.*{message}"):
        read_saved(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    write_saved(path, Saved("field", {}, {}, format=FORMAT_VERSION + 1))
    with pytest.raises(SccnfError, match="upgrade sccnf"):
        read_saved(path)


def test_another_kind_and_a_missing_file_are_refused(path):
    with pytest.raises(SccnfError, match="holds a field, but a guide"):
        read_saved(path, "guide")
    with pytest.raises(SccnfError, match="no such file"):
        read_saved(path.with_name("b.sccnf"))


def test_a_full_disk_leaves_the_previous_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SccnfError, match="No space left"):
        write_saved(path, Saved("field", {}, {}))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_final_name_shows_nothing_of_a_write_in_progress(path):
    before = path.read_bytes()
    with replacing(path) as stream:
        stream.write(b"new")
        stream.flush()
        assert path.read_bytes() == before
    assert path.read_bytes() == b"new"


def test_outputs_that_cannot_be_written_are_refused_up_front(path):
    for output, message in [(path, "an input"), (path.parent, "a folder"), (path.parent / "no/b", "not exist")]:
        with pytest.raises(SccnfError, match=message):
            check_outputs([output], [path])
