"""Bring a landed file to a local one, unpacked."""

import gzip
import hashlib
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from dagster_lake.ingest import limits
from dagster_lake.ingest.settings import BadFileError
from dagster_lake.storage.store import Store

CHUNK_BYTES = 8 * 2**20

_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"(\xb5": partial(pa.input_stream, compression="zstd"),
}
"""By their first bytes, since a transfer can pack or unpack a file and keep its name."""


def download(store: Store, path: str, size: int, to: Path | None) -> str:
    """Gives the digest of the content, which is all that is kept if there is no place `to`."""
    digest = hashlib.sha256()
    for start in range(0, size, CHUNK_BYTES):
        digest.update(chunk := store.read(path, start, min(size, start + CHUNK_BYTES)))
        if to:
            with to.open("ab") as file:
                file.write(chunk)
    return digest.hexdigest()


def unpacked(path: Path, name: str) -> Generator[tuple[Path, str], None, None]:
    """What it holds, each with the name that tells its kind. One takes the place of the one before."""
    with path.open("rb") as file:
        opener = _OPENERS.get(file.read(2))
    if name.lower().endswith(".zip"):
        with _unless_damaged(), zipfile.ZipFile(path) as archive:
            check_unpacked_size(sum(each.file_size for each in archive.infolist()), path)
            for member in filter(_is_visible, archive.infolist()):
                with archive.open(member) as stream:
                    yield _copied(stream, path), member.filename
    elif opener:
        with _unless_damaged(), opener(path) as stream:
            yield _copied(stream, path), name
    else:
        yield path, name


def check_unpacked_size(size: int, packed: Path) -> None:
    if size > (most := limits.most_unpacked(packed.stat().st_size)):
        raise BadFileError(f"it unpacks to more than its limit of {most:,} bytes. Send it unpacked.")


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$"))


def _is_visible(member: zipfile.ZipInfo) -> bool:
    parts = PurePosixPath(member.filename).parts
    return not member.is_dir() and not any(map(is_hidden, parts))


def _copied(stream: IO[bytes], packed: Path) -> Path:
    with (plain := packed.with_name("unpacked")).open("wb") as file:
        while chunk := stream.read(CHUNK_BYTES):
            check_unpacked_size(file.tell() + len(chunk), packed)
            file.write(chunk)
    return plain


@contextmanager
def _unless_damaged() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise BadFileError(
            f"it cannot be unpacked ({error}). Send a plain zip file with no password."
        ) from error
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise BadFileError(f"it is cut short or damaged ({error}). Send it again.") from error
