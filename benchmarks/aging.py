"""What a tick costs in a bucket as the tables grow old: an hour for each tick, on a simulated clock."""

import argparse
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from unittest.mock import patch

import dagster as dg
import polars as pl
import time_machine
from s3fs import S3FileSystem

from benchmarks.soak import BATCH, QUIET, expected_orders, pipeline, totals
from dagster_lake import build_maintenance_defs
from dagster_lake.storage.cache.memory import MEMORY
from dagster_lake.table.maintenance.orphans import stored_files
from tests import services
from tests.orchestration.below_dagster import PipelineBelowDagster

TICKS_A_DAY, BRONZE_DAYS = 24, 2


@contextmanager
def simulated_clock():
    """Yields the clock and the traffic. Files have the clock's times, but signatures have true ones."""
    written, traffic, call = {}, Counter(), S3FileSystem._call_s3

    async def timed(fs, method, *arguments, **asked):
        traffic["requests"] += 1
        reply = await call(fs, method, *arguments, **asked)
        traffic["bytes"] += len(asked.get("Body", b""))
        if method != "head_object":
            traffic["bytes"] += int(reply["ResponseMetadata"]["HTTPHeaders"].get("content-length", 0))
        if method in ("put_object", "complete_multipart_upload"):
            written[asked["Key"]] = datetime.now(UTC)
        for each in reply.get("Contents", [reply] if method == "head_object" else []):
            each["LastModified"] = written[each.get("Key") or asked["Key"]]
        return reply

    def true_time():
        return time_machine.escape_hatch.datetime.datetime.now(UTC).replace(tzinfo=None)

    with (
        time_machine.travel(datetime.now(UTC)) as clock,
        patch.object(S3FileSystem, "_call_s3", timed),
        patch("botocore.auth.get_current_datetime", true_time),
    ):
        yield clock, traffic


def aged(options, format, ticks, *, has_upkeep):
    """Yields a row for each run. Ticks skip Dagster's executor, whose cost would hide a rise in ours."""
    runner = PipelineBelowDagster(f"s3://tables/{uuid.uuid4().hex}", format, storage_options=options)
    lake, tables = runner.lake, pipeline(lambda: tick)
    bronze, _, gold = tables
    upkeep = build_maintenance_defs(tables, "0 0 * * *")
    defs = dg.Definitions.merge(dg.Definitions(tables, resources=runner.resources), upkeep)
    jobs = {
        "tick": partial(runner.run, *tables),
        "upkeep": partial(
            defs.resolve_job_def(upkeep.schedules[0].job_name).execute_in_process, QUIET, runner.instance
        ),
    }

    def run(job):
        if tick // 100 in (1, ticks // 100 - 1):  # Those that are compared start as a new process would.
            MEMORY.clear()
        traffic.clear()
        started = time.process_time()
        jobs[job]()
        return {"job": job, "tick": tick, **traffic, "seconds": time.process_time() - started}

    with simulated_clock() as (clock, traffic):
        for tick in range(ticks):
            clock.shift(timedelta(days=1) / TICKS_A_DAY)
            yield run("tick")
            if tick % TICKS_A_DAY == TICKS_A_DAY - 1:
                lake.table(bronze).delete(f"at < {(tick - BRONZE_DAYS * TICKS_A_DAY) * BATCH}")
                if has_upkeep:
                    yield run("upkeep")
                runner.instance.wipe()  # Dagster's own event log is not what is measured.
            if tick % (10 * TICKS_A_DAY) == 10 * TICKS_A_DAY - 1:
                sizes = [each.size for table in tables for each in stored_files(lake.table(table)._handle)]
                yield {"job": "storage", "tick": tick, "files": len(sizes), "bytes": sum(sizes)}
        stored = lake.table(gold).scan().collect().sort(pl.all())
        assert stored.equals(totals(expected_orders(ticks)).sort(pl.all()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["delta", "iceberg", "hudi"])
    parser.add_argument("--ticks", type=int, default=2000)
    parser.add_argument("--no-upkeep", action="store_true")
    given = parser.parse_args()
    with services.bucket("s3") as options:
        for format in given.formats:
            rows = []
            for row in aged(options, format, given.ticks, has_upkeep=not given.no_upkeep):
                rows.append(row)
                if row["job"] == "storage":
                    print(
                        f"{format} at tick {row['tick'] + 1}:", row["files"], "files,", row["bytes"], "bytes"
                    )
                if row["job"] == "tick" and row["tick"] % 100 == 99:
                    last = pl.from_dicts(rows, infer_schema_length=None).filter(
                        pl.col("tick") > row["tick"] - 100
                    )
                    means = last.group_by("job").agg(pl.mean("requests", "bytes", "seconds").round(2))
                    print(
                        f"{format} to tick {row['tick'] + 1}:",
                        *means.remove(job="storage").sort("job").rows(),
                        flush=True,
                    )


if __name__ == "__main__":
    main()
