"""`python -m benchmarks [case ...]`. With BENCH_FOLDER, the tables are kept there for the next run."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks import buckets, bulk, ingest, large_change, merge, metadata, on_spark, pipelines, tpch, zorder

CASES = {
    case.__name__: case
    for module in (merge, pipelines, tpch, large_change, bulk, ingest, metadata, buckets, zorder, on_spark)
    for case in module.CASES
}

if __name__ == "__main__":  # A spawned process imports this module too.
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "DAGSTER_DISABLE_TELEMETRY": "true"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("BENCH_FOLDER", scratch)).resolve()
        folder.mkdir(exist_ok=True)
        for name in sys.argv[1:] or CASES:
            CASES[name](folder)
