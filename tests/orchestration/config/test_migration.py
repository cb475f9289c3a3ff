"""Tables and definitions of the other integrations."""

import subprocess
import sys

import dagster as dg
import polars as pl
import pytest

from dagster_lake import InputError, LakeIOManager, LakeResource
from dagster_lake.orchestration.config.migration import LAYOUTS
from tests.checks import assert_others_agree, tuples
from tests.orchestration.config import peer_writer
from tests.orchestration.harness import QUIET
from tests.services import with_neighbours

SETTINGS = {
    "dagster-deltalake": lambda root: {"root": root},
    "dagster-delta": lambda root: {"root": root, "namespace": "marts"},
    "dagster-polars": lambda root: {"root": root},
    "dagster-iceberg": lambda root: {
        "catalog": {"name": "main", **peer_writer.catalog(root)},
        "namespace": "marts",
    },
}


@pytest.mark.part("neighbours")
def test_their_tables_are_picked_up_in_place(tmp_path):
    environment, roots = with_neighbours(), {layout: tmp_path / layout for layout in LAYOUTS}
    for root in roots.values():
        root.mkdir()
    arguments = [each for pair in roots.items() for each in pair]
    subprocess.run([sys.executable, peer_writer.__file__, *arguments], env=environment, check=True)
    for layout, root in roots.items():
        lake = LakeResource(layout=layout, **SETTINGS[layout](root))
        orders, log = peer_writer.assets(layout, "ours")
        assert tuples(lake.table(log).scan()) == [("theirs",)], layout
        resources = {"io_manager": LakeIOManager(lake=lake)}
        dg.materialize([orders, log], resources=resources, partition_key="2024-01-02", run_config=QUIET)
        assert [v for _, v in tuples(lake.table("eu/shop/orders").scan(), "day", "v")] == [
            "theirs",
            "ours",
        ], layout
        assert tuples(lake.table(log).scan()) == [("ours",)]
        if lake.root:
            assert lake.table("log").uri == lake.table(log).uri
            assert_others_agree(lake.table(orders))


@pytest.mark.parametrize("format", ["delta"])
@pytest.mark.parametrize(
    ("metadata", "read", "ours"),
    [
        ({"write_mode": "append"}, {}, "`mode`"),
        ({"mode": "merge", "merge_predicate": "s.id = t.id"}, {}, "`primary_key`"),
        ({"mode": "ignore"}, {}, "return None"),
        ({"mode": "create_or_replace"}, {}, "schema_mode"),
        ({"overwrite_schema": True}, {}, "schema_mode"),
        ({"delta_write_options": {"predicate": "id = 1"}}, {}, "schema_mode"),
        ({}, {"table_version": 0}, "`version`"),
        ({}, {"predicate": "id = 1"}, "`where`"),
    ],
)
def test_their_keys_fail_with_our_names_and_nothing_is_written(pipeline, metadata, read, ours):
    pipeline.source("source", pl.DataFrame({"id": [1]}))
    asset = dg.asset(name="out", metadata=metadata, ins={"source": dg.AssetIn(metadata=read)})(
        lambda source: source
    )
    with pytest.raises(InputError, match=ours):
        pipeline.run(asset)
    assert pipeline.rows("out") is None
