"""The bytes of a saved program: a version, a JSON description, arrays and a checksum."""

import hashlib
import json
import struct
from pathlib import Path
from typing import Any

from gradatim.core.atomic import write_whole

VERSION = 2
_MAGIC = b"gradatim"
#: The magic, the version, and the lengths of the description and of the arrays.
_HEADER = struct.Struct("<8sIQQ")
_DIGEST = hashlib.sha256().digest_size


def write(path: Path, description: Any, arrays: bytes) -> None:
    """Write the file. If that fails, whatever was at `path` is still there."""
    text = json.dumps(description, separators=(",", ":")).encode()
    content = _HEADER.pack(_MAGIC, VERSION, len(text), len(arrays)) + text + arrays
    write_whole(path, content + hashlib.sha256(content).digest())


def read(path: Path) -> tuple[int, bytes, bytes]:
    """Return the version, the description as text, and the arrays of a file that is whole."""
    content = path.read_bytes()
    if not _MAGIC.startswith(content[: len(_MAGIC)]):
        raise ValueError(f"load: {path} is not a program that gd.static.save wrote.")
    if len(content) < _HEADER.size:
        raise ValueError(f"load: {path} is truncated: it has only {len(content)} bytes.")
    _, version, text_length, arrays_length = _HEADER.unpack_from(content)
    if version > VERSION:
        raise ValueError(
            f"load: {path} has format version {version}, which is newer than this library's "
            f"{VERSION}. Upgrade gradatim."
        )
    middle = _HEADER.size + text_length
    end = middle + arrays_length
    if len(content) < end + _DIGEST:
        raise ValueError(
            f"load: {path} is truncated: it has {len(content)} of its {end + _DIGEST} bytes."
        )
    if version < 1 or hashlib.sha256(content[:end]).digest() != content[end:]:
        raise ValueError(f"load: {path} has been altered or damaged: its checksum doesn't match.")
    return version, content[_HEADER.size : middle], content[middle:end]
