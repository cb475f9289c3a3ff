import inspect
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from dagster_lake import lake_view
from tests.views.tpch import QUERIES

KEYS = {"orders": "o_orderkey", "lineitem": "l_orderkey", "customer": "c_custkey"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tpch")
    program = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([program, "parquet", "--scale-factor", "0.01", "--output-dir", folder], check=True)
    return {path.stem: pl.read_parquet(path) for path in folder.glob("*.parquet") if "part" not in path.stem}


@pytest.mark.part("pipelines")
def test_tpch_views_follow_inserts_and_deletes(pipeline, data):
    def share(name, number):
        return pl.col(KEYS[name]) // 7 % 20 == number

    tables = {
        name: pipeline.source(
            name, rows.remove(share(name, 0)) if name in KEYS else rows, row_updates="merge_on_read"
        )
        for name, rows in data.items()
    }
    views = [lake_view(incremental="require")(query) for query in QUERIES]
    pipeline.run(*views)
    for name in KEYS:
        tables[name].append(data[name].filter(share(name, 0)))
        tables[name].delete(share(name, 1))
    told = pipeline.run(*views)
    for query in QUERIES:
        assert told[query.__name__]["refresh"] == "incremental"
        expected = query(
            *(tables[name].scan().collect().lazy() for name in inspect.signature(query).parameters)
        )
        actual = pipeline.lake.table(query.__name__).scan()
        assert actual.collect().height
        assert_frame_equal(actual, expected, check_row_order=False, check_dtypes=False, rel_tol=1e-12)
