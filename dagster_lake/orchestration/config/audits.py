"""Audits, as users declare them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, get_args

import polars as pl

from dagster_lake.audits.keys import References, Unique
from dagster_lake.audits.rules import FrameQuery, RowCount, Rule, SqlQuery
from dagster_lake.model.column_names import names_of
from dagster_lake.model.errors import InputError
from dagster_lake.model.schema import listed
from dagster_lake.orchestration.config.dagster_arguments import AssetName, key_of

OnViolation = Literal["fail", "warn"]


class Audit:
    """A query over the table as it would be after a commit. Each row that it returns is a violation.

    Args:
        name: The name of its asset check: letters, digits and underscores.
        query: SQL, in which the table is `this` and any other name is an asset. Or a function from the table
            to a Polars frame.
        on_violation: "fail" commits nothing, and "warn" commits the rows.

    Example::

        balanced = Audit("balanced", "SELECT entry FROM this GROUP BY entry HAVING sum(amount) <> 0")

        @lake_asset(mode="append", audits=[balanced])
        def ledger(postings: Changes) -> pl.LazyFrame:
            return postings.upserts
    """

    def __init__(
        self,
        name: str,
        query: str | Callable[[pl.LazyFrame], pl.LazyFrame | pl.DataFrame] | Rule,
        *,
        on_violation: OnViolation = "fail",
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_]+", name):
            raise InputError(f"An audit is named {name!r}. Use letters, digits and underscores.")
        if on_violation not in get_args(OnViolation):
            raise InputError(
                f"on_violation is {on_violation!r}. Choose from {listed(get_args(OnViolation))}."
            )
        self.name, self.on_violation = name, on_violation
        try:
            self._rule = _rule_of(query)
        except InputError as error:
            raise InputError(
                f"The audit {name!r}: {error.message} For a condition on each row, use `Expect`."
            ) from None

    @classmethod
    def unique(
        cls, columns: str | Sequence[str], *, name: str | None = None, on_violation: OnViolation = "fail"
    ) -> Self:
        """No two rows have the same values in these columns. A row with a null in one is not compared.

        Args:
            columns: One column, or a list.
            name: By default "unique_" and the columns.
            on_violation: "fail" commits nothing, and "warn" commits the rows.

        Example::

            audits = [Audit.unique("email"), Audit.unique(["shop", "order_id"])]
        """
        rule = Unique(names := names_of(columns) or ())
        return cls(name or _name("unique", *names), rule, on_violation=on_violation)

    @classmethod
    def references(
        cls,
        columns: str | Sequence[str],
        asset: AssetName,
        its_columns: str | Sequence[str],
        *,
        name: str | None = None,
        on_violation: OnViolation = "fail",
    ) -> Self:
        """Each value of a column is null, or is in a column of another asset, which becomes a dependency.

        Args:
            columns: One column, or a list.
            asset: The asset that is referred to, as its key or its definition. It can be the same asset.
            its_columns: The columns of that asset, in the same order.
            name: By default "references_" and the columns.
            on_violation: "fail" commits nothing, and "warn" commits the rows.

        Example::

            audits = [Audit.references("customer_id", "customers", "id")]
        """
        names = names_of(columns) or ()
        rule = References(names, key_of(asset).to_user_string(), names_of(its_columns) or ())
        return cls(name or _name("references", *names), rule, on_violation=on_violation)

    @classmethod
    def row_count(
        cls, max_drop: float, *, name: str = "row_count", on_violation: OnViolation = "fail"
    ) -> Self:
        """A write does not shrink the table, or the run's partitions, by more than a share.

        Args:
            max_drop: From 0 to 1. With 0.1, a table of 1,000 rows must keep 900.
            name: The name of its asset check.
            on_violation: "fail" commits nothing, and "warn" commits the rows.

        Example::

            audits = [Audit.row_count(max_drop=0.1)]
        """
        return cls(name, RowCount(max_drop), on_violation=on_violation)

    def __repr__(self) -> str:
        return f"Audit({self.name!r})"


def _rule_of(query: Any) -> Rule:
    if isinstance(query, Rule):
        return query
    if isinstance(query, str):
        return SqlQuery(query)
    if not callable(query):
        raise InputError("its query is neither SQL nor a function.")
    return FrameQuery(query)


def _name(*parts: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", "_".join(parts))
