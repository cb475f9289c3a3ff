"""The formats by name, and the format of a folder."""

from collections.abc import Callable

from dagster_lake.formats.delta.format import DeltaFormat
from dagster_lake.model.errors import InputError
from dagster_lake.model.format import TableFormat
from dagster_lake.model.schema import listed
from dagster_lake.storage.store import Store

DEFAULT_FORMAT = DeltaFormat.name

_FORMATS = {DeltaFormat.name: DeltaFormat}


def format_named(name: str) -> Callable[[Store], TableFormat]:
    if name not in _FORMATS:
        raise InputError(f"there is no format {name!r}. Choose from {listed(_FORMATS)}.")
    return _FORMATS[name]


def format_icon(name: str) -> str:
    format_named(name)
    return _FORMATS[name].icon


def detect_format(store: Store) -> TableFormat | None:
    candidates = (kind(store) for kind in _FORMATS.values())
    return next((candidate for candidate in candidates if candidate.exists()), None)
