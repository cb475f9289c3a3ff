"""The memory that a change of 20 million rows takes."""

from unittest.mock import patch

import dagster as dg
import numpy as np
import polars as pl

from benchmarks.contest import worker
from benchmarks.data import SCHEMA, built, digest, parts
from benchmarks.soak import QUIET
from dagster_lake import Changes, LakeIOManager, LakeResource, create_table, lake_asset, lake_view, open_table
from dagster_lake.views.cost import Costs

ROWS, CUSTOMERS = 40_000_000, 1_000_000
_TOTALS = pl.col("quantity").cast(pl.Int64).sum(), pl.col("updated_at").max()

QUERIES = {
    "rows": lambda orders, customers: orders.filter(pl.col("quantity") > 5).drop("status"),
    "groups": lambda orders, customers: orders.group_by("customer").agg(*_TOTALS),
    "joined": lambda orders, customers: (
        orders.join(customers, "customer").group_by("tier", "status").agg(*_TOTALS)
    ),
}


@lake_asset(mode="merge", primary_key="id")
def copy(orders: Changes):
    return orders.frame


def _assets():
    return {"copy": copy, **{name: lake_view(name=name)(query) for name, query in QUERIES.items()}}


def _materialize(root, name):
    assets = [_assets()[name], dg.AssetSpec("orders"), dg.AssetSpec("customers")]
    run = dg.materialize(assets, QUIET, resources={"io_manager": LakeIOManager(lake=LakeResource(root=root))})
    return run.get_asset_materialization_events()[0].materialization.metadata["lake/refresh"].value


def refresh(clock, root, name, is_forced):
    with clock, patch.object(Costs, "estimate", (lambda *_, **__: None) if is_forced else Costs.estimate):
        kind = _materialize(root, name)
    inputs = (open_table(f"{root}/{each}").scan() for each in ("orders", "customers"))
    expected = QUERIES.get(name, lambda orders, customers: orders)(*inputs)
    assert digest(open_table(f"{root}/{name}").scan()) == digest(expected)
    return kind


def _build(root):
    orders = create_table(root / "orders", SCHEMA, primary_key="id")
    for rows in parts(ROWS, 4_000_000):
        orders.append(rows)
    customers = pl.DataFrame({"customer": np.arange(CUSTOMERS)}).with_columns(tier=pl.col("customer") % 10)
    create_table(root / "customers", customers.schema, primary_key="customer").append(customers)
    for name in _assets():
        _materialize(root, name)


def _scattered(root):
    """Ten million rows are updated, and ten million are deleted."""
    orders = open_table(root / "orders")
    orders.delete(pl.col("id") % 4 == 0)
    orders.update({"quantity": pl.col("quantity") + 1}, where=pl.col("id") % 4 == 1)


def _partners(root):
    """Half of the customers, who have 20 million orders."""
    open_table(root / "customers").update({"tier": pl.col("tier") + 1}, where=pl.col("customer") % 2 == 0)


def large_change(folder):
    """A view would choose a full refresh here, so it is also made to refresh from the changes."""
    for change, names in ((_scattered, _assets()), (_partners, ["joined"])):
        for is_forced in (False, True):
            change(root := built(folder, "large-change", _build))
            for name in (each for each in names if each in QUERIES or not is_forced):
                with worker() as turn:
                    seconds, peak, kind = turn(refresh, root, name, is_forced)
                label = f"20 million rows, {change.__name__[1:]}, {name}"
                print(f"{label:38} {kind:12} {seconds:6.1f} s {peak / 2**20:6.0f} MiB", flush=True)


CASES = [large_change]
