"""Writes the tuning file. The library reads it, and knows its format."""

import os
import shutil
from pathlib import Path

import filelock

from warpfit import _native

_LOCK_SECONDS = 60


def writable_path() -> Path:
    """The tuning file, made if need be. Raises if it cannot take a record, before time has gone into finding one."""
    named = _native.tuning_status()["path"]
    if named is None:
        raise ValueError("warpfit tune: there is no file to keep records in; name one in WARPFIT_TUNING")
    path = Path(os.path.realpath(named))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, {"problem": "", "gpu": "", "choice": "", "plans": "", "time": ""})
    except (ValueError, OSError) as error:
        raise ValueError(f"warpfit tune: {error}; name another file in WARPFIT_TUNING") from error
    return path


def save(path: Path, record: "_native.TuningRecord") -> None:
    """Replaces the file whole, so that no reader sees a part. Writers take turns, so that no record is lost."""
    with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        text = _native.tuning_text_with(str(path), record)
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(f"{path} is read-only")
        partial = Path(f"{path}.partial")
        with partial.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    _native.reload_tuning()
