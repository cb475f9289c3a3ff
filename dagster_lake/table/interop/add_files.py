"""Make a table list the data files of another, without reading or copying a row."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.model.capabilities import SupportsAddFiles
from dagster_lake.model.commit import Edit, NewFile, Operation
from dagster_lake.model.errors import TableExistsError, UnsupportedError
from dagster_lake.model.file_slice import Slice
from dagster_lake.model.format import TableState
from dagster_lake.model.reshape import by_stored_field
from dagster_lake.model.schema import (
    DEFAULT,
    FORMER_NAMES,
    NATIVE,
    annotation,
    identity,
    map_fields,
    stored_name,
    walk,
)
from dagster_lake.model.statistics import statistic
from dagster_lake.model.table_metadata import Definition
from dagster_lake.model.types import shape
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_footer import Footer, extent_columns, read_footer
from dagster_lake.table.interop.compatibility import check_readable
from dagster_lake.table.metadata.handle import Access
from dagster_lake.table.metadata.spec import Declaration
from dagster_lake.table.transaction.commit import Attempt, Write


class Adoption(Write):
    """Each attempt compares the two lists of files, so it mends whatever came before."""

    adopts_files = True

    def __init__(self, target: Access, source: Access, state: TableState) -> None:
        self._target, self._source, self._state = target, source, state
        self._slices = by_url(source, state)
        self._constants = {piece: piece.file_constants() for piece in self._slices.values()}
        table = state.definition
        self._partition_by = tuple(
            name
            for name in table.partition_by
            if name in table.schema.names
            and all(identity(table.schema.field(name)) in each for each in self._constants.values())
        )
        self._base: TableState | None = None
        self._gone: list[Slice] = []
        self._held: dict[str, Slice] = {}
        self._footers: dict[str, Footer] = {}
        """Of the files that the target lacks, or that must be checked again."""

    def prepare(self, base: TableState | None) -> None:
        self._base, listed = base, by_url(self._target, base) if base else {}
        may_stay = base is not None and self._may_keep_files(base)
        self._held = {url: piece for url, piece in listed.items() if may_stay and url in self._slices}
        self._gone = [piece for url, piece in listed.items() if url not in self._held]
        self.replaces_rows = not self._held
        store, known = self._source.store, self._footers
        is_checked = self._has_same_columns()
        fresh = [url for url in self._slices if url not in self._held or not is_checked]
        footers = ordered_map(lambda url: known.get(url) or read_footer(store, url), fresh, store.lanes)
        self._footers = dict(zip(fresh, footers, strict=True))

    def first_definition(self, declaration: Declaration) -> Definition:
        return declaration.over(self._adopted(None), replaces_rows=True)

    def definition(self, existing: Definition) -> Definition:
        return self._adopted(existing)

    def edit(self, attempt: Attempt) -> Edit:
        files = [(self._slices[url], footer) for url, footer in self._footers.items()]
        check_readable(files, self._state.definition.schema, attempt.layout, self._target.format.name)
        edit = Edit(
            Operation.MERGE,
            added=self._described(attempt),
            removed=list(self._gone),
        )
        edit.inserted = sum(file.rows - len(file.dead) for file in edit.added)
        edit.deleted = sum(piece.row_count() - piece.dead_rows for piece in edit.removed)
        pairs = [(own, self._slices[url]) for url, own in self._held.items() if self._may_differ(url)]
        masks = ordered_map(lambda pair: [each.dead_positions() for each in pair], pairs, attempt.store.lanes)
        for (own, _), (before, after) in zip(pairs, masks, strict=True):
            if before != after:
                edit.masked.append((own, after))
                edit.inserted += len(before - after)
                edit.deleted += len(after - before)
        if not (edit.removed or edit.masked or any(file.dead for file in edit.added)):
            edit.operation = Operation.APPEND
        return edit

    def _may_keep_files(self, base: TableState) -> bool:
        """If not, all are listed anew."""
        return base.definition.partition_by in ((), self._partition_by)

    def _has_same_columns(self) -> bool:
        """Whether the source's schema is the one under which the target's files were checked."""
        return False

    def _may_differ(self, url: str) -> bool:
        return bool(self._held[url].mask_id or self._slices[url].mask_id)

    def _properties(self, existing: Definition | None) -> dict[str, str]:
        return dict(existing.properties) if existing else {}

    def _adopted(self, existing: Definition | None) -> Definition:
        source = self._state.definition
        for path, field in walk(source.schema):
            if annotation(field, DEFAULT):
                raise UnsupportedError(
                    f"the column {'.'.join(path)!r} has a default, which its files lack. Copy the rows."
                )
        # The files that stay were listed under the partitioning that it has.
        partition_by = existing.partition_by if existing and not self.replaces_rows else self._partition_by
        has_masks = source.merge_on_read or any(piece.mask_id for piece in self._slices.values())
        wanted = Definition(
            pa.schema(map_fields(source.schema, _bare)),
            partition_by,
            source.primary_key,
            merge_on_read=has_masks or bool(existing and existing.merge_on_read),
            properties=self._properties(existing),
        )
        filed = {name for footer in self._footers.values() for name in footer.schema.names}
        hidden = sorted(filed - set(map(stored_name, source.schema)))
        if not isinstance(format := self._target.format, SupportsAddFiles):
            raise UnsupportedError(
                f"a {format.name} table cannot list files that it did not write. Choose delta or iceberg."
            )
        return format.adopted(self._base, wanted, hidden, keeps_files=not self.replaces_rows)

    def _described(self, attempt: Attempt) -> list[NewFile]:
        store, source, layout = self._source.store, self._state.definition.schema, attempt.layout
        slices = {url: piece for url, piece in self._slices.items() if url not in self._held}
        footers = [self._footers[url] for url in slices]
        filed = [field for field in source if field.name not in layout.definition.partition_by]
        statistics = _statistics(footers, filed).iter_slices(1)
        masks = ordered_map(lambda piece: piece.dead_positions(), slices.values(), store.lanes)
        keys = {each.meta.root_names()[0]: key for key, each in layout.partition_values.items()}
        return [
            NewFile(
                attempt.store.inside(url) or url,
                piece.size,
                footer.rows,
                {key: self._constants[piece][identity(source.field(name))] for name, key in keys.items()},
                row,
                dead,
            )
            for (url, piece), footer, row, dead in zip(
                slices.items(), footers, statistics, masks, strict=True
            )
        ]


class Conversion(Adoption):
    def definition(self, existing: Definition) -> Definition:
        raise TableExistsError("another writer has just made it a table. Use `open_table`.")


def by_url(table: Access, state: TableState) -> dict[str, Slice]:
    return {table.store.url_of(piece.path): piece for piece in state.slices()}


def _bare(field: pa.Field) -> pa.Field:
    """Rules and comments stay with the source, which has enforced them."""
    kept = {key: value for key, value in (field.metadata or {}).items() if key not in (NATIVE, FORMER_NAMES)}
    return pa.field(field.name, field.type, metadata=kept)


def _statistics(footers: Sequence[Footer], fields: Sequence[pa.Field]) -> pl.DataFrame:
    found = [pl.Series("len", [footer.rows for footer in footers])]
    stored = [list(footer.schema) for footer in footers]
    for field in fields:
        if shape(field.type) == "leaf":
            extents = [
                None if (at := by_stored_field(field, own)) is None else footer.extents.get(own[at].name)
                for footer, own in zip(footers, stored, strict=True)
            ]
            if any(extents):
                low, high, nulls = extent_columns(extents, field.type)
                found += [
                    low.alias(statistic("min", (field.name,))),
                    high.alias(statistic("max", (field.name,))),
                    nulls.alias(statistic("nulls", (field.name,))),
                ]
    return pl.DataFrame(found)
