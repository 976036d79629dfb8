"""`gd.save` and `gd.load`."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradatim.core.atomic import write_whole
from gradatim.core.context import eagerly, recorder
from gradatim.core.conversion import to_tensor
from gradatim.io import container
from gradatim.io.description import described, rebuilt
from gradatim.ir import Array

VERSION = 1
_KEYS = _VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = [
    f"gradatim.{key}" for key in ("version", "tree", "checksum")
]


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        stored = array.astype(array.dtype.newbyteorder("<"), copy=False)
        digest.update(json.dumps([name, stored.dtype.str, stored.shape]).encode())
        digest.update(stored.reshape(-1).data)
    return digest.hexdigest()


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """Write nested tensors, arrays, numbers, strings and `None` to a safetensors file.

    If that fails or is interrupted, whatever was at `path` is still there.
    """
    if recorder.get():
        raise RuntimeError("save: call it outside gd.jit, where it would run only while tracing.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: expected the tree and then a path, got {type(path).__name__}.")
    arrays: dict[str, Array] = {}
    try:
        text = json.dumps(described(tree, arrays), separators=(",", ":"))
    except RecursionError:
        raise ValueError("save: the tree contains itself, or is nested too deeply.") from None
    metadata = dict(zip(_KEYS, (str(VERSION), text, _checksum(text, arrays)), strict=True))
    write_whole(Path(path), container.packed(arrays, metadata))


def load(path: str | os.PathLike[str]) -> Any:
    """Return what `save` wrote, or a dict of tensors for any other safetensors file."""
    path = Path(path)
    content = path.read_bytes()
    metadata = container.metadata_of(path, content)
    version = str(metadata.get(_VERSION_KEY))
    if version.isdecimal() and float(version) > VERSION:
        raise ValueError(
            f"load: {path} has format version {version}, which is newer than this library's "
            f"{VERSION}. Upgrade gradatim."
        )
    arrays = container.arrays_of(path, content)
    with eagerly():
        if metadata.keys().isdisjoint(_KEYS):
            return {
                name: to_tensor(array.astype(np.float32) if array.dtype == np.float16 else array)
                for name, array in arrays.items()
            }
        text = metadata.get(_TREE_KEY, "")
        if version != str(VERSION) or metadata.get(_CHECKSUM_KEY) != _checksum(text, arrays):
            raise container.damaged(path, "its checksum or its version doesn't match")
        try:
            return rebuilt(json.loads(text), arrays)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise container.damaged(path, f"its tree can't be read ({error})") from None
