"""Named rules for the rows of a batch, applied as the rows stream to their commit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import ConstraintError, InputError
from dagster_lake.model.filters.predicate import Where, condition
from dagster_lake.model.schema import CHANGE_TYPE, listed, polars_schema
from dagster_lake.table.frames.source import Batch, Rows
from dagster_lake.table.transaction.constraints import typed

OnViolation = Literal["warn", "drop", "quarantine", "fail"]

VIOLATIONS = "_violations"

_SAMPLE_ROWS = 20


@dataclass(frozen=True, eq=False)
class Expect:
    """A condition that each new row should meet. A null result is a violation.

    Args:
        name: The name of its asset check: letters, digits and underscores.
        condition: A Polars expression, or SQL text.
        on_violation: What happens to a row that breaks it. "warn" keeps the row, "drop" leaves it out,
            "quarantine" moves it to a table of its own, and "fail" commits nothing.

    Example::

        @lake_asset(mode="append", expect=[Expect("has_amount", "amount > 0", on_violation="quarantine")])
        def payments(raw_payments: Changes) -> pl.LazyFrame:
            return raw_payments.upserts
    """

    name: str
    condition: Where
    _: KW_ONLY
    on_violation: OnViolation = "warn"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_]+", self.name):
            raise InputError(f"An expectation is named {self.name!r}. Use letters, digits and underscores.")
        if self.on_violation not in get_args(OnViolation):
            raise InputError(
                f"on_violation is {self.on_violation!r}. Choose from {listed(get_args(OnViolation))}."
            )
        if not isinstance(self.condition, pl.Expr | str):
            raise InputError(f"The condition of {self.name!r} is neither a Polars expression nor SQL text.")


@dataclass
class ViolationCounts:
    rows: int = 0
    violations: int = 0
    sample: pl.DataFrame = field(default_factory=pl.DataFrame)

    def add(self, other: "ViolationCounts") -> None:
        self.rows += other.rows
        self.violations += other.violations
        self.sample = pl.concat([self.sample, other.sample], how="diagonal").head(_SAMPLE_ROWS)


class ExpectationError(ConstraintError):
    """Rows broke an expectation that fails the batch."""


class ExpectationValidator:
    """One batch's way through the expectations."""

    def __init__(
        self, expectations: Sequence[Expect] = (), deletes: Where | None = None, *, merges: bool = False
    ) -> None:
        """In a merge, rows that only delete their key are not validated."""
        self.expectations = expectations
        self._deletes = deletes
        self._merges = merges
        self._start()

    def filters(self, schema: pl.Schema) -> list[pl.Expr]:
        """The conditions that every stored row has met."""
        return [
            condition(each.condition, schema) for each in self.expectations if each.on_violation != "warn"
        ]

    def passed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Those of an earlier batch that were stored."""
        return rows.filter(*filters) if (filters := self.filters(rows.schema)) else rows

    def checked_frames(self, frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        self._start()
        yield from map(self._validate_frame, frames) if self.expectations else frames
        self.finish()

    def checked(self, rows: Rows) -> Rows:
        self._start()
        if not self.expectations:
            return rows
        self._validate_frame(
            pl.DataFrame(schema=polars_schema(rows.schema))
        )  # A bad rule fails with no rows too.

        return rows.through(self)

    def validate(self, batches: Iterable[Batch], schema: pa.Schema) -> Iterator[pl.DataFrame]:
        return map(self._validate_frame, typed(batches, schema))

    def for_worker(self) -> "ExpectationValidator":
        return ExpectationValidator(self.expectations, self._deletes, merges=self._merges)

    def add_up(self, validators: Iterable["ExpectationValidator"]) -> None:
        """Take the counts and the quarantined rows of the workers' validators, and finish."""
        self._start()
        for validator in validators:
            self.quarantined += validator.quarantined
            for name, counts in self.counts_by_name.items():
                counts.add(validator.counts_by_name[name])
        self.finish()

    def _start(self) -> None:
        self.counts_by_name = {each.name: ViolationCounts() for each in self.expectations}
        self.quarantined: list[pl.DataFrame] = []
        self.withheld: list[pl.DataFrame] = []
        """Of a merge: all rows that were left out."""

    def _validate_frame(self, rows: pl.DataFrame) -> pl.DataFrame:
        is_validated = (
            pl.lit(True) if self._deletes is None else ~condition(self._deletes, rows.schema).fill_null(False)
        )
        if self._merges and CHANGE_TYPE in rows.columns:
            is_validated &= ~pl.col(CHANGE_TYPE).is_in(["delete", "update_preimage"]).fill_null(False)
        breaks = {
            each.name: is_validated & ~condition(each.condition, rows.schema).fill_null(False)
            for each in self.expectations
        }
        broken = rows.with_columns(**{f"_lake_{name}": each for name, each in breaks.items()}).select(
            pl.col(f"_lake_{name}").alias(name) for name in breaks
        )
        validated_rows = rows.filter(is_validated).height
        for name, counts in self.counts_by_name.items():
            counts.add(
                ViolationCounts(
                    validated_rows, int(broken[name].sum()), rows.filter(broken[name]).head(_SAMPLE_ROWS)
                )
            )

        def breaking(*actions: str) -> pl.Series:
            names = [each.name for each in self.expectations if each.on_violation in actions]
            return broken.with_columns(pl.any_horizontal(False, *names).alias("_lake"))["_lake"]

        if (aside := breaking("quarantine")).any():
            names = pl.concat_list(pl.when(name).then(pl.lit(name)) for name in breaks).list.drop_nulls()
            self.quarantined.append(rows.with_columns(broken.select(names.alias(VIOLATIONS))).filter(aside))
        is_left_out = breaking("drop", "quarantine")
        self.withheld += [rows.filter(is_left_out)] if self._merges else []
        return rows.filter(~is_left_out)

    def finish(self) -> None:
        """At the end, so that the counts are whole."""
        for each in self.expectations:
            if each.on_violation == "fail" and (counts := self.counts_by_name[each.name]).violations:
                raise ExpectationError(
                    f"{counts.violations} of {counts.rows} rows break the expectation {each.name!r}, so "
                    "nothing was committed. Correct the rows, or choose another `on_violation`."
                )
