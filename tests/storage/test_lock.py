from pathlib import Path

import pytest
from filelock import FileLock, SoftFileLock

from adaptnet.errors import UserError
from adaptnet.storage import lock


def test_cleanup_preserves_the_error_if_open_files_cannot_be_deleted(tmp_path, monkeypatch):
    locks, unlink = [], Path.unlink

    def create_lock(*arguments, **options):
        locks.append(FileLock(*arguments, **options))
        return locks[-1]

    def unlink_as_on_windows(path, **options):
        if locks[0].is_locked:
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(lock, "FileLock", create_lock)
    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    with pytest.raises(UserError, match="rejected"), lock.lock_directory(tmp_path / "run"):
        raise UserError("rejected")
    assert not (tmp_path / "run").exists()


def test_error_names_the_stale_lock_file_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "FileLock", SoftFileLock)
    (tmp_path / lock.LOCK_FILE).touch()
    with pytest.raises(UserError) as error_info, lock.lock_directory(tmp_path):
        pass
    Path(str(error_info.value).rpartition("delete ")[2]).unlink()
    with lock.lock_directory(tmp_path):
        pass
