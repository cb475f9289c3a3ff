"""Stands in for another team's job. `python -m example_project.finance 7` books a refund for January 7."""

import sys
from datetime import UTC, datetime

import polars as pl

from dagster_lake import TableNotFoundError, create_table, open_table
from example_project.definitions import FORMAT, ROOT


def book_refund(day: int) -> None:
    refund = pl.DataFrame({"refunded_at": [datetime(2025, 1, day, 12, tzinfo=UTC)], "amount": [19.5]})
    uri = f"{ROOT}/finance/refunds"
    try:
        table = open_table(uri)
    except TableNotFoundError:
        table = create_table(uri, refund.schema, FORMAT)
    table.append(refund)


if __name__ == "__main__":
    book_refund(int(sys.argv[1]))
