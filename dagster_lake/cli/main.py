"""The commands and their options."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import wraps
from typing import Any

import click
import polars as pl

from dagster_lake.cli import queries, reports
from dagster_lake.cli.output import OUTPUTS, printable, progress, show, show_record, show_summary
from dagster_lake.formats.registry import DEFAULT_FORMAT
from dagster_lake.model.errors import LakeError, error_context
from dagster_lake.model.schema import COMMIT_VERSION
from dagster_lake.model.sizes import byte_size
from dagster_lake.rollback.execution import roll_back
from dagster_lake.rollback.plan import Request
from dagster_lake.rollback.point import Member
from dagster_lake.table.api.open import convert_table, open_table
from dagster_lake.table.api.table import Table
from dagster_lake.table.maintenance.compaction_plan import CompactionPlan, CompactionRule, live_size
from dagster_lake.table.maintenance.restore import restoration
from dagster_lake.table.metadata.handle import TableHandle
from dagster_lake.table.metadata.time_travel import parse_timestamp, resolve_state
from dagster_lake.table.transaction.commit import checked_write_context
from dagster_lake.table.write.quarantine import QUARANTINE_SUFFIX

_Command = Callable[..., None]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class _Session:
    output: str
    storage_options: dict[str, str]
    catalog: dict[str, str]

    def open(self, place: str) -> Table:
        is_name = self.catalog and "/" not in place
        return open_table(place, self.storage_options, catalog=self.catalog if is_name else None)

    def member(self, place: str) -> Member:
        """Its quarantine table and its inputs are looked for beside it."""
        handle = self.open(place)._handle

        def beside(name: str) -> TableHandle:
            if handle.format.catalog_name:
                return TableHandle.in_catalog(self.catalog, name.split("."), self.storage_options)
            return TableHandle.at(name, self.storage_options, handle.format.name)

        within = handle.name[: handle.name.rfind("." if handle.format.catalog_name else "/") + 1]
        return Member(
            place,
            handle,
            lambda: beside(handle.name + QUARANTINE_SUFFIX),
            lambda input: [beside(within + input)],
        )

    def tell(self, result: Any, **more: object) -> None:
        record = asdict(result) | more
        versions = {name: str(record[name]) for name in ("version", "oldest_version") if name in record}
        show_record(record | versions, self.output)


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in each for each in given):
        raise click.BadParameter("write each as KEY=VALUE.")  # It may be a secret, so it is not repeated.
    return {key: value for key, _, value in (each.partition("=") for each in given)}


def _duration(text: str) -> timedelta:
    if not (found := re.fullmatch(r"(\d{1,5})([smhdw])", text)):
        raise click.BadParameter("write it like 7d, 12h or 30m.")
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


def _size(text: str) -> int | None:
    try:
        return byte_size(text)
    except LakeError:
        raise click.BadParameter("write it like 128mb or 2gb.") from None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dagster-lake")
def main() -> None:
    """Query and look after Delta, Iceberg and Hudi tables, in folders or buckets."""


def _command(function: _Command) -> click.Command:
    """Adds the options that all commands have, and turns an error into a message and exit code 1."""

    @click.option("-o", "--output", type=click.Choice(OUTPUTS), default="table", help="How to print.")
    @click.option("--storage-option", multiple=True, callback=_pairs, metavar="KEY=VALUE", help="For fsspec.")
    @click.option("--catalog", multiple=True, callback=_pairs, metavar="KEY=VALUE", help="For PyIceberg.")
    @wraps(function)
    def run(output: str, storage_option: dict[str, str], catalog: dict[str, str], **options: Any) -> None:
        session = _Session(output, storage_option, catalog)
        try:
            with error_context(place := options.pop("table", "")):
                function(session, *([session.open(place)] if place else []), **options)
        except LakeError as error:
            told = str(error).replace("force=True", "--force").replace("`convert_table`", "`convert`")
            raise click.ClickException(printable(told)) from None
        except pl.exceptions.PanicException as error:  # As when a query casts an infinite date to text.
            raise click.ClickException(printable(f"Polars could not evaluate the rows: {error}")) from None

    return main.command()(run)


def _not_empty(text: str) -> str:
    if not text:
        raise click.BadParameter("it is empty.")
    return text


_table = click.argument("table", type=_not_empty)
_version = click.option("--version", help="A version, tag or branch. By default the newest.")
_timestamp = click.option("--timestamp", help="A time, in UTC unless it has a zone.")
_dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")


@_command
@click.argument("query")
def sql(session: _Session, query: str) -> None:
    """Run a SELECT on tables that are named by their place.

    \b
    dagster-lake sql "SELECT region, sum(amount) FROM 'lake/sales' VERSION AS OF 3 GROUP BY region"
    """
    show(queries.query(query, session.open), session.output)


@_command
@_table
@_version
@_timestamp
def describe(session: _Session, table: Table, version: str | None, timestamp: str | None) -> None:
    """Show a table's columns, size and settings."""
    show_record(reports.description(table, resolve_state(table._handle, version, timestamp)), session.output)


