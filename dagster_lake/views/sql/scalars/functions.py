"""The functions and operators of single values, by name."""

from collections.abc import Callable
from functools import partial

from dagster_lake.views.sql.scalars import arithmetic, times
from dagster_lake.views.sql.scalars.comparisons import CHOICES, TESTS, compared
from dagster_lake.views.sql.scalars.nested import NESTED, concatenated
from dagster_lake.views.sql.scalars.numbers import NUMBERS
from dagster_lake.views.sql.scalars.patterns import PATTERNS
from dagster_lake.views.sql.scalars.signatures import Function
from dagster_lake.views.sql.scalars.texts import TEXTS
from dagster_lake.views.sql.scalars.types import INTEGER
from dagster_lake.views.sql.scalars.values import Value, constant


def _either(
    of_numbers: Callable[[Value, Value], Value], of_times: Callable[[Value, Value], Value]
) -> Function:
    return lambda left, right: (
        of_times if times.is_of_time(left) or times.is_of_time(right) else of_numbers
    )(left, right)


def negative(value: Value) -> Value:
    return times.times(value, constant(-1, INTEGER)) if times.is_of_time(value) else arithmetic.negated(value)


FUNCTIONS: dict[str, Function] = {
    **{test: partial(compared, test) for test in TESTS},
    "+": _either(arithmetic.added, times.plus),
    "-": _either(arithmetic.subtracted, times.minus),
    "*": _either(arithmetic.multiplied, times.times),
    "/": arithmetic.divided,
    "//": arithmetic.whole_quotient,
    "%": arithmetic.remainder,
    "||": concatenated,
    **CHOICES,
    **NUMBERS,
    **TEXTS,
    **PATTERNS,
    **times.TIMES,
    **NESTED,
}
