"""Bring a landed file to a local one: unpacked, and if it is text, as UTF-8."""

import codecs
import gzip
import hashlib
import re
import shutil
import zlib
from pathlib import Path

from charset_normalizer import from_bytes

from dagster_lake.ingest.settings import BadFileError
from dagster_lake.storage.store import Store

_CHUNK_BYTES = 8 * 2**20
_SAMPLE_BYTES = 2**16
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_NAME_IT = "Save it as UTF-8, or name its `encoding`."


def download(store: Store, path: str, size: int, to: Path | None) -> str:
    """Gives the digest of the content, which is all that is kept if there is no place `to`."""
    digest = hashlib.sha256()
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(chunk := store.read(path, start, min(size, start + _CHUNK_BYTES)))
        if to:
            with to.open("ab") as file:
                file.write(chunk)
    return digest.hexdigest()


def unpacked(path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(2) != b"\x1f\x8b":
            return path
    try:
        with gzip.open(path) as packed, (plain := path.with_name("unpacked")).open("wb") as file:
            shutil.copyfileobj(packed, file, _CHUNK_BYTES)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadFileError(f"its gzip stream is cut short or damaged ({error}). Send it again.") from error
    return plain


def as_utf8(path: Path, encoding: str | None) -> Path:
    """With no byte-order mark, and every line ended by a line feed, within quotes too."""
    encoding, text = encoding or _encoding_of(path), path.with_name("text")
    try:
        with path.open(encoding=encoding) as source, text.open("w", encoding="utf-8", newline="") as file:
            file.write(last := source.read(_SAMPLE_BYTES).removeprefix("\ufeff"))
            while chunk := source.read(_CHUNK_BYTES):
                file.write(last := chunk)
            file.write("" if last.endswith("\n") else "\n")
    except UnicodeError as error:
        with path.open(encoding=encoding, errors="replace") as source:
            line = next((number for number, each in enumerate(source, 1) if "\ufffd" in each), None)
        raise BadFileError(f"it has bytes that are not {encoding}. {_NAME_IT}", line) from error
    return text


def _encoding_of(path: Path) -> str:
    """By the first bytes that are not plain ASCII. Code pages cannot be told apart, so one is assumed."""
    with path.open("rb") as file:
        head = sample = file.read(_SAMPLE_BYTES)
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or head.count(0) * 4 > len(head)
        while not is_wide and sample and sample.isascii():
            sample = file.read(_SAMPLE_BYTES)
        sample += b"" if is_wide else file.readline(_SAMPLE_BYTES)
    if is_wide:
        if found := from_bytes(head, cp_isolation=_WIDE, threshold=1.0).best():
            return found.encoding
        raise BadFileError(f"it is not text, or is cut short. {_NAME_IT}")
    # A code page forms a UTF-8 character now and then. More of them than stray bytes mean damaged UTF-8.
    text = sample.decode(errors="surrogateescape")
    stray = len(re.findall("[\udc80-\udcff]", text))
    if stray <= len(re.findall("[^\x00-\x7f]", text)) - stray:
        return "utf-8"
    if re.search(rb"[\x80-\xff]{4}", sample):  # Western words have no such runs.
        raise BadFileError(f"it is neither UTF-8, UTF-16 nor Windows-1252. {_NAME_IT}")
    return "cp1252"
