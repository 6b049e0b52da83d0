"""Atomic saving and validated loading of model files."""

import json
import os
import stat
import sys
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .archive import ArchiveReader
from .codec import decode_value, encode_value
from .schema import FORMAT, VERSION, migrate_model

ZIP_SIGNATURE = b"PK\x03\x04"

MAX_HEADER_BYTES = 1 << 24
"""The limit on the JSON header, whose parsed form takes tens of times its size. It allows some 500,000 labels."""

NPY_PREAMBLE_BYTES = 128


class _UnsupportedFileError(ValueError):
    """The file is intact, but belongs to another program or to a newer version."""


def _check_target(target: Path, path: object) -> None:
    """Refuse a target that a rename would replace, although an ordinary write would not."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the directory {target.parent} does not exist")
    if not target.exists():
        return
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a directory")
    if not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the file is read-only")


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode of `source`, and its group and owner as far as this process may set them."""
    status = source.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
        with suppress(OSError):
            os.chown(destination, status.st_uid, -1)
    destination.chmod(stat.S_IMODE(status.st_mode))


def _sync_directory(directory: Path) -> None:
    """Flush a rename to disk where that is possible: not on Windows, nor in a directory without read permission."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _open_atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the `with` block succeeds."""
    target = Path(path).resolve()
    _check_target(target, path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                _copy_permissions(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` atomically: a failure leaves an existing file as it was."""
    arrays: dict[str, Any] = {}
    header = json.dumps({"format": FORMAT, "version": VERSION, "model": encode_value(model, arrays)}).encode()
    if len(header) + NPY_PREAMBLE_BYTES > MAX_HEADER_BYTES:
        raise ValueError(f"the model's header has {len(header):,} bytes, but the limit is {MAX_HEADER_BYTES:,}")
    with _open_atomic_file(path) as file:
        np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)


def _read_header(reader: ArchiveReader, path: object) -> dict[str, Any]:
    byte_count = reader.get_member_size("header")
    if byte_count is not None and byte_count > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {byte_count:,} bytes, but the limit is {MAX_HEADER_BYTES:,}")
    text = b"" if byte_count is None else reader.read_array("header").tobytes()
    header: dict[str, Any] = json.loads(text) if text.startswith(b"{") else {}
    if header.get("format") != FORMAT:
        raise _UnsupportedFileError(f"{path} is an archive, but not an rkspaces model file")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}, but must be a positive integer")
    if version > VERSION:
        raise _UnsupportedFileError(
            f"{path} is in format {version}, newer than the format {VERSION} that this version reads; upgrade rkspaces"
        )
    return header


def _read_model(file: BinaryIO, path: object, expected_class: type) -> Any:
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        reader = ArchiveReader(archive, file_size)
        header = _read_header(reader, path)
        model = decode_value(migrate_model(header["model"], header["version"]), reader.read_array)
    if expected_class not in type(model).__mro__:
        raise ValueError("it holds no function")
    model.check_fields()
    return model


def load_model(path: str | os.PathLike[str], expected_class: type) -> Any:
    """Return the model in a file, which must be an instance of `expected_class` and pass its `check_fields` method."""
    with open(path, "rb") as file:
        if not ZIP_SIGNATURE.startswith(file.read(len(ZIP_SIGNATURE))):
            raise ValueError(f"{path} is not an rkspaces model file")
        try:
            return _read_model(file, path, expected_class)
        except _UnsupportedFileError as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # parsers and constructors raise many classes of error for malformed content
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
