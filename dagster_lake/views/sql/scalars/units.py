"""The units and parts of time, by all their names."""

from collections.abc import Collection

from dagster_lake.views.sql.syntax.mistakes import refused

MONTHS_IN = {"month": 1, "quarter": 3, "year": 12, "decade": 120}
TICKS_IN = {
    **{"microsecond": 1, "millisecond": 10**3, "second": 10**6, "minute": 60 * 10**6},
    **{"hour": 3600 * 10**6, "day": 86_400 * 10**6, "week": 7 * 86_400 * 10**6},
}
"""A tick is a microsecond."""

_OTHER_NAMES = {
    "year": "y yr yrs years",
    "quarter": "quarters",
    "month": "mon mons months",
    "week": "w weeks weekofyear",
    "day": "d days dayofmonth",
    "hour": "h hr hrs hours",
    "minute": "m min mins minutes",
    "second": "s sec secs seconds",
    "millisecond": "ms msec msecs milliseconds",
    "microsecond": "us usec usecs microseconds",
    "decade": "dec decs decades",
    "dayofweek": "dow weekday",
    "dayofyear": "doy",
}
_UNITS = {name: unit for unit, names in _OTHER_NAMES.items() for name in names.split()}


def unit_named(name: str, known: Collection[str]) -> str:
    if (unit := _UNITS.get(name.lower(), name.lower())) not in known:
        raise refused(f"the unit {name!r} here", None, f"Use one of {', '.join(known)}")
    return unit
