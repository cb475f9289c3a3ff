"""Run the example for a few ticks, and show how little each one reads."""

import dagster as dg
from rich.console import Console
from rich.table import Table

from example_project.definitions import daily_refunds, defs, lake, refunds, revenue, tables
from example_project.finance import book_refund
from example_project.shop import export_events

BATCHES = [1_000_000, 10_000, 10_000, 10_000, 0]
QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}


def main() -> None:
    console, instance = Console(width=100), dg.DagsterInstance.get()
    report = Table("tick", "asset", "refresh", box=None)
    for heading in ("rows read", "input size", "table size", "version", "seconds"):
        report.add_column(heading, justify="right")

    for tick, events in enumerate(BATCHES, start=1):
        if events:
            export_events(events)
        with console.status(f"Tick {tick}: {events:,} new events"):
            run = dg.materialize(tables, resources=defs.resources, run_config=QUIET, instance=instance)
        sizes: dict[str, int] = {}
        for step in run.get_step_success_events():
            [materialization] = run.asset_materializations_for_node(str(step.step_key))
            shown = {name: value.value for name, value in materialization.metadata.items()}
            inputs = [
                pair.partition("=")[0] for pair in str(shown.get("lake/versions_read", "")).split(",") if pair
            ]
            input_rows = sum(sizes[name] for name in inputs) if inputs else None
            report.add_row(
                str(tick) if input_rows is None else "",
                str(step.step_key),
                str(shown["lake/refresh"]),
                "" if input_rows is None else f"{shown['lake/rows_read']:,}",
                "" if input_rows is None else f"{input_rows:,}",
                f"{shown['dagster/row_count']:,}",
                str(shown["lake/version"]),
                f"{step.step_success_data.duration_ms / 1000:.2f}",
            )
            sizes[str(step.step_key)] = int(str(shown["dagster/row_count"]))

    for day in (1, 2):
        book_refund(day)
        dg.materialize([refunds], QUIET, instance, defs.resources, selection=[refunds])  # An observation.
        dg.materialize(
            [refunds, daily_refunds], QUIET, instance, defs.resources, partition_key=f"2025-01-0{day}"
        )

    defs.resolve_job_def("lake_maintenance").execute_in_process(QUIET, instance=instance)
    console.print(report)
    print(lake.table(revenue).scan().sort("region").collect())


if __name__ == "__main__":
    main()
