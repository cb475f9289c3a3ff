"""The new files of one run, as rows of one schema. They wait on disk, so a bad file gives no row."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import polars as pl
import pyarrow as pa
from polars.exceptions import PolarsError

from dagster_lake.ingest.blank_columns import BlankColumns, clashes, places
from dagster_lake.ingest.columns import ColumnReader, widest
from dagster_lake.ingest.decoding import as_utf8
from dagster_lake.ingest.fetching import CHUNK_BYTES, download, unpacked
from dagster_lake.ingest.parsed import Chunks
from dagster_lake.ingest.readers.delimited import UNNAMED, read_delimited
from dagster_lake.ingest.readers.json_lines import read_json_lines
from dagster_lake.ingest.readers.parquet_files import read_parquet
from dagster_lake.ingest.readers.workbooks import sheet_as_csv
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.model.errors import InputError, SchemaError
from dagster_lake.model.schema import FieldPath, listed, map_fields, plain, polars_schema, walk
from dagster_lake.storage.parallel import one_ahead, ordered_map
from dagster_lake.storage.store import Store
from dagster_lake.table.frames.source import Rows, table_schema
from dagster_lake.table.frames.spill import SpillFile
from dagster_lake.table.metadata.schema_merge import fit_schema, way_out_of_other_columns
from dagster_lake.table.scan.reader import in_batches
from dagster_lake.table.scan.spool import Spool
from dagster_lake.table.transaction.constraints import typed

_Kind = Literal["CSV", "JSON", "Parquet", "Excel", "zip"]
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "CSV"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    ".parquet": "Parquet",
    ".xlsx": "Excel",
    ".zip": "zip",
}
_PACKED = re.compile(r"\.(gz|zstd?)$")
_NOTES = re.compile(r"(read[-_ ]?me|license|liesmich|lisez[-_ ]?moi)([-_ .].*)?\.txt")


def kind_of_file(path: str) -> _Kind | None:
    name = Path(_PACKED.sub("", path.lower()))
    return None if _NOTES.fullmatch(name.name) else _KINDS.get(name.suffix)


@dataclass
class _File:
    path: str
    member: str | None
    """Its name in an archive."""
    columns: ColumnReader
    names_all_columns: bool
    """JSON leaves out a key that has no value."""
    may_be_prose: bool
    rows: int = 0
    pages: list[Spool] = field(default_factory=list)


class Batch:
    def __init__(
        self,
        settings: ReadSettings,
        table: pa.Schema | None,
        *,
        may_grow: bool,
        blanks: BlankColumns | None = None,
    ) -> None:
        self._settings, self._may_grow, self._blanks = settings, may_grow, blanks or BlankColumns("", None)
        self.read_as: dict[str, str] = {}
        """By file, in words."""
        self._table = table and pa.schema(each for each in plain(table) if each.name != settings.file_column)
        self._declared = polars_schema(table_schema(settings.schema_overrides))
        stored = polars_schema(self._table or pa.schema([]))
        self._known = {**stored, **self._declared}
        self._typed = {
            n: each for n, each in stored.items() if not self._blanks.is_untyped(n)
        } | self._declared
        self._files: list[_File] = []
        self._seen: dict[str, None] = {}
        self._spill = SpillFile()
        self.bad: dict[str, BadFileError] = {}

    def add(self, store: Store, path: str, size: int) -> str:
        """Gives the digest of the file."""
        with TemporaryDirectory() as folder:
            (landed := Path(folder, "landed")).touch()
            digest, files, told = download(store, path, size, landed), list[_File](), list[str]()
            with self._judging(path), closing(unpacked(landed, path)) as contents:
                for local, name in contents:
                    kind = kind_of_file(name)
                    if kind and name != path and (kind == "zip" or _PACKED.search(name.lower())):
                        raise BadFileError(f"it holds {name!r}, which is packed too. Pack it only once.")
                    if kind is None:
                        told.append(f"without {name!r}")
                        continue
                    reader, member = ColumnReader(self._settings, self._typed), None if name == path else name
                    files.append(
                        file := _File(path, member, reader, kind != "JSON", name.lower().endswith(".txt"))
                    )
                    with self._judging(path, member):
                        told.append(self._read(file, local, kind))
                    if path in self.bad:
                        return digest
                if not files:
                    raise BadFileError(
                        "what it holds is not named as CSV, JSON, Excel or Parquet. Pack such a file."
                    )
                self.read_as[path] = "; ".join(dict.fromkeys(told))
                self._files += files
                self._seen |= dict.fromkeys(name for file in files for name in self._held(file))
        return digest

    def _read(self, file: _File, local: Path, kind: _Kind) -> str:
        """Says how."""
        told: list[str] = [kind]
        chunks = self._chunks(local, kind, told)
        for chunk in one_ahead(chunks) if local.stat().st_size > CHUNK_BYTES else chunks:
            file.columns.note(chunk)
            file.rows += chunk.rows.height
            file.pages.append(self._kept(chunk.rows))
            told += filter(None, [chunk.dialect])
        if not file.pages:
            raise BadFileError("it is empty, as after a failed export. Send it again, or remove it.")
        self._check_storable(file)
        return ", ".join(told)

    def _chunks(self, local: Path, kind: _Kind, told: list[str]) -> Chunks:
        settings, known = self._settings, [*self._known, *self._seen]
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
        self._files = [file for file in self._files if file.path not in paths]
        for path in paths:
            self.bad.pop(path, None)

    def rows(self) -> Rows | None:
        """Of the files that are not bad. None if there is no such file, or no row to make a table by."""
        self._set_prose_aside()
        wanted = self._wanted_columns()
        for file in self._files if wanted else ():
            with self._judging(file.path, file.member):
                self._check_columns(file, wanted or ())
        self._drop_bad_files()
        if self._table is None and not any(file.rows for file in self._files):
            return None
        while self._files:
            schema = self._schema()
            pages = [(file.path, self._converted(file, schema)) for file in self._files]
            self._drop_bad_files()
            # A bad file must have no say in the columns of the others.
            if len(self._files) == len(pages) or (self._files and self._schema() == schema):
                dtypes, own = polars_schema(schema), self._settings.file_column
                frames = (
                    _filled(each, dtypes, own, path)
                    for path, rows in pages
                    if path not in self.bad
                    for each in rows
                )
                return Rows(schema.append(pa.field(own, pa.string())), in_batches(frames))
        return None

    def typed_places(self) -> set[FieldPath]:
        """Those that were declared, or to which the files gave a value."""
        given = (
            {n: own for n, own in f.columns.dtypes.items() if not f.columns.is_empty(n)} for f in self._files
        )
        return {(self._settings.file_column,), *chain(*map(places, [self._declared, *given]))}

    def _drop_bad_files(self) -> None:
        """An archive is loaded whole or not at all."""
        self._files = [file for file in self._files if file.path not in self.bad]

    @contextmanager
    def _judging(self, path: str, member: str | None = None) -> Iterator[None]:
        try:
            yield
            return
        except BadFileError as error:
            fault = error
        except SchemaError as error:
            cause = error.message.replace("the frame", "the file").partition(". ")[0]
            fault = BadFileError(f"{cause}. Correct the file, or change the table's columns to fit.")
        except PolarsError as error:
            cause = str(error).partition("\n")[0]
            fault = BadFileError(f"a column mixes kinds of values ({cause}). Give it one kind.")
        fault.member = member
        self.bad.setdefault(path, fault)

    def _held(self, file: _File) -> list[str]:
        columns = file.columns
        return [
            name for name in columns.dtypes if not (name.startswith(UNNAMED) and columns.is_empty_text(name))
        ]

    def _check_storable(self, file: _File) -> None:
        if (own := self._settings.file_column) in file.columns.dtypes:
            raise BadFileError(f"it has a column {own!r}, which is to hold its name. Set `file_column`.")
        others = {name: dtype for name, dtype in file.columns.dtypes.items() if dtype != pl.String}
        for path, each in walk(table_schema(others)) if others else ():
            if each.type == pa.struct([]) and path[0] not in self._known:
                raise BadFileError(
                    f"{'.'.join(path)!r} is an empty object. Give its type in `schema_overrides`."
                )

    def _set_prose_aside(self) -> None:
        """A note that was left in the folder must not give the table its columns."""
        others = {name for file in self._files if not file.may_be_prose for name in self._held(file)}
        others |= set(self._table.names if self._table else ())
        for file in self._files:
            with self._judging(file.path, file.member):
                if others and file.may_be_prose and others.isdisjoint(self._held(file)):
                    raise BadFileError("it has none of the table's columns. Remove it, or set `pattern`.")
        self._drop_bad_files()

    def _wanted_columns(self) -> list[str] | None:
        """The table's, or those that most files have. None if any will do."""
        if self._may_grow:
            return None
        if self._table:
            return self._table.names
        held = Counter(frozenset(self._held(each)) for each in self._files if each.names_all_columns)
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
        names = [
            *(self._table.names if self._table else ()),
            *(n for file in self._files for n in self._held(file)),
        ]
        if not self._may_grow and (unknown := self._settings.schema_overrides.keys() - names):
            raise InputError(
                f"`schema_overrides` names {listed(sorted(unknown))}, and the columns are "
                f"{listed(dict.fromkeys(names))}. Correct it."
            )
        dtypes = {name: self._dtype(name) for name in dict.fromkeys(names)}
        fields = table_schema(dtypes)
        return pa.schema(map_fields(fields, lambda f: f.with_type(pa.string()) if f.type == pa.null() else f))

    def _dtype(self, name: str) -> pl.DataType:
        readers = [each.columns for each in self._files if name in each.columns.dtypes]
        given = _likeliest(name, readers)
        if (known := self._known.get(name)) is None:
            return _widened(given[0], given) if given else pl.String()
        shown = _likeliest(name, [each for each in readers if not each.is_empty(name)])
        if shown and name not in self._declared:
            known = self._blanks.with_first_types(name, known, _widened(shown[0], shown))
        if not (self._may_grow and known.is_nested()):
            return known
        return _widened(
            known, [each for each in given if not any(True for _ in clashes(pl.first(), known, each))]
        )

    def _converted(self, file: _File, schema: pa.Schema) -> Iterable[pl.DataFrame]:
        dtypes = polars_schema(schema)
        pages = ordered_map(
            lambda page: [file.columns.converted(each, dtypes) for each in page], filter(None, file.pages)
        )
        frames = chain.from_iterable(pages)
        if file.columns.is_sure(dtypes):
            return frames
        with self._judging(file.path, file.member):
            return chain(*(self._kept(_fitted(each, schema)) for each in frames))
        return ()

    def _kept(self, rows: pl.DataFrame) -> Spool:
        (spool := Spool(rows.schema, file=self._spill)).add(rows)
        return spool


