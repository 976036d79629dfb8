"""Machine code kept between processes. If anything is wrong with it, the cost is a recompile.

An entry is named by a digest of one function's text, the processor and the versions. It holds the
format's version, a checksum, and the object file of the module that has the function.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

_FORMAT = b"gradatim machine code 1\n"
_CHECKSUM_BYTES = 32
_MOST_ENTRIES = 4096


def _directory() -> Path | None:
    """Return the cache's folder, if it is on and nobody else can write to it."""
    named = os.environ.get("GRADATIM_CACHE_DIR")
    if named == "":
        return None
    try:
        usual = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
        path = Path(named or Path(usual or Path.home() / ".cache") / "gradatim") / "kernels"
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError):
        return None
    shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return None if shared else path


def read(names: Sequence[str]) -> dict[str, bytes]:
    """Return an object file for each of the functions `names` that the cache has whole."""
    directory, found = _directory(), {}
    for name in names:
        with contextlib.suppress(OSError):
            content = (directory / name).read_bytes() if directory else b""
            code = content[len(_FORMAT) + _CHECKSUM_BYTES :]
            if content == _entry(code) and name.encode() in code:
                found[name] = code
    return found


def write(names: Sequence[str], code: bytes) -> None:
    """Keep an object file that defines the functions `names`."""
    directory = _directory()
    if directory is None:
        return
    # Entries appear by renaming, so that no other process ever sees half of one.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=directory) as staging:
        original = Path(staging, "module")
        original.write_bytes(_entry(code))
        for name in names:
            try:
                os.link(original, Path(staging, name))
            except OSError:
                Path(staging, name).write_bytes(_entry(code))
            os.replace(Path(staging, name), directory / name)
        _drop_oldest(directory)


def _entry(code: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(code).digest() + code


def _drop_oldest(directory: Path) -> None:
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if entry.name.startswith("gradatim_")]
    if len(entries) > _MOST_ENTRIES:
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[: len(entries) // 2]:
            os.unlink(entry)
