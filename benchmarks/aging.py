"""What a tick costs in a bucket as the tables grow old: an hour for each tick, on a simulated clock."""

import argparse
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from statistics import mean
from unittest.mock import patch

import dagster as dg
import polars as pl
import time_machine
from fsspec.asyn import sync_wrapper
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
            # A listing can show a file before its put has returned.
            each["LastModified"] = written.get(each.get("Key") or asked["Key"], datetime.now(UTC))
        return reply

    def true_time():
        return time_machine.escape_hatch.datetime.datetime.now(UTC).replace(tzinfo=None)

    with (
        time_machine.travel(datetime.now(UTC)) as clock,
        patch.object(S3FileSystem, "_call_s3", timed),
        patch.object(S3FileSystem, "call_s3", sync_wrapper(timed)),  # It wraps the method as it was defined.
        patch("botocore.auth.get_current_datetime", true_time),
    ):
        yield clock, traffic


class Pipeline:
    """Its ticks skip Dagster's executor, whose cost would hide a rise in ours."""

    def __init__(self, options, format, traffic):
        self.runner = PipelineBelowDagster(f"s3://tables/{uuid.uuid4().hex}", format, storage_options=options)
        self.tables, self.ticks, self.traffic = pipeline(lambda: self.ticks), 0, traffic
        upkeep = build_maintenance_defs(self.tables, "0 0 * * *")
        defs = dg.Definitions.merge(dg.Definitions(self.tables, resources=self.runner.resources), upkeep)
        self.upkeep = defs.resolve_job_def(upkeep.schedules[0].job_name)

    def tick(self, *, has_upkeep):
        """Its requests, bytes and seconds of the processor."""
        self.traffic.clear()
        started = time.process_time()
        self.runner.run(*self.tables)
        cost = self.traffic["requests"], self.traffic["bytes"], time.process_time() - started
        if self.ticks % TICKS_A_DAY == TICKS_A_DAY - 1:
            self.runner.lake.table("bronze").delete(
                f"at < {(self.ticks - BRONZE_DAYS * TICKS_A_DAY) * BATCH}"
            )
            if has_upkeep:
                self.upkeep.execute_in_process(QUIET, self.runner.instance)
            self.runner.instance.wipe()  # Dagster's own event log is not what is measured.
        self.ticks += 1
        return cost

    def storage(self):
        sizes = [
            each.size for key in self.tables for each in stored_files(self.runner.lake.table(key)._handle)
        ]
        return f"{len(sizes):,} files, {sum(sizes):,} bytes"

    def check(self):
        stored = self.runner.lake.table("gold").scan().collect().sort(pl.all())
        assert stored.equals(totals(expected_orders(self.ticks)).sort(pl.all()))


def compare(options, format, ticks, *, has_upkeep):
    """A machine's speed drifts, so a young pipeline's second 100 ticks alternate with the old one's last."""
    with simulated_clock() as (clock, traffic):
        pipelines, costs = [Pipeline(options, format, traffic) for _ in ("old", "young")], [[], []]
        for tick in range(ticks):
            clock.shift(timedelta(days=1) / TICKS_A_DAY)
            for each, own in zip(pipelines[: 1 + (tick >= ticks - 200)], costs, strict=False):
                if tick >= ticks - 100:
                    MEMORY.clear()  # As in a new process.
                own.append(each.tick(has_upkeep=has_upkeep))
            if (tick + 1) % (10 * TICKS_A_DAY) == 0:
                print(f"{format} after {tick + 1} ticks: {pipelines[0].storage()}", flush=True)
        for label, each, own in zip(("last", "second"), pipelines, costs, strict=True):
            each.check()
            requests, size, seconds = map(mean, zip(*own[-100:], strict=True))
            print(
                f"{format}, {label} 100: {requests:.0f} requests, {size:,.0f} bytes, {seconds:.2f} s",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["delta", "iceberg", "hudi"])
    parser.add_argument("--ticks", type=int, default=2000)
    parser.add_argument("--no-upkeep", action="store_true")
    given = parser.parse_args()
    with services.bucket("s3") as options:
        for format in given.formats:
            compare(options, format, given.ticks, has_upkeep=not given.no_upkeep)


if __name__ == "__main__":
    main()
