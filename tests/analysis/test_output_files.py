from pathlib import Path

import pytest

from hsl_jax import UserError
from hsl_jax.analysis.output_files import MANIFEST, write_outputs


def test_modified_file_is_rejected_before_any_write(tmp_path):
    write_outputs(tmp_path, {"a": "1", "b": "1"})
    write_outputs(tmp_path, {"a": "2", "b": b"2"})
    (tmp_path / "b").write_text("edited")
    with pytest.raises(UserError, match="cannot overwrite b in"):
        write_outputs(tmp_path, {"a": "3", "b": "3"})
    assert [(tmp_path / name).read_text() for name in "ab"] == ["2", "edited"]


def test_copy_of_an_output_under_another_name_is_preserved(tmp_path):
    write_outputs(tmp_path, {"a": "1"})
    (tmp_path / "b").write_text("1")
    write_outputs(tmp_path, {}, obsolete=["a", "b", "missing"])
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST, "b"}


@pytest.mark.parametrize("name", ["a", MANIFEST])
@pytest.mark.parametrize("target", ["target", "missing"])
def test_symbolic_link_is_rejected(tmp_path, name, target):
    (tmp_path / "target").write_text("user file")
    (tmp_path / name).symlink_to(target)
    with pytest.raises(UserError, match=name):
        write_outputs(tmp_path, {"a": "1"})
    assert (tmp_path / name).is_symlink() and (tmp_path / "target").read_text() == "user file"


def test_interrupted_write_can_be_repeated(tmp_path, monkeypatch):
    write_outputs(tmp_path, {"a": "1", "b": "1"})
    replace = Path.replace

    def interrupt_second_file(path, target):
        if target.name == "b":
            raise KeyboardInterrupt
        replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_second_file)
        write_outputs(tmp_path, {"a": "2", "b": "2"})
    write_outputs(tmp_path, {"a": "3", "b": "3"})
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST, "a", "b"}
    assert [(tmp_path / name).read_text() for name in "ab"] == ["3", "3"]
