import subprocess
import sys
import threading

import pytest

from specpipe import UserError
from specpipe.core.directory_lock import lock_directory

HOLD_LOCK = """
import sys
from pathlib import Path
from specpipe.core.directory_lock import lock_directory
from specpipe.core.files import replace_atomically
with lock_directory(Path(sys.argv[1])), replace_atomically(Path(sys.argv[1], "metrics.json")):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_killed_process_leaves_no_stale_lock_or_temporary_file(tmp_path):
    arguments = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(UserError, match="is in use by another run"), lock_directory(tmp_path):
            pass
        assert len(list(tmp_path.iterdir())) == 2
        holder.kill()
    with lock_directory(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_waiting_writers_never_overlap(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment_counter():
        for _ in range(20):
            with lock_directory(tmp_path, wait=True):
                counter.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=increment_counter) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter.read_text() == "80"


def test_only_new_empty_directories_are_removed(tmp_path):
    with lock_directory(tmp_path / "a" / "b" / "c"):
        (tmp_path / "a" / "file").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "file"]
