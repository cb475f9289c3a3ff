"""Keep credentials out of errors."""

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

_SECRET_NAME = re.compile(
    r"secret|password|token|credential|key|connection_string|authorization", re.IGNORECASE
)
_CLOUD_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC|PYICEBERG)_")
_SIGNATURE = re.compile(r"(?i)\b(sig|signature|token|accountkey)=[^&;\s'\"]+")
_SHORTEST = 5
"""Below it are words such as "anon", which would garble the text."""


def redacted(error: BaseException, settings: Mapping[str, Any]) -> tuple[str, BaseException | None]:
    """The error in words, and the error itself unless chaining it would print a secret."""
    environment = {name: value for name, value in os.environ.items() if _CLOUD_VARIABLE.match(name)}
    given = _secrets({**environment, **settings})
    spellings = (form for each in given for form in (each.strip(), repr(each)[1:-1], quote(each, safe="")))
    secrets = {each for each in spellings if len(each) >= _SHORTEST}

    def hidden(text: str) -> str:
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return _SIGNATURE.sub(r"\1=***", text)

    printed = "".join(traceback.format_exception(error, limit=0))
    words = " ".join(hidden(f"{type(error).__name__}: {error}").split())[:400]
    return words, error if hidden(printed) == printed else None


def _secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str):
            if _SECRET_NAME.search(name):
                yield value
            pairs = re.findall(r'"([^"]+)"\s*:\s*"([^"]+)"', value) + re.findall(r"(\w+)=([^;&]+)", value)
            yield from (inner for key, inner in pairs if _SECRET_NAME.search(key))
            if re.match(r"[\w+]+://[^/\[]*@", value) and (password := urlsplit(value).password):
                yield password
