"""The new files of one run, as rows of one schema. They wait on disk, so a bad file gives no row."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.ingest.blank_columns import clashes, retyped
from dagster_lake.ingest.columns import ColumnReader, widest
from dagster_lake.ingest.decoding import as_utf8
from dagster_lake.ingest.delimited import UNNAMED, read_delimited
from dagster_lake.ingest.fetching import download, unpacked
from dagster_lake.ingest.json_lines import read_json_lines
from dagster_lake.ingest.parquet_files import read_parquet
from dagster_lake.ingest.parsed import Chunks
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.ingest.workbooks import sheet_as_csv
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import listed, map_fields, plain, polars_schema, walk
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import Rows, table_schema
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.schema_merge import fit_schema, way_out_of_other_columns
from dagster_lake.table.scan.reader import in_batches
from dagster_lake.table.transaction.constraints import typed

_Kind = Literal["CSV", "JSON", "Parquet", "Excel", "zip"]
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    ".parquet": "Parquet",
    ".xlsx": "Excel",
    ".zip": "zip",
}
_NOTES = re.compile(r"(read[-_ ]?me|license|liesmich|lisez[-_ ]?moi)([-_ .].*)?\.txt")


def kind_of_file(path: str) -> _Kind | None:
    name = Path(re.sub(r"\.(gz|zstd?)$", "", path.lower()))
    return None if _NOTES.fullmatch(name.name) else _KINDS.get(name.suffix)


@dataclass
class _File:
    columns: ColumnReader
    names_all_columns: bool
    """JSON leaves out a key that has no value."""
    may_be_prose: bool
    rows: int = 0
    pages: list[int] = field(default_factory=list)


class Batch:
    def __init__(
        self,
        settings: ReadSettings,
        table: pa.Schema | None,
        *,
        may_grow: bool,
        is_blank: Callable[[str, pl.DataType], bool] = lambda *_: False,
    ) -> None:
        """`is_blank` tells whether a column has no value where a type has objects or lists."""
        self._settings, self._may_grow, self._is_blank = settings, may_grow, cache(is_blank)
        self.read_as: dict[str, str] = {}
        """By file, in words."""
        self._table = table and pa.schema(each for each in plain(table) if each.name != settings.file_column)
        declared = polars_schema(table_schema(settings.schema_overrides))
        self._known = {**polars_schema(self._table or pa.schema([])), **declared}
        self._files: dict[str, _File] = {}
        self._seen: dict[str, None] = {}
        self._read = SpillFile()
        self.bad: dict[str, BadFileError] = {}

    def add(self, store: Store, path: str, size: int) -> str:
        """Gives the digest of the file."""
        with TemporaryDirectory() as folder:
            (local := Path(folder, "landed")).touch()
            digest = download(store, path, size, local)
            with self._judging(path):
                local, name = unpacked(local, path)
                kind, told = kind_of_file(name), list[str]()
                file = _File(
                    ColumnReader(self._settings, self._known), kind != "JSON", name.lower().endswith(".txt")
                )
                for chunk in self._chunks(local, kind, told):
                    file.columns.note(chunk)
                    file.rows += chunk.rows.height
                    file.pages.append(self._read.write(chunk.rows))
                    told += filter(None, [chunk.dialect])
                self.read_as[path] = ", ".join([str(kind), *told])
                if not file.pages:
                    raise BadFileError("it is empty, as after a failed export. Send it again, or remove it.")
                self._check_storable(file)
                self._files[path] = file
                self._seen |= dict.fromkeys(self._held(file))
        return digest

    def _chunks(self, local: Path, kind: _Kind | None, told: list[str]) -> Chunks:
        settings, known = self._settings, [*self._known, *self._seen]
        if kind in (None, "zip"):
            raise BadFileError("what it holds is not named as CSV, JSON, Excel or Parquet. Pack such a file.")
        if kind == "Parquet":
            return read_parquet(local, settings, known)
        if kind == "Excel":
            local, sheet = sheet_as_csv(local, settings.sheet, settings.decimal or ".")
            told.append(f"sheet {sheet!r}")
            return read_delimited(local, settings.model_copy(update={"delimiter": ","}), known, is_sheet=True)
        local, encoding = as_utf8(local, settings.encoding)
        told.append(encoding)
        return (read_json_lines if kind == "JSON" else read_delimited)(local, settings, known)

    def drop(self, paths: Collection[str]) -> None:
        for path in paths:
            self._files.pop(path, None)
            self.bad.pop(path, None)

    def rows(self) -> Rows | None:
        """Of the files that are not bad. None if there is no such file, or no row to make a table by."""
        self._set_prose_aside()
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

    def _set_prose_aside(self) -> None:
        """A note that was left in the folder must not give the table its columns."""
        others = {name for file in self._files.values() if not file.may_be_prose for name in self._held(file)}
        others |= set(self._table.names if self._table else ())
        for path, file in list(self._files.items()):
            if others and file.may_be_prose and others.isdisjoint(self._held(file)):
                self.drop([path])
                self.bad[path] = BadFileError(
                    "it has none of the table's columns. Remove it, or set `pattern`."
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
        if (known := self._known.get(name)) is not None:
            new = (each[0] for each in choices if retyped(known, each[0]) != known)
            given = next(new, None) if name not in self._settings.schema_overrides else None
            if given is not None and self._is_blank(name, given):
                known = retyped(known, given)
            elif not (self._may_grow and known.is_nested()):
                return known
        if shared := [dtype for dtype in next(iter(choices), []) if all(dtype in each for each in choices)]:
            choices = [shared]
        dtype = known or (choices[0][0] if choices else pl.String())
        for each in choices:
            if known and any(True for _ in clashes(pl.first(), dtype, each[0])):
                continue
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
