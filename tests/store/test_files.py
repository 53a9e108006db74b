import errno
import os

import pytest

import interp
from interp.store import write_whole


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    target = write_whole(tmp_path / "result.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(interp.InterpError, match="No space left"):
        write_whole(target, "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(write_whole(tmp_path / "target", "old"))
    write_whole(tmp_path / "link", "new")
    assert (tmp_path / "target").read_text() == "new"
