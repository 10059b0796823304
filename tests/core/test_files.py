import errno
import os
import re

import pytest
import torch
from safetensors.torch import save_file

from specpipe import UserError
from specpipe.core.files import append_text, replace_atomically, replace_text
from support import limit_file_size


def write_tensors(path):
    with replace_atomically(path) as temporary_path:
        save_file({"weight": torch.zeros(100)}, temporary_path)


WRITERS = {
    "replace": lambda path: replace_text(path, "a" * 200),
    "append": lambda path: append_text(path, "a" * 200),
    "safetensors": write_tensors,
}


def test_replace_atomically_keeps_old_content_until_write_completes(tmp_path):
    path = tmp_path / "new_directory" / "file.txt"
    replace_text(path, "old")
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(path.parent.iterdir())) == ("new", [path])


def test_failed_write_keeps_old_content_and_removes_temporary_file(tmp_path):
    path = tmp_path / "file.txt"
    replace_text(path, "old")

    def write_and_interrupt():
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_overlapping_writers_do_not_share_temporary_file(tmp_path):
    path = tmp_path / "file.txt"
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("outer")
        replace_text(path, "inner")
    assert path.read_text() == "outer"


@pytest.mark.parametrize("writer", WRITERS)
def test_full_disk_names_path_and_keeps_old_content(tmp_path, writer):
    path = tmp_path / "file"
    replace_text(path, "old\n")
    with limit_file_size(100), pytest.raises(UserError, match=re.escape(f"cannot write {path}: ")):
        WRITERS[writer](path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old\n", [path])


def test_failed_fsync_removes_temporary_file(tmp_path, monkeypatch):
    def raise_no_space(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(UserError, match="file: No space left on device"):
        replace_text(tmp_path / "file", "new")
    assert list(tmp_path.iterdir()) == []
