"""Sizes in bytes, as table properties and settings spell them."""

import re

from dagster_lake.model.errors import InputError


def byte_size(text: str | None) -> int | None:
    return parsed_size(text, "a property gives the file size") if text else None


def parsed_size(text: str, subject: str) -> int:
    if not (found := re.fullmatch(r"([1-9]\d*) ?([kmgt]?)(?:i?b)?", text.strip().lower())):
        raise InputError(f"{subject} {text!r}. Set it to a whole number of bytes, KiB, MiB, GiB or TiB.")
    return int(found[1]) * 1024 ** ["", "k", "m", "g", "t"].index(found[2])
