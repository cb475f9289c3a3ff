"""A column that has held no value was stored as text. Its first value gives it its real type."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from itertools import chain

import polars as pl

from dagster_lake.model.digest import digest
from dagster_lake.model.format import TableState
from dagster_lake.model.schema import FieldPath, column, polars_schema
from dagster_lake.table.frames.source import Rows
from dagster_lake.table.scan.scan import has_rows, scan_state

_UNTYPED = "untyped/"
"""A record for each place that is text only for want of a value. Declared text has none, even while blank."""
_ITEMS = ""
"""In a path, the step into a list."""


class BlankColumns:
    def __init__(self, table: str, state: TableState | None) -> None:
        self._table, self._state, self._records = table, state, state.records if state else {}
        self._stored = places(polars_schema(state.metadata.schema)) if state else {}
        self._is_blank = cache(self._has_no_value)

    def is_untyped(self, *path: str) -> bool:
        return self._stored.get(path) == pl.String and _record(path) in self._records

    def with_first_types(self, name: str, stored: pl.DataType, given: pl.DataType) -> pl.DataType:
        """Objects and lists cannot be stored as text, so they need no record to take a blank place."""
        return _retyped(
            stored,
            given,
            (name,),
            lambda path, own: (own.is_nested() or self.is_untyped(*path)) and self._is_blank(path),
        )

    def records(
        self, schema: Mapping[str, pl.DataType], typed: Collection[FieldPath]
    ) -> dict[str, int | None]:
        """For a commit of that schema, in which these places were given a value or a type."""
        texts = (path for path, dtype in places(schema).items() if dtype == pl.String and path not in typed)
        before = dict.fromkeys(name for name in self._records if name.startswith(_UNTYPED))
        return before | {
            _record(each): 1 for each in texts if each not in self._stored or self.is_untyped(*each)
        }

    def retyped(self, schema: Mapping[str, pl.DataType]) -> list[str]:
        """The columns that get their types in that schema. None do if it changes a place that has values."""
        new = places(schema)
        changed = [path for path, own in self._stored.items() if not _is_alike(own, new.get(path))]
        is_safe = all(self._stored[path] == pl.String and self._is_blank(path) for path in changed)
        return list(dict.fromkeys(path[0] for path in changed)) if is_safe else []

    def _has_no_value(self, path: FieldPath) -> bool:
        def has_value(value: pl.Expr, steps: FieldPath) -> pl.Expr:
            if not steps:
                return value.is_not_null()
            if steps[0] == _ITEMS:
                return value.list.eval(has_value(pl.element(), steps[1:])).list.any()
            return has_value(value.struct.field(steps[0]), steps[1:])

        return self._state is not None and not has_rows(
            scan_state(self._table, self._state).filter(has_value(column(path[0]), path[1:]))
        )


def places(dtypes: Mapping[str, pl.DataType], parent: FieldPath = ()) -> dict[FieldPath, pl.DataType]:
    """Where plain values of some type can stand, at any depth."""
    found: dict[FieldPath, pl.DataType] = {}
    for name, dtype in dtypes.items():
        if isinstance(dtype, pl.Struct):
            found |= places(pl.Schema(dtype.to_schema()), (*parent, name))
        elif isinstance(dtype, pl.List):
            found |= places(pl.Schema({_ITEMS: dtype.inner}), (*parent, name))
        elif dtype != pl.Null:
            found[*parent, name] = dtype
    return found


def _is_alike(stored: pl.DataType, new: pl.DataType | None) -> bool:
    """A format may store a declared integer as a wider one."""
    return stored == new or (new is not None and stored.is_integer() and new.is_integer())


def _record(path: FieldPath) -> str:
    return f"{_UNTYPED}{digest(chr(0).join(path))}"


def clashes(value: pl.Expr, stored: pl.DataType, given: pl.DataType) -> Iterator[pl.Expr]:
    """For each place where the types have values of kinds that do not mix, whether `value` has any there."""
    if isinstance(stored, pl.Struct) and isinstance(given, pl.Struct):
        fields = pl.Schema(given.to_schema())
        for name, own in pl.Schema(stored.to_schema()).items():
            yield from clashes(value.struct.field(name), own, fields.get(name, own))
    elif isinstance(stored, pl.List) and isinstance(given, pl.List):
        for each in clashes(pl.element(), stored.inner, given.inner):  # type: ignore[arg-type]
            yield value.list.eval(each).list.any()
    elif pl.Null not in (stored, given) and (
        _kind(stored) != _kind(given)
        or (pl.Boolean in (stored, given) and (stored.is_numeric() or given.is_numeric()))
    ):
        yield value.is_not_null()


def _kind(dtype: pl.DataType) -> str:
    return "list" if dtype in (pl.List, pl.Array) else "object" if dtype.is_nested() else "plain"


def _retyped(
    stored: pl.DataType,
    given: pl.DataType,
    path: FieldPath = (),
    is_free: Callable[[FieldPath, pl.DataType], bool] = lambda *_: True,
) -> pl.DataType:
    """With the types of `given` in those places of text that are free for them."""
    if isinstance(stored, pl.Struct) and isinstance(given, pl.Struct):
        fields, own = pl.Schema(given.to_schema()), pl.Schema(stored.to_schema())
        return pl.Struct(
            {n: _retyped(each, fields.get(n, each), (*path, n), is_free) for n, each in own.items()}
        )
    if isinstance(stored, pl.List) and isinstance(given, pl.List):
        return pl.List(_retyped(stored.inner, given.inner, (*path, _ITEMS), is_free))  # type: ignore[arg-type]
    return (
        given
        if stored == pl.String and given not in (pl.String, pl.Null) and is_free(path, given)
        else stored
    )


def after_stored_rows(table: str, state: TableState, new: Rows) -> Rows:
    """All rows, under the schema of the new ones. No format changes such a type in place."""
    dtypes = polars_schema(new.schema)

    def converted(rows: pl.DataFrame) -> pl.DataFrame:
        kept = (_emptied(column(name), own, dtypes[name]).alias(name) for name, own in rows.schema.items())
        return pl.concat([pl.DataFrame(schema=dtypes), rows.select(kept)], how="diagonal_relaxed")

    return Rows(new.schema, chain(map(converted, scan_state(table, state).collect_batches()), new.batches))


def _emptied(value: pl.Expr, stored: pl.DataType, wanted: pl.DataType) -> pl.Expr:
    if _retyped(stored, wanted) == stored:
        return value
    if isinstance(stored, pl.Struct) and isinstance(wanted, pl.Struct):
        fields = pl.Schema(wanted.to_schema())
        return value.struct.with_fields(
            _emptied(pl.field(name), own, fields[name]).alias(name)
            for name, own in pl.Schema(stored.to_schema()).items()
        )
    if isinstance(stored, pl.List) and isinstance(wanted, pl.List):
        return value.list.eval(_emptied(pl.element(), stored.inner, wanted.inner))  # type: ignore[arg-type]
    return pl.when(value.is_not_null()).then(pl.lit(None, wanted))
