"""Named arrays and named strings, to and from the bytes of a safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradatim.ir import Array

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_LARGEST_HEADER_BYTES = 100_000_000
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes, whose pickle could run any code. "
    "Save the tensors with safetensors.torch.save_file",
    b"gradatim": "a static program. Read it with gd.static.load",
}


def packed(arrays: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """Return the file for contiguous arrays whose dtypes are among `DTYPES`."""
    import safetensors.numpy

    if _header_bytes(arrays, metadata) > _LARGEST_HEADER_BYTES:
        raise ValueError(
            f"save: the names and the structure of the tree, with its {len(arrays)} arrays and its "
            f"Python numbers and strings, pass the {_LARGEST_HEADER_BYTES:,} bytes that a "
            "safetensors header can hold. Turn long lists into arrays, or save several files."
        )
    return safetensors.numpy.save(arrays, metadata)


def _header_bytes(arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> int:
    """Return a close upper bound. safetensors would raise, or write a file that it can't read."""
    end = sum(array.nbytes for array in arrays.values())
    header = {METADATA: metadata} | {
        name: {"dtype": "BOOL", "shape": array.shape, "data_offsets": (end, end)}
        for name, array in arrays.items()
    }
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="replace")) + _LENGTH_BYTES


def damaged(path: Path, why: object) -> ValueError:
    return ValueError(f"load: {path} is corrupt: {why}.")


def metadata_of(path: Path, content: bytes) -> Mapping[str, Any]:
    """Return the strings of a file that is as long as its header says."""

    def require(length: int) -> None:
        if len(content) < length:
            raise ValueError(
                f"load: {path} is truncated: it has {len(content)} bytes of at least {length}."
            )

    if content[_LENGTH_BYTES : _LENGTH_BYTES + 1] not in b"{":
        for magic, what in _OTHER_FORMATS.items():
            if content.startswith(magic):
                raise ValueError(f"load: {path} is {what}.")
        raise ValueError(f"load: {path} is not a safetensors file, or its start is corrupt.")
    require(_LENGTH_BYTES + 1)
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    require(start)
    try:
        header = json.loads(content[_LENGTH_BYTES:start])
        metadata = dict(header.pop(METADATA, None) or {})
        end = start + max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise damaged(path, f"its header can't be read ({error})") from None
    require(end)
    return metadata


def arrays_of(path: Path, content: bytes) -> dict[str, Array]:
    """Return the arrays, each with memory of its own. bfloat16 becomes float32, exactly."""
    import safetensors

    deserialize: Any = safetensors.deserialize
    try:
        entries = dict(deserialize(content))
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from None
    return {name: _array(path, name, **entries[name]) for name in sorted(entries)}


def _array(path: Path, name: str, dtype: str, shape: list[int], data: bytearray) -> Array:
    flat: Array
    if dtype == "BF16":
        flat = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif dtype == "BOOL":
        flat = np.frombuffer(data, np.uint8) != 0
    elif stored := {**DTYPES, "C64": np.dtype("<c8")}.get(dtype):
        flat = np.frombuffer(data, stored).astype(stored.newbyteorder("="))
    else:
        raise ValueError(
            f"load: {name!r} in {path} has the dtype {dtype}, which is not supported. "
            "Convert it to float32 before it is saved."
        )
    try:
        return flat.reshape(shape)
    except ValueError as error:
        raise damaged(path, f"{name!r} has the shape {shape} ({error})") from None
