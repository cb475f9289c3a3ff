"""Find the types that a file's text can have, and give it those of the table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import polars as pl

from dagster_lake.ingest.blank_columns import clashes
from dagster_lake.ingest.parsed import LINE, Chunk, Spelling
from dagster_lake.ingest.plain_forms import WHOLE, Form, cast_plain, form_of
from dagster_lake.ingest.settings import BadFileError, ReadSettings
from dagster_lake.ingest.spellings import (
    GUESSED,
    MISSING,
    Reading,
    can_be_spelled,
    depends_on_way,
    has_short_year,
    setting_of,
)
from dagster_lake.model.schema import column

_GLANCE_ROWS = 50
_WAYS: dict[str | None, tuple[str | bool | None, ...]] = {
    "decimal": (".", ","),
    "day_first": (True, False),
    None: (None,),
}
_WAYS_OUT = {"decimal": "`decimal` to '.' or ','", "day_first": "`day_first` to True or False"}


@dataclass
class _Text:
    spellings: set[Spelling] = field(default_factory=set)
    readings: list[Reading] | None = None
    """Those that every value fits. None until there is a value."""
    has_both_marks: bool = False
    forms: set[Form | None] = field(default_factory=set)
    """None stands for values of no plain form."""
    has_missing: bool = False


class ColumnReader:
    """Each chunk is first noted, and later converted."""

    def __init__(self, settings: ReadSettings, known: Mapping[str, pl.DataType]) -> None:
        self._settings, self._known = settings, known
        self._texts: dict[str, _Text] = {}
        self._filled: set[str] = set()
        self.dtypes: dict[str, pl.DataType] = {}
        """As the file has them."""

    def note(self, chunk: Chunk) -> None:
        if (dtypes := {n: each for n, each in chunk.rows.schema.items() if n != LINE}) != self.dtypes:
            self.dtypes = dict(widest(self.dtypes, dtypes)) if self.dtypes else dtypes
        self._filled |= {each.name for each in chunk.rows if each.null_count() < len(each)}
        for name, spelling in chunk.spellings.items():
            text = self._texts.setdefault(name, _Text())
            if len(values := chunk.rows.get_column(name).drop_nulls()):
                text.spellings.add(spelling)
                self._narrow(name, values, spelling)

    def _narrow(self, name: str, values: pl.Series, spelling: Spelling) -> None:
        """Keep the readings that these values fit too."""
        text, known = self._texts[name], self._known.get(name)
        while len(values):
            first = values[0]
            if first in MISSING:
                text.has_missing, values = True, values.filter(~values.is_in(MISSING))
                continue
            if text.readings is None:
                text.readings = self._readings(name, known and _loosest(known))
            if known is None and spelling == "quoted":  # JSON has numbers and truth values, but no dates.
                text.readings = [each for each in text.readings if each.dtype.is_temporal()]
            text.readings = [each for each in text.readings if each.may_fit(first)]
            form = form_of(first) if text.readings else None
            if form and (known is None or _loosest(known) in map(_loosest, form.dtypes)):
                text.forms.add(form)
                text.readings = [each for each in text.readings if _fits_example(each, form)]
                values = values.filter(~form.has(values))
                continue
            text.forms.add(None)
            if text.readings:
                text.readings = _fitting(text.readings, values.filter(~values.is_in(MISSING)))
                if {each.way for each in text.readings} == {","}:
                    text.has_both_marks |= values.str.contains(r"\.[0-9]{3},").any()
            return

    def is_sure(self, wanted: Mapping[str, pl.DataType]) -> bool:
        """Whether converting cannot fail, and gives just those types."""
        return not wanted.keys().isdisjoint(self.dtypes) and all(
            self.is_empty(name)
            or (dtype == pl.String and wanted[name] == dtype)
            or self._is_plain(name, wanted[name])
            for name, dtype in self.dtypes.items()
            if name in wanted
        )

    def _is_plain(self, name: str, dtype: pl.DataType) -> bool:
        if name not in self._texts or self.dtypes[name] != pl.String or not can_be_spelled(dtype):
            return False
        forms = self._texts[name].forms
        has_mark = dtype == pl.Float64 and not forms <= {WHOLE}
        return (
            bool(forms)
            and all(each and dtype in each.dtypes for each in forms)
            and (not has_mark or self._ways(name, dtype) == ["."])
        )

    def is_empty(self, name: str) -> bool:
        return name not in self._filled

    def is_empty_text(self, name: str) -> bool:
        return name in self._texts and self.is_empty(name)

    def possible_dtypes(self, name: str) -> list[pl.DataType] | None:
        """For a new column of text. None if it has no value to go by."""
        if name not in self._texts or self.dtypes[name] != pl.String:
            return [self.dtypes[name]]
        readings = self._texts[name].readings
        if readings is None:
            return None
        # 1.234 is a whole number only if it cannot be a fraction.
        is_whole = set(self._ways(name, pl.Float64())) <= {r.way for r in readings if r.dtype == pl.Int64}
        return [*dict.fromkeys(r.dtype for r in readings if is_whole or r.dtype != pl.Int64), pl.String()]

    def converted(self, rows: pl.DataFrame, wanted: Mapping[str, pl.DataType]) -> pl.DataFrame:
        """Text becomes the wanted type. Other values are left for the table to widen."""
        done = []
        for values in rows:
            dtype = wanted.get(values.name)
            if dtype is None or values.name == LINE:
                continue
            if values.null_count() == len(values):
                values = pl.Series(values.name, [], dtype).clear(len(values))
            elif self._is_plain(values.name, dtype):
                values = cast_plain(
                    _present(values) if self._texts[values.name].has_missing else values, dtype
                )
            elif values.dtype == pl.String and values.name in self._texts and can_be_spelled(dtype):
                values = self._read(rows, values.name, wanted)
            elif values.dtype.is_nested() and dtype.is_nested():
                values = _as_wide(values, dtype)
            done.append(values)
        return pl.DataFrame(done)

    def _readings(self, name: str, dtype: pl.DataType | None) -> list[Reading]:
        def ways(each: pl.DataType) -> tuple[str | bool | None, ...]:
            given = getattr(self._settings, setting) if (setting := setting_of(each)) else None
            return _WAYS[setting] if given is None else (given,)

        dtypes = GUESSED if dtype is None else [dtype] if can_be_spelled(dtype) else []
        zone = self._settings.time_zone
        return [
            Reading(each, way, dtype is None, zone)
            for each in dtypes
            for way in (
                _WAYS["decimal"][:1]
                if "literal" in self._texts[name].spellings and each.is_numeric()
                else ways(each)
            )
        ]

    def _ways(self, name: str, dtype: pl.DataType) -> list[str | bool | None]:
        return [each.way for each in self._texts[name].readings or () if each.dtype == _loosest(dtype)]

    def _read(self, rows: pl.DataFrame, name: str, wanted: Mapping[str, pl.DataType]) -> pl.Series:
        dtype, setting = wanted[name], setting_of(wanted[name])
        text = _present(rows.get_column(name))
        readings = self._readings(name, dtype)
        readings = [each for each in readings if each.way in self._ways(name, dtype)] or readings
        # The file's other columns may show its way.
        shown = {
            ways[0]
            for other in self._texts
            if other in wanted and setting_of(wanted[other]) == setting
            if len(ways := self._ways(other, wanted[other])) == 1
        }
        if setting == "day_first" and not shown and text.str.contains(r"^\d\d?\.\d").all():
            shown = {True}
        # Elsewhere, "1,2" may as well be a list.
        is_proven = "continental" in self._texts[name].spellings or any(
            each.has_both_marks for each in self._texts.values()
        )
        if shown == {","} and not is_proven:
            shown = {",", "."}
        if not shown and setting == "decimal" and "standard" in self._texts[name].spellings:
            shown = set() if text.str.contains(",", literal=True).any() else {"."}
        if len(shown) == 1:
            readings = [each for each in readings if each.way in shown] or readings
        results = [each.of(text) for each in (readings if depends_on_way(text, dtype) else readings[:1])]
        values = min(results, key=lambda each: each.null_count())

        def check(is_wrong: pl.Series, cause: str) -> None:
            if (wrong := rows.filter(is_wrong)).height:
                value = wrong.get_column(name)[0][:60]
                raise BadFileError(f"column {name!r} has {value!r}, which {cause}.", wrong[LINE][0])

        check(text.is_not_null() & values.is_null(), _misfit(dtype))
        if setting and getattr(self._settings, setting) is None:
            cause = f"can be read in two ways. Set {_WAYS_OUT[setting]}"
            check(results[0].ne_missing(results[-1]) | has_short_year(text), cause)
        return values


def widest(one: Mapping[str, pl.DataType], other: Mapping[str, pl.DataType]) -> pl.Schema:
    """The columns of both, and within objects the fields of both."""
    # A key that was null all through a chunk is noted as text.
    nested = {name: dtype for name, dtype in {**one, **other}.items() if dtype.is_nested()}
    nested = {name: dtype for name, dtype in one.items() if dtype.is_nested()} | nested
    frames = [
        pl.DataFrame(schema={n: nested.get(n, k) if k == pl.String else k for n, k in each.items()})
        for each in (one, other)
    ]
    return pl.concat(frames, how="diagonal_relaxed").schema


def _loosest(dtype: pl.DataType) -> pl.DataType:
    """That a column is of whole numbers says nothing about the decimal mark of a file."""
    return pl.Float64() if dtype.is_numeric() else dtype


def _as_wide(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if any(True for _ in clashes(column(values.name), values.dtype, dtype)):  # Polars would spell it as text.
        raise BadFileError(
            f"column {values.name!r} has values of different kinds in one place. Give it one kind, or "
            "declare it as pl.String in `schema_overrides`."
        )
    return pl.concat(
        [pl.DataFrame(schema={values.name: dtype}), values.to_frame()], how="vertical_relaxed"
    ).to_series()


def _present(text: pl.Series) -> pl.Series:
    return text.set(text.is_in(MISSING), None)


@lru_cache(maxsize=1024)
def _fits_example(reading: Reading, form: Form) -> bool:
    return not reading.of(pl.Series([form.example])).has_nulls()


def _fitting(readings: list[Reading], values: pl.Series) -> list[Reading]:
    for part in filter(len, (values.head(_GLANCE_ROWS), values.slice(_GLANCE_ROWS))):
        firsts = {each.dtype: each for each in reversed(readings)}
        # Where the way makes no difference, one reading stands for its type.
        tried = {each: each if depends_on_way(part, each.dtype) else firsts[each.dtype] for each in readings}
        fitting = {each for each in set(tried.values()) if not each.of(part).has_nulls()}
        readings = [each for each in readings if tried[each] in fitting]
    return readings


def _misfit(dtype: pl.DataType) -> str:
    if getattr(dtype, "time_zone", None):
        return "is not one certain instant. Correct it, or for times with no zone set `time_zone`"
    name = (
        f"Decimal({dtype.precision}, {dtype.scale})" if isinstance(dtype, pl.Decimal) else dtype.base_type()
    )
    return f"{name} cannot keep as it is. Correct it, or give the column a wider type or text"
