"""Time partitions over a column of timestamps, dates, or text or numbers that spell dates."""

from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import dagster as dg
import polars as pl

from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import column

TimeWindows = dg.TimeWindowPartitionsDefinition

_SORTING_FORMATS = {"%Y-%m-%d": 10, "%Y/%m/%d": 10, "%Y%m%d": 8, "%Y-%m": 7, "%Y%m": 6, "%Y": 4}
"""Those whose text sorts as time does, with their lengths."""
_INSTANT = timedelta(microseconds=1)


def window_conditions(
    definition: TimeWindows, keys: Sequence[str], name: str, dtype: pl.DataType
) -> list[pl.Expr] | None:
    """One for each run of adjacent windows. None if the column must simply equal a key."""
    if not _holds_times(definition, dtype):
        return None
    zone, spans = ZoneInfo(definition.timezone), list[list[datetime]]()
    # In UTC, since Python compares times of one zone by their wall clocks.
    windows = ([end.astimezone(UTC) for end in definition.time_window_for_partition_key(key)] for key in keys)
    for start, end in sorted(windows):
        bounds = [_bound(definition, each.astimezone(zone), name, dtype) for each in (start, end)]
        if bounds[0] == bounds[1] or (dtype == pl.Date and end - start < timedelta(hours=23)):
            raise InputError(
                f"the {dtype} column {name!r} cannot tell partitions this short apart. Use a timestamp."
            )
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    limits = (
        [pl.lit(_bound(definition, each.astimezone(zone), name, dtype), dtype) for each in span]
        for span in spans
    )
    return [(column(name) >= low) & (column(name) < high) for low, high in limits]


def window_keys(definition: TimeWindows, values: pl.Series) -> pl.Series | None:
    """Each value's key. None if the values are keys themselves."""
    if not _holds_times(definition, values.dtype):
        return None
    moments = values
    if not values.dtype.is_temporal():
        text = values.cast(pl.String).str.head(_SORTING_FORMATS[definition.fmt])
        missing = "".join(code for code in ("%m", "%d") if code not in definition.fmt)
        moments = (text + " " + "01" * (len(missing) // 2)).str.to_date(
            f"{definition.fmt} {missing}", strict=False
        )
    if moments.dtype == pl.Date:  # A day belongs to the window that starts on it, at whatever hour.
        moments = moments.dt.combine(time.max)
    if getattr(moments.dtype, "time_zone", None) is None:
        moments = moments.dt.replace_time_zone(definition.timezone, ambiguous="earliest", non_existent="null")
    seconds = moments.dt.epoch("s")
    distinct, starts, keys, at = seconds.drop_nulls().unique().sort(), [], [], 0
    while at < len(distinct):  # Once a window, not once a value.
        starts.append(distinct[at])
        keys.append(definition.get_partition_key_for_timestamp(distinct[at]))
        end = int(definition.time_window_for_partition_key(keys[-1]).end.timestamp())
        at = max(at + 1, distinct.search_sorted(end, "left"))
    found = pl.Series(starts, dtype=pl.Int64).search_sorted(seconds, "right").cast(pl.Int64) - 1
    return pl.Series(keys, dtype=pl.String).gather(
        pl.select(pl.when(seconds.is_not_null()).then(found)).to_series()
    )


def _holds_times(definition: TimeWindows, dtype: pl.DataType) -> bool:
    is_sorting = definition.fmt in _SORTING_FORMATS
    is_number = dtype.is_integer() and definition.fmt.replace("%", "").isalpha()
    return dtype in (pl.Date, pl.Datetime) or (is_sorting and (dtype == pl.String or is_number))


def _bound(definition: TimeWindows, moment: datetime, name: str, dtype: pl.DataType) -> object:
    if dtype == pl.Date:
        return moment.date()
    if not dtype.is_temporal():
        return moment.strftime(definition.fmt) if dtype == pl.String else int(moment.strftime(definition.fmt))
    if getattr(dtype, "time_zone", None):
        return moment.astimezone(UTC)
    before = (moment.astimezone(UTC) - _INSTANT).astimezone(moment.tzinfo)
    if _is_repeated(moment) and _is_repeated(before):
        raise InputError(
            f"the column {name!r} has no time zone, and {moment:%Y-%m-%d %H:%M} comes twice in "
            f"{definition.timezone}, so two partitions would share rows. Give the column a time zone."
        )
    return moment.replace(tzinfo=None, fold=0)


def _is_repeated(moment: datetime) -> bool:
    return moment.replace(fold=0).utcoffset() != moment.replace(fold=1).utcoffset()