@_command
@_table
@click.option("--limit", type=click.IntRange(1), help="Only so many commits.")
def history(session: _Session, table: Table, limit: int | None) -> None:
    """List the commits and their files, newest first."""
    show(reports.history(table, limit), session.output)


@_command
@_table
@_version
@_timestamp
def files(session: _Session, table: Table, version: str | None, timestamp: str | None) -> None:
    """List the files of a version, each under the one that leads to it."""
    state = resolve_state(table._handle, version, timestamp)
    show(reports.files(state, indents=session.output == "table"), session.output)


@_command
@_table
@click.option("--since", help="The version after which to start. By default the table's beginning.")
@click.option("--until", help="The last version. By default the newest.")
@click.option("--all", "each", is_flag=True, help="Each commit's changes, and not their net effect.")
def changes(session: _Session, table: Table, since: str | None, until: str | None, each: bool) -> None:
    """Show the rows that changed between two versions."""
    show(table.changes(since, until, net=not each).frame.cast({COMMIT_VERSION: pl.String}), session.output)


@_command
@_table
@click.argument("other", type=_not_empty)
@click.option("--key", multiple=True, metavar="COLUMN", help="Pairs rows. By default a primary key.")
@click.option("--column", multiple=True, metavar="COLUMN", help="Compare only these columns and the key.")
@click.option(
    "--limit", type=click.IntRange(0), default=5, show_default=True, help="Rows shown of each kind."
)
def diff(
    session: _Session, table: Table, other: str, key: tuple[str, ...], column: tuple[str, ...], limit: int
) -> None:
    """Show how TABLE differs from OTHER: its columns, counts of rows, and samples."""
    with progress("Comparing"):
        summary, sample = reports.difference(
            table._difference(session.open(other), key or None, column or None), limit
        )
    show_summary(summary, sample, session.output)


@_command
@_table
@click.option("--release", metavar="HOLDER", help="First release this holder's hold.")
def holds(session: _Session, table: Table, release: str | None) -> None:
    """List who keeps which version from expiry."""
    if release is not None:
        table.release_hold(release)
    show(reports.holds(table), session.output)


