"""Load the new files of a folder into a table, each exactly once."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl

from dagster_lake.ingest.batch import Batch, kind_of_file
from dagster_lake.ingest.blank_columns import BlankColumns, after_stored_rows
from dagster_lake.ingest.fetching import download
from dagster_lake.ingest.file_log import COLUMNS, landed_files, read_file_log, stored_file_log
from dagster_lake.ingest.settings import ReadSettings
from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import listed, polars_schema
from dagster_lake.storage.best_effort import warn
from dagster_lake.storage.store import Store
from dagster_lake.table.incremental.refresh import NoRows, Outcome
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.schema_merge import SchemaMode
from dagster_lake.table.state.following import lost
from dagster_lake.table.state.kinds import FILE_LOG
from dagster_lake.table.transaction.attempt import Attempt, Write
from dagster_lake.table.transaction.commit import CommitOptions
from dagster_lake.table.transaction.progress import ProgressMovedError, commit_with_progress
from dagster_lake.table.write.append import Append
from dagster_lake.table.write.expectations import ExpectationValidator

_MOST_FAULTS_TOLD = 10


class Ingestion:
    """Reads the new files as it is made. `commit` stores their rows together with their names."""

    def __init__(
        self, table: TableHandle, folder: Store, settings: ReadSettings, schema_mode: SchemaMode
    ) -> None:
        self._table, self._folder, self._schema_mode = table, folder, schema_mode
        self._head = head = table.recent()
        self._before, self._is_logged = read_file_log(table, head, settings.file_column)
        landed = landed_files(folder, settings.pattern)
        # A bucket has no folders, so there an emptied prefix cannot be told from a misspelt one.
        self.is_folder_missing = (
            landed.is_empty() and (folder.is_local or head is None) and not folder.has_folder()
        )
        touched, is_corrected = self._looked_at_again(landed), pl.col("is_changed") & pl.col("is_excluded")
        known = self._before.join(touched.filter(is_corrected), "path", "anti")
        is_known = landed["path"].is_in(known["path"].implode())
        is_readable = pl.Series([kind_of_file(path) is not None for path in landed["path"]], dtype=pl.Boolean)
        self.ignored: list[str] = landed.filter(~is_readable & ~is_known)["path"].to_list()

        is_young = landed["modified"] > datetime.now(UTC) - settings.min_age if settings.min_age else False
        self.waiting: list[str] = landed.filter(is_readable & ~is_known & is_young)["path"].to_list()

        blanks = BlankColumns(table.name, head)
        batch = Batch(settings, head and head.metadata.schema, may_grow=schema_mode == "merge", blanks=blanks)
        new = [
            (path, size, modified, batch.add(folder, path, size), False, False)
            for path, size, modified in landed.filter(
                is_readable & ~is_known, ~pl.col("path").is_in(self.waiting)
            ).iter_rows()
        ]
        # One that grew while it was read is still being written.
        unfinished = [path for path, size, *_ in new if (now := folder.entry(path)) and now.size != size]
        batch.drop(unfinished)
        self._rows = batch.rows()
        dtypes = polars_schema(self._rows.schema) if self._rows else None
        self._untyped = blanks.records(dtypes, batch.typed_places()) if dtypes else {}
        self._retyped = blanks.retyped(dtypes) if dtypes else []
        self.set_aside = {path: batch.bad[path].about(path) for path in sorted(batch.bad)}
        if self.set_aside and settings.on_bad_file == "fail":
            raise InputError(
                f"{' '.join([*self.set_aside.values()][:_MOST_FAULTS_TOLD])} Nothing was loaded from "
                f'{folder.uri}. To load the other files meanwhile, set on_bad_file="set_aside".'
            )
        good = [each for each in new if each[0] not in batch.bad and each[0] not in unfinished]
        good = good if self._rows else []
        self.loaded = [path for path, *_ in good]
        self.read_as = Counter(batch.read_as[path] for path in self.loaded)
        entries = pl.concat([touched.remove(is_corrected), pl.DataFrame(good, COLUMNS, orient="row")])
        self._after = pl.concat([self._before.join(entries, "path", "anti"), entries]).sort("path")
        present = self._after.join(landed, "path", "semi")
        self.changed: list[str] = present.filter("is_changed")["path"].sort().to_list()
        self.excluded: list[str] = present.filter("is_excluded")["path"].to_list()

    def commit(self, options: CommitOptions, validator: ExpectationValidator) -> Outcome | None:
        head = self._head
        if head is None and self._rows is None:
            return None
        number = head.records.get(FILE_LOG.record) if head else None
        if head and self._is_logged and self._rows is None and self._after.equals(self._before):
            return Outcome.unchanged(head, "No file is new.")

        def records(attempt: Attempt) -> dict[str, int | None]:
            if (attempt.base.records.get(FILE_LOG.record) if attempt.base else None) != number:
                theirs = stored_file_log(self._table, attempt.base) if attempt.base else None
                raise ProgressMovedError(
                    covers_ours=set(self.loaded)
                    <= set(() if theirs is None else theirs.remove("is_excluded")["path"])
                )
            if self._retyped and attempt.base and head and attempt.base.version != head.version:
                raise ProgressMovedError(covers_ours=False)
            if not self._is_logged and FILE_LOG.record in lost(attempt.state):
                warn("Its list of loaded files was lost, so any file that has no row left is loaded again.")
            attempt.state.put(self._after, FILE_LOG.record)
            return self._untyped

        write: Write = NoRows()
        if self._rows is not None:
            write = Append(rows := validator.checked(self._rows), self._schema_mode)
            if head and self._retyped:
                warn(
                    f"{listed(self._retyped)} got its type from its first values, "
                    "so all rows were written anew."
                )
                write = Append(
                    after_stored_rows(self._table.name, head, rows), "overwrite", replaces_rows=True
                )
        result = commit_with_progress(
            self._table, write, replace(options, records=records, refresh="incremental")
        )
        if result is None:
            return Outcome.unchanged(self._table.head(), "Another run loaded them.")
        if not self.loaded:
            return Outcome(result, "unchanged", "No file is new.")
        return Outcome(result, "incremental", "The rows of the new files were appended.")

    def _looked_at_again(self, landed: pl.DataFrame) -> pl.DataFrame:
        """The loaded files with another size or time. One that was only sent again has not changed."""
        both = landed.join(self._before, "path", suffix="_then")
        moved = both.filter(
            pl.any_horizontal(pl.col(n).ne_missing(pl.col(f"{n}_then")) for n in ("size", "modified"))
        )
        digests = [
            download(self._folder, path, size, None)
            for path, size in moved.select("path", "size").iter_rows()
        ]
        now = pl.lit(pl.Series(digests, dtype=pl.String))
        loaded = pl.col("digest").fill_null(now)
        return moved.select(
            "path", "size", "modified", digest=loaded, is_changed=loaded != now, is_excluded="is_excluded"
        )
