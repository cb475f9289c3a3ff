"""Notice when a lookup has moved between production and a development lake. It has no cursor to tell."""

from collections.abc import Sequence
from urllib.parse import quote

from dagster_lake.model.commit import Records
from dagster_lake.model.format import TableState
from dagster_lake.table.incremental.pinned_source import Source
from dagster_lake.table.metadata.partition_scope import Scope, for_each


def lookup_places(lookups: Sequence[Source], scope: Scope | None) -> Records:
    """1 for production."""
    places = {
        f"lookup/{quote(each.name, safe='')}": int(each.handle.store.is_read_only)
        for each in lookups
        if each.can_move
    }
    return for_each(places, scope)


def why_to_rebuild(base: TableState | None, lookups: Sequence[Source], scope: Scope | None) -> str | None:
    stored = base.records if base else {}
    for each in lookups:
        if any(stored.get(name, place) != place for name, place in lookup_places([each], scope).items()):
            return f"The input {each.name!r} now comes from {each.origin}."
    return None
