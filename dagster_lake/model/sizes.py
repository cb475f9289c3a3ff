"""Sizes in bytes, as table properties and settings spell them."""

import re
from math import ceil

from dagster_lake.model.errors import InputError


def byte_size(text: str | None) -> int | None:
    return parsed_size(text, "a property gives the file size") if text else None


def parsed_size(text: str, subject: str) -> int:
    pattern = r"([1-9]\d*|\d+\.\d+(?= ?[kmgt])) ?(?:([kmgt])i?)?b?"
    if not (found := re.fullmatch(pattern, text.strip().lower())) or not float(found[1]):
        raise InputError(f"{subject} {text!r}. Set it to a number of bytes, KiB, MiB, GiB or TiB.")
    return ceil(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
