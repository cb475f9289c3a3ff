"""Column names as users give them: one, or a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from pydantic import BeforeValidator

Names = Annotated[
    str | Sequence[str] | None,
    BeforeValidator(
        lambda names: (
            names_of(names) if isinstance(names, Iterable) and not isinstance(names, Mapping) else names
        )
    ),
]


def names_of(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)
