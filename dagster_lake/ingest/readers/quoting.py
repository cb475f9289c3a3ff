"""Check a CSV file's quotes, since Arrow takes a stray one for text, or lets it swallow rows."""

import mmap
import re
from pathlib import Path
from typing import Literal

from dagster_lake.ingest.settings import BadFileError

Quotes = Literal["none", "doubled", "backslashes"]

_DOUBLED, _ESCAPED = r'"[^"]*+(?:""[^"]*+)*+"', r'"[^"\\]*+(?:\\["\\][^"\\]*+)*+"'
_ESCAPE = re.compile(rb'\\(?:(")|(\\))')


def with_plain_quotes(path: Path, delimiter: str, start: int) -> tuple[Path, Quotes]:
    """From the byte `start` on, with quoted cells as RFC 4180 has them. Then how the file had them."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        if text.find(b'"', start) < 0:
            return path, "none"
        edge, spaces, reached = f"{re.escape(delimiter)}\n", "" if delimiter == " " else " *+", []
        is_tight = not spaces or text.find(b' "', start) < 0
        is_tight = is_tight or not re.compile(f'[{edge}] ++"'.encode()).search(text, start - 1)
        for quoted in (_DOUBLED, _ESCAPED):
            cell = f"(?<![^{edge}]){spaces}({quoted}){spaces}(?=[{edge}])"
            # The first runs from quote to quote, and is far faster than going cell by cell.
            other = f'[^"]++|(?<=[^{edge}])"' if is_tight else f'(?<![^{edge}])(?! *+")[^{edge}]++|[{edge}]'
            found = re.compile(f"(?:{cell}|{other})*+".replace(f"({quoted})", quoted).encode()).match(
                text, start
            )
            assert found is not None
            if found.end() == len(text):
                break
            reached.append(found.end())
        else:
            raise BadFileError(
                'a quote is not closed where it should be. Close it, and write a quote inside a cell as "".',
                text[: reached[0]].count(b"\n") + 1,
            )
        is_escaped = quoted == _ESCAPED
        if is_escaped or not is_tight:
            with (path := path.with_name("tight")).open("wb") as tight:
                tight.write(text[:start])
                for found in re.compile(cell.encode()).finditer(text, start):
                    plain = _ESCAPE.sub(rb"\1\1\2", found[1]) if is_escaped else found[1]
                    tight.writelines([text[start : found.start()], plain])
                    start = found.end()
                tight.write(text[start:])
        return path, "backslashes" if is_escaped else "doubled"
