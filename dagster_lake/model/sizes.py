"""Sizes in bytes, as table properties spell them."""

import re

from dagster_lake.model.errors import InputError


def byte_size(text: str | None) -> int | None:
    if not text:
        return None
    if not (found := re.fullmatch(r"([1-9]\d*) ?([kmg]?)(?:i?b)?", text.strip().lower())):
        raise InputError(f"a property gives the file size {text!r}. Set it to a number of bytes.")
    return int(found[1]) * 1024 ** ["", "k", "m", "g"].index(found[2])
