"""Turn a landed text file into UTF-8."""

import codecs
import re
from pathlib import Path

import chardet

from dagster_lake.ingest.fetching import CHUNK_BYTES
from dagster_lake.ingest.settings import BadFileError

_SAMPLE_BYTES = 2**16
_WESTERN = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_OTHER_SCRIPT = re.compile(
    rb"[\x80-\xff]{4,}|(?<![A-Za-z\x80-\xff])[\xa8\xb8\xc0-\xff]{2,}(?![A-Za-z\x80-\xff])"
)
_UTF_8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_LEAST_CONFIDENCE = 0.15
_NAME_IT = "Save it as UTF-8, or name its `encoding`."


def as_utf8(path: Path, encoding: str | None) -> tuple[Path, str]:
    """With no byte-order mark, and every line ended by a line feed, within quotes too. Then its encoding."""
    encoding, text = encoding or _encoding_of(path), path.with_name("text")
    try:
        with path.open(encoding=encoding) as source, text.open("w", encoding="utf-8", newline="") as file:
            file.write(last := source.read(_SAMPLE_BYTES).removeprefix("\ufeff"))
            while chunk := source.read(CHUNK_BYTES):
                file.write(last := chunk)
            file.write("" if last.endswith("\n") else "\n")
    except UnicodeError as error:
        with path.open(encoding=encoding, errors="replace") as source:
            line = next((number for number, each in enumerate(source, 1) if "\ufffd" in each), None)
        raise BadFileError(f"it has bytes that are not {encoding}. {_NAME_IT}", line) from error
    return text, encoding


def _encoding_of(path: Path) -> str:
    """Every detector takes some short Western words for another code page, so those have no rivals."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        while sample and sample.isascii() and sample.count(0) * 4 <= len(sample):
            sample = file.read(_SAMPLE_BYTES)
        if not sample:
            return "utf-8"
        sample += b"" if b"\0" in sample else file.readline(_SAMPLE_BYTES)
    high_bytes = len(re.findall(rb"[\x80-\xff]", sample))
    is_western = 2 * sum(map(len, _OTHER_SCRIPT.findall(sample))) <= high_bytes
    found = chardet.detect(sample, include_encodings=_WESTERN if is_western else None)
    encoding = codecs.lookup(found["encoding"] or "utf-8").name
    if encoding.startswith("utf"):
        return encoding
    if 2 * sum(map(len, _UTF_8_CHARACTER.findall(sample))) > high_bytes:
        return "utf-8"  # It is damaged, which decoding tells with its line.
    if not is_western and encoding != "cp1252" and found["confidence"] < _LEAST_CONFIDENCE:
        raise BadFileError(
            f"its encoding may be {encoding}, but there is too little text to tell. {_NAME_IT}"
        )
    return encoding
