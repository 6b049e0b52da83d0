"""Reading arrays from an untrusted NumPy archive, with no allocation that the file's real size does not justify."""

import io
import math
import zipfile

import numpy as np

from ..records import Array

SUFFIX = ".npy"

STORED_DTYPES = frozenset(map(np.dtype, ["bool", "uint8", "int32", "int64", "float64", "complex128"]))

MAX_EMPTY_AXIS_LENGTH = 1 << 20
"""The limit on each axis of an array without entries, whose shape the size of its member does not bound."""

_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class ArchiveReader:
    """Reads each array of an archive of `file_size` bytes at most once."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive = archive
        self._unread = {member.filename: member for member in archive.infolist()}
        if len(self._unread) != len(archive.infolist()):
            raise ValueError("two of its members have the same name")
        if len({member.header_offset for member in archive.infolist()}) != len(self._unread):
            raise ValueError("two of its members start at the same offset")  # zipfile only warns of this overlap
        self._unread_bytes = file_size

    def get_member_size(self, name: str) -> int | None:
        """Return the declared size in bytes of the array `name`, or None if the archive has none."""
        member = self._unread.get(name + SUFFIX)
        return None if member is None else member.file_size

    def _read_member(self, name: str) -> bytes:
        """Return the content of a member, after its size and its CRC-32 have been verified."""
        member = self._unread.pop(name + SUFFIX, None)
        if member is None:
            raise ValueError(f"the array {name!r} is missing, or is referred to twice")
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise ValueError(f"the array {name!r} is compressed, but the members of a model file must not be")
        self._unread_bytes -= member.file_size
        if self._unread_bytes < 0:  # members that overlap would otherwise multiply the size of the file
            raise ValueError(f"the array {name!r} declares {member.file_size:,} bytes, more than the file holds")
        return self._archive.read(member)

    def read_array(self, name: str) -> Array:
        """Return the array `name`, in native byte order."""
        content = self._read_member(name)
        stream = io.BytesIO(content)
        version = np.lib.format.read_magic(stream)
        if version not in _HEADER_READERS:
            raise ValueError(f"the array {name!r} has the unsupported .npy version {version}")
        shape, is_fortran_ordered, dtype = _HEADER_READERS[version](stream)
        _check_layout(name, shape, dtype, len(content) - stream.tell())
        array = np.ndarray(shape, dtype, content, stream.tell(), order="F" if is_fortran_ordered else "C")
        return array.astype(dtype.newbyteorder("="))


def _check_layout(name: str, shape: tuple[int, ...], dtype: np.dtype, byte_count: int) -> None:
    """Refuse a declared `shape` and `dtype` that do not describe exactly `byte_count` bytes of numbers."""
    if dtype.hasobject:
        raise ValueError(f"the array {name!r} has the dtype {dtype}, but object arrays are never loaded")
    if dtype.kind not in "biufc" or dtype.newbyteorder("=") not in STORED_DTYPES:
        raise ValueError(f"the array {name!r} has the dtype {dtype}, which a model file cannot hold")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != byte_count:
        raise ValueError(f"the array {name!r} declares the shape {shape} and dtype {dtype}, but has {byte_count} bytes")
    if not byte_count and max(shape) > MAX_EMPTY_AXIS_LENGTH:
        raise ValueError(f"the empty array {name!r} has the shape {shape}, beyond the limit {MAX_EMPTY_AXIS_LENGTH:,}")
