"""These suites are quick and seeded by default. `make stress` makes them long, and prints their counts."""

import multiprocessing
import os

IS_STRESS = bool(os.environ.get("LAKE_STRESS"))

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["dagster", "dagster_lake.table.api.open", "pytest"])


def report(name, **counts):
    print(f"\n{name}: {', '.join(f'{value} {key}' for key, value in counts.items())}")
