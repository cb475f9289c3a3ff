"""Tell the run's log that a long step is getting on."""

import time
from contextlib import AbstractContextManager

from dagster_lake.orchestration.compat.step import Step
from dagster_lake.orchestration.execution.step_state import state_of
from dagster_lake.storage.parallel import repeating
from dagster_lake.table.metadata.handle import TableHandle

INTERVAL_SECONDS = 30.0


def reporting_progress(
    step: Step, work: str, written_to: TableHandle | None = None
) -> AbstractContextManager[None]:
    started = time.monotonic()

    def report() -> None:
        rows = sum(source.meter.rows for source in list(state_of(step).sources.values()))
        parts = [
            f"{time.monotonic() - started:.0f} s",
            *([f"{rows:,} rows read"] if state_of(step).sources else []),
        ]
        if written_to and (written_to.format.catalog_name is None or written_to.format.current()):
            parts.append(f"{written_to.store.bytes_written / 2**20:,.0f} MiB written")
        step.context.log.info(f"{work}: {', '.join(parts)}.")

    return repeating(report, INTERVAL_SECONDS)
