"""The new files of one run, as rows of one schema. They wait on disk, so a bad file gives no row."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.ingest.columns import ColumnReader, widest
from dagster_lake.ingest.delimited import UNNAMED, read_delimited
from dagster_lake.ingest.fetching import as_utf8, download, unpacked
from dagster_lake.ingest.json_lines import read_json_lines
from dagster_lake.ingest.parquet_files import read_parquet
from dagster_lake.ingest.parsed import Chunks
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import listed, map_fields, plain, polars_schema, walk
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import Rows, table_schema
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.schema_merge import fit_schema, way_out_of_other_columns
from dagster_lake.table.scan.reader import in_batches
from dagster_lake.table.transaction.constraints import typed

_Reader = Callable[[Path, ReadSettings, Collection[str]], Chunks]
_READERS: dict[str, _Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json_lines),
    ".parquet": read_parquet,
}


def reader_of(path: str) -> _Reader | None:
    return _READERS.get(Path(path.lower().removesuffix(".gz")).suffix)


@dataclass
class _File:
    columns: ColumnReader
    names_all_columns: bool
    """JSON leaves out a key that has no value."""
    rows: int = 0
    pages: list[int] = field(default_factory=list)


class Batch:
    def __init__(self, settings: ReadSettings, table: pa.Schema | None, *, may_grow: bool) -> None:
        self._settings, self._may_grow = settings, may_grow
        self._table = table and pa.schema(each for each in plain(table) if each.name != settings.file_column)
        declared = polars_schema(table_schema(settings.schema_overrides))
        self._known = {**polars_schema(self._table or pa.schema([])), **declared}
        self._files: dict[str, _File] = {}
        self._seen: dict[str, None] = {}
        self._read = SpillFile()
        self.bad: dict[str, BadFileError] = {}

    def add(self, store: Store, path: str, size: int) -> str:
        """Gives the digest of the file."""
        read = reader_of(path)
        assert read is not None
        file = _File(ColumnReader(self._settings, self._known), read is not read_json_lines)
        with TemporaryDirectory() as folder:
            (local := Path(folder, "landed")).touch()
            digest = download(store, path, size, local)
            with self._judging(path):
                local = unpacked(local)
                local = local if read is read_parquet else as_utf8(local, self._settings.encoding)
                for chunk in read(local, self._settings, [*self._known, *self._seen]):
                    file.columns.note(chunk)
                    file.rows += chunk.rows.height
                    file.pages.append(self._read.write(chunk.rows))
                if not file.pages:
                    raise BadFileError("it is empty, as after a failed export. Send it again, or remove it.")
                self._check_storable(file)
                self._files[path] = file
                self._seen |= dict.fromkeys(self._held(file))
        return digest

    def drop(self, paths: Collection[str]) -> None:
        for path in paths:
            self._files.pop(path, None)
            self.bad.pop(path, None)

    def rows(self) -> Rows | None:
        """Of the files that are not bad. None if there is no such file, or no row to make a table by."""
        wanted = self._wanted_columns()
        for path, file in list(self._files.items()) if wanted else ():
            with self._judging(path):
                self._check_columns(file, wanted or ())
        if self._table is None and not any(file.rows for file in self._files.values()):
            return None
        while self._files:
            schema, spill, count = self._schema(), SpillFile(), len(self._files)
            pages = {path: self._converted(path, schema, spill) for path in list(self._files)}
            # A bad file must have no say in the columns of the others.
            if len(self._files) == count or (self._files and self._schema() == schema):
                frames = (
                    spill.read(page).with_columns(pl.lit(path).alias(self._settings.file_column))
                    for path in self._files
                    for page in pages[path]
                )
                return Rows(
                    schema.append(pa.field(self._settings.file_column, pa.string())), in_batches(frames)
                )
        return None

    @contextmanager
    def _judging(self, path: str) -> Iterator[None]:
        try:
            yield
        except BadFileError as error:
            self.bad[path] = error
        except SchemaError as error:
            cause = error.message.replace("the frame", "the file").partition(". ")[0]
            self.bad[path] = BadFileError(f"{cause}. Correct the file, or change the table's columns to fit.")
        except PolarsError as error:
            cause = str(error).partition("\n")[0]
            self.bad[path] = BadFileError(f"a column mixes kinds of values ({cause}). Give it one kind.")
        if path in self.bad:
            self._files.pop(path, None)

    def _held(self, file: _File) -> list[str]:
        columns = file.columns
        return [name for name in columns.dtypes if not (name.startswith(UNNAMED) and columns.is_empty(name))]

    def _check_storable(self, file: _File) -> None:
        if (own := self._settings.file_column) in file.columns.dtypes:
            raise BadFileError(f"it has a column {own!r}, which is to hold its name. Set `file_column`.")
        for path, each in walk(table_schema(file.columns.dtypes)):
            if each.type == pa.struct([]) and path[0] not in self._known:
                raise BadFileError(
                    f"{'.'.join(path)!r} is an empty object. Give its type in `schema_overrides`."
                )

    def _wanted_columns(self) -> list[str] | None:
        """The table's, or those that most files have. None if any will do."""
        if self._may_grow:
            return None
        if self._table:
            return self._table.names
        held = Counter(frozenset(self._held(each)) for each in self._files.values() if each.names_all_columns)
        return sorted(held.most_common(1)[0][0]) if held else None

    def _check_columns(self, file: _File, wanted: Collection[str]) -> None:
        held = self._held(file)
        extra = [name for name in held if name not in wanted]
        missing = [name for name in wanted if name not in held and file.names_all_columns]
        if extra or missing:
            causes = [
                f"{verb} {listed(names)}" for verb, names in (("adds", extra), ("lacks", missing)) if names
            ]
            way_out = way_out_of_other_columns(extra, missing if self._table else [], "correct its columns")
            raise BadFileError(f"it {' and '.join(causes)}. {way_out}")

    def _schema(self) -> pa.Schema:
        files = list(self._files.values())
        names = [
            *(self._table.names if self._table else ()),
            *(n for file in files for n in self._held(file)),
        ]
        if not self._may_grow and (unknown := self._settings.schema_overrides.keys() - names):
            raise InputError(
                f"`schema_overrides` names {listed(sorted(unknown))}, and the columns are "
                f"{listed(dict.fromkeys(names))}. Correct it."
            )
        dtypes = {name: self._dtype(name, files) for name in dict.fromkeys(names)}
        fields = table_schema(dtypes)
        return pa.schema(map_fields(fields, lambda f: f.with_type(pa.string()) if f.type == pa.null() else f))

    def _dtype(self, name: str, files: list[_File]) -> pl.DataType:
        options = [each.columns.possible_dtypes(name) for each in files if name in each.columns.dtypes]
        choices = [each for each in options if each is not None]
        if name in self._known and not (self._may_grow and self._known[name].is_nested()):
            return self._known[name]
        if shared := [dtype for dtype in next(iter(choices), []) if all(dtype in each for each in choices)]:
            choices = [shared]
        dtype = self._known.get(name) or (choices[0][0] if choices else pl.String())
        for each in choices:
            try:
                dtype = widest({name: dtype}, {name: each[0]})[name]
            except PolarsError:
                continue  # That file is found out when it is converted.
        return dtype

    def _converted(self, path: str, schema: pa.Schema, spill: SpillFile) -> list[int]:
        file, dtypes = self._files[path], polars_schema(schema)
        with self._judging(path):
            return [spill.write(_fitted(each, schema, dtypes)) for each in self._frames(file, dtypes)]
        return []

    def _frames(self, file: _File, dtypes: Mapping[str, pl.DataType]) -> Iterator[pl.DataFrame]:
        pages = filter(len, map(self._read.read, file.pages))
        return (file.columns.converted(each, dtypes) for each in pages)


def _fitted(frame: pl.DataFrame, schema: pa.Schema, dtypes: Mapping[str, pl.DataType]) -> pl.DataFrame:
    rows = Rows.of(frame)
    fit_schema(schema, rows.schema, "strict", schema.names)
    fitted = pl.concat(typed(rows.batches, schema))
    absent = {name: pl.lit(None, dtype) for name, dtype in dtypes.items() if name not in fitted.columns}
    return fitted.with_columns(**absent).select(pl.selectors.by_name(*dtypes))