def _likeliest(name: str, readers: Iterable[ColumnReader]) -> list[pl.DataType]:
    """The first type that suits a column in all files, or else each file's own."""
    choices = [each for reader in readers if (each := reader.possible_dtypes(name)) is not None]
    shared = [dtype for dtype in next(iter(choices), []) if all(dtype in each for each in choices)]
    return shared[:1] or list(dict.fromkeys(each[0] for each in choices))


def _widened(dtype: pl.DataType, others: Iterable[pl.DataType]) -> pl.DataType:
    for each in others:
        with suppress(PolarsError):  # That file is found out when it is converted.
            dtype = widest({"own": dtype}, {"own": each})["own"]
    return dtype


def _fitted(frame: pl.DataFrame, schema: pa.Schema) -> pl.DataFrame:
    rows = Rows.of(frame)
    fit_schema(schema, rows.schema, "strict", schema.names)
    return pl.concat(typed(rows.batches, schema))


def _filled(
    rows: pl.DataFrame, dtypes: Mapping[str, pl.DataType], file_column: str, path: str
) -> pl.DataFrame:
    held = rows.to_dict()
    values = [
        held[name] if name in held else pl.Series(name, [], dtype).clear(rows.height)
        for name, dtype in dtypes.items()
    ]
    return pl.DataFrame([*values, pl.Series(file_column, [path]).new_from_index(0, rows.height)])
