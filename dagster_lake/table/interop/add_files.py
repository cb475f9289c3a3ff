"""Make a table list the data files of another, without reading or copying a row."""

from collections.abc import Sequence

import polars as pl
import pyarrow as pa

from dagster_lake.model.capabilities import SupportsAddFiles
from dagster_lake.model.commit import FileChanges, NewFile, Operation
from dagster_lake.model.errors import TableExistsError, UnsupportedError
from dagster_lake.model.file_slice import FileSlice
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
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.model.types import shape
from dagster_lake.storage.parallel import ordered_map
from dagster_lake.storage.parquet_footer import Footer, extent_columns, read_footer
from dagster_lake.table.interop.compatibility import check_readable
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.spec import TableSpec, check_types_are_known
from dagster_lake.table.transaction.attempt import Attempt, Write


class AddFiles(Write):
    """Each attempt compares the two lists of files, so it corrects whatever came before."""

    adds_foreign_files = True

    def __init__(self, target: TableHandle, source: TableHandle, state: TableState) -> None:
        self._target, self._source, self._state = target, source, state
        self._slices = by_url(source, state)
        self._constants = {each: each.file_constants() for each in self._slices.values()}
        table = state.metadata
        self._partition_by = tuple(
            name
            for name in table.partition_by
            if name in table.schema.names
            and all(identity(table.schema.field(name)) in each for each in self._constants.values())
        )
        self._base: TableState | None = None
        self._gone: list[FileSlice] = []
        self._held: dict[str, FileSlice] = {}
        self._footers: dict[str, Footer] = {}
        """Of the files that the target lacks, or that must be checked again."""

    def prepare(self, base: TableState | None) -> None:
        self._base, listed = base, by_url(self._target, base) if base else {}
        may_stay = base is not None and self._may_keep_files(base)
        self._held = {url: each for url, each in listed.items() if may_stay and url in self._slices}
        self._gone = [each for url, each in listed.items() if url not in self._held]
        self.replaces_rows = not self._held
        store, known = self._source.store, self._footers
        is_checked = self._has_same_columns()
        fresh = [url for url in self._slices if url not in self._held or not is_checked]
        footers = ordered_map(
            lambda url: known.get(url) or read_footer(store, url), fresh, store.io_concurrency
        )
        self._footers = dict(zip(fresh, footers, strict=True))

    def initial_metadata(self, spec: TableSpec) -> TableMetadata:
        return spec.over(self._for_added_files(None), replaces_rows=True)

    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        return self._for_added_files(existing)

    def file_changes(self, attempt: Attempt) -> FileChanges:
        files = [(self._slices[url], footer) for url, footer in self._footers.items()]
        check_readable(files, self._state.metadata.schema, attempt.context, self._target.format.name)
        changes = FileChanges(
            Operation.MERGE,
            added=self._described(attempt),
            removed=list(self._gone),
        )
        changes.inserted = sum(file.rows - len(file.dead) for file in changes.added)
        changes.deleted = sum(each.row_count() - each.dead_rows for each in changes.removed)
        pairs = [(own, self._slices[url]) for url, own in self._held.items() if self._may_differ(url)]
        masks = ordered_map(
            lambda pair: [each.dead_positions() for each in pair], pairs, attempt.store.io_concurrency
        )
        for (own, _), (before, after) in zip(pairs, masks, strict=True):
            if before != after:
                changes.masked.append((own, after))
                changes.inserted += len(before - after)
                changes.deleted += len(after - before)
        if not (changes.removed or changes.masked or any(file.dead for file in changes.added)):
            changes.operation = Operation.APPEND
        return changes

    def _may_keep_files(self, base: TableState) -> bool:
        """If not, all are listed anew."""
        return base.metadata.partition_by in ((), self._partition_by)

    def _has_same_columns(self) -> bool:
        """Whether the source's schema is the one under which the target's files were checked."""
        return False

    def _may_differ(self, url: str) -> bool:
        return bool(self._held[url].mask_id or self._slices[url].mask_id)

    def _properties(self, existing: TableMetadata | None) -> dict[str, str]:
        return dict(existing.properties) if existing else {}

    def _for_added_files(self, existing: TableMetadata | None) -> TableMetadata:
        source = self._state.metadata
        check_types_are_known(source.schema)
        for path, field in walk(source.schema):
            if annotation(field, DEFAULT):
                raise UnsupportedError(
                    f"the column {'.'.join(path)!r} has a default, which its files lack. Copy the rows."
                )
        # The files that stay were listed under the partitioning that it has.
        partition_by = existing.partition_by if existing and not self.replaces_rows else self._partition_by
        has_masks = source.merge_on_read or any(each.mask_id for each in self._slices.values())
        wanted = TableMetadata(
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
        return format.for_added_files(self._base, wanted, hidden, keeps_files=not self.replaces_rows)

    def _described(self, attempt: Attempt) -> list[NewFile]:
        store, source, context = self._source.store, self._state.metadata.schema, attempt.context
        slices = {url: each for url, each in self._slices.items() if url not in self._held}
        footers = [self._footers[url] for url in slices]
        filed = [field for field in source if field.name not in context.metadata.partition_by]
        statistics = _statistics(footers, filed).iter_slices(1)
        masks = ordered_map(lambda each: each.dead_positions(), slices.values(), store.io_concurrency)
        keys = {each.meta.root_names()[0]: key for key, each in context.partition_values.items()}
        return [
            NewFile(
                attempt.store.inside(url) or url,
                each.size,
                footer.rows,
                {key: self._constants[each][identity(source.field(name))] for name, key in keys.items()},
                row,
                dead,
            )
            for (url, each), footer, row, dead in zip(slices.items(), footers, statistics, masks, strict=True)
        ]


class Conversion(AddFiles):
    def updated_metadata(self, existing: TableMetadata) -> TableMetadata:
        raise TableExistsError("another writer has just made it a table. Use `open_table`.")


def by_url(table: TableHandle, state: TableState) -> dict[str, FileSlice]:
    return {table.store.url_of(each.path): each for each in state.slices()}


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