@_command
@_table
@click.option("--target-size", type=_size, metavar="SIZE", help="Of the new files, as in 128mb.")
@click.option("--where", help="Take only files that may hold rows that meet this SQL condition.")
@click.option("--zorder-by", multiple=True, metavar="COLUMN", help="Arrange rows by these columns.")
@click.option("--sort-by", multiple=True, metavar="COLUMN", help="Sort rows by these columns.")
@click.option("--purge", is_flag=True, help="Rewrite every file that has a dead row.")
@click.option("--minor", is_flag=True, help="Only fold delete files and logs.")
@click.option("--max-bytes", type=_size, metavar="SIZE", help="Rewrite no more than this.")
@_dry_run
def compact(session: _Session, table: Table, dry_run: bool, **options: Any) -> None:
    """Pack small files, and those with many dead rows."""
    head = table._handle.head()
    plan = CompactionPlan(head, checked_write_context(table._handle, head), CompactionRule(**options))
    taken = [each for group in plan.groups for each in group.slices]
    if dry_run:
        sizes = {"files_to_rewrite": len(taken), "bytes_to_rewrite": sum(each.size for each in taken)}
        left = {"masks_to_fold": len(plan.remasked), "files_left": plan.files_due - len(taken)}
        show_record({"dry_run": True, **sizes, **left}, session.output)
        return
    with progress("Compacting", int(sum(map(live_size, taken))), lambda: table._handle.store.bytes_written):
        result = table.compact(**options)
    session.tell(result)


@_command
@_table
@click.option(
    "--older-than", type=_duration, default="7d", show_default=True, metavar="AGE", help="As in 12h."
)
@click.option("--keep-last", type=click.IntRange(1), default=1, help="Keep at least so many versions.")
@click.option("--force", is_flag=True, help="Waive the minimum age and the table's retention, never a hold.")
@_dry_run
def expire(session: _Session, table: Table, **options: Any) -> None:
    """Delete old versions, and the files that only they need."""
    with progress("Expiring"):
        result = table.expire(**options)
    session.tell(result, dry_run=options["dry_run"])


@_command
@_table
@_version
@_timestamp
@_dry_run
def restore(
    session: _Session, table: Table, version: str | None, timestamp: str | None, dry_run: bool
) -> None:
    """Commit an earlier version's rows, schema and cursors anew."""
    if version is None and timestamp is None:
        raise click.UsageError("Give --version or --timestamp.")
    wanted = resolve_state(table._handle, version, timestamp)
    with progress("Restoring"):
        result = restoration(table._handle, wanted) if dry_run else table.restore(wanted.version)
    session.tell(result, dry_run=dry_run)


@_command
@click.argument("tables", nargs=-1, required=True, type=_not_empty)
@click.option("--before-run", metavar="RUN_ID", help="The first run to undo, as `history` shows it.")
@click.option("--to", metavar="TIME", help="A time, in UTC unless it has a zone.")
@click.option("--exclude-file", multiple=True, metavar="PATTERN", help="Later ingests leave these files out.")
@click.option(
    "--exclude-loaded-files", is_flag=True, help="They leave out the run's files, or all since --to."
)
@_dry_run
def rollback(
    session: _Session,
    tables: tuple[str, ...],
    before_run: str | None,
    to: str | None,
    exclude_file: tuple[str, ...],
    exclude_loaded_files: bool,
    dry_run: bool,
) -> None:
    """Take several tables back to one consistent point."""
    if (before_run is None) == (to is None):
        raise click.UsageError("Give either --before-run or --to.")
    if exclude_file and exclude_loaded_files:
        raise click.UsageError("Give --exclude-file or --exclude-loaded-files, and not both.")
    request = Request(
        before_run, None if to is None else parse_timestamp(to), exclude_loaded_files or exclude_file
    )
    with progress("Rolling back"):
        result = roll_back(list(map(session.member, tables)), request, None, dry_run=dry_run)
    show(reports.rollback(result), session.output)
    left_out = (f"{each} does not go back, and may keep what is undone." for each in result.left_out)
    for text in [*result.warnings, *left_out]:
        click.echo(printable(text), err=True)


@_command
@click.argument("folder")
@click.option("--format", default=DEFAULT_FORMAT, show_default=True, help="delta or iceberg.")
@click.option("--primary-key", multiple=True, metavar="COLUMN", help="The columns that identify a row.")
def convert(session: _Session, folder: str, format: str, primary_key: tuple[str, ...]) -> None:
    """Make a folder of Parquet files a table, with no copy."""
    with progress("Converting"):
        table = convert_table(folder, format, primary_key or None, storage_options=session.storage_options)
    show_record(reports.description(table, table._handle.head()), session.output)
