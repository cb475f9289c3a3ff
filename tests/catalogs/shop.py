"""A small pipeline that keeps each kind of state, and what it should hold."""

import polars as pl

from dagster_lake import Changes, Expect, lake_asset, lake_view


def rows(ids, at=1, is_gone=False):
    return pl.DataFrame({"id": list(ids)}).with_columns(at=pl.lit(at, pl.Int64), is_gone=pl.lit(is_gone))


class Shop:
    def __init__(self, pipeline, prefix="shop"):
        self.pipeline, self.prefix, self._batch = pipeline, prefix, None

        @lake_asset(mode="append", key_prefix=prefix)
        def events():
            return self._batch

        @lake_asset(
            mode="merge",
            primary_key="id",
            sequence_by="at",
            delete_when="is_gone",
            key_prefix=prefix,
            expect=[Expect("positive", "id >= 0", on_violation="quarantine")],
        )
        def orders(events: Changes):
            return events.upserts

        @lake_view(incremental="require", key_prefix=prefix)
        def totals(orders):
            return orders.group_by("at").agg(pl.col("id").sum())

        self.assets = [events, orders, totals]

    def tick(self, batch, count=3):
        """Runs the first assets."""
        self._batch = batch
        return self.pipeline.run(*self.assets, select=self.assets[:count])

    def table(self, name):
        return self.pipeline.lake.table(f"{self.prefix}/{name}")

    def totals(self):
        return self.pipeline.rows(f"{self.prefix}/totals")
