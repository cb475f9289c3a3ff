"""Loading landed files: a large one against Polars' own reader, ten times the size, and many tiny ones."""

import shutil
from pathlib import Path

import dagster as dg
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import digest_at, parts
from benchmarks.soak import QUIET
from dagster_lake import LakeIOManager, LakeResource, build_ingest_asset, open_table

ROWS, TINY_FILES = 500_000, 500


def run(clock, asset, root):
    with clock:
        dg.materialize([asset], QUIET, resources={"io_manager": LakeIOManager(lake=LakeResource(root=root))})
    return f"{root}/rows"


def ingested(clock, landing, root):
    return run(clock, build_ingest_asset("rows", landing), root)


def scanned(clock, landing, root):
    @dg.asset
    def rows():
        return pl.scan_csv(f"{landing}/*.csv", try_parse_dates=True)

    return run(clock, rows, root)


def landed(folder, total, rows_a_file, suffix):
    (landing := Path(folder, f"landing-{total}-{rows_a_file}{suffix}")).mkdir(exist_ok=True)
    for number, rows in enumerate(pl.concat(parts(total)).iter_slices(rows_a_file)):
        write = rows.write_csv if suffix == ".csv" else rows.write_ndjson
        write(landing / f"{number}{suffix}")
    return landing


def compare(folder, name, contenders, check, **options):
    root = folder / "ingested"
    contest(
        name,
        {label: Contender(load, [landing, root]) for label, (load, landing) in contenders.items()},
        before=lambda _: shutil.rmtree(root, ignore_errors=True),
        check=check,
        **options,
    )


def ingest(folder):
    for total in (ROWS, 10 * ROWS):
        landing = landed(folder, total, total, ".csv")
        contenders = {"scan_csv": (scanned, landing), "ours": (ingested, landing)}
        compare(folder, f"One CSV file, {total:,} rows", contenders, digest_at, warm_up=list(contenders))


def ingest_growth(folder):
    def count(uri):
        return open_table(uri).scan().select(pl.len()).collect().item()

    for name, suffix, sizes in (
        ("One JSON file", ".jsonl", {f"{total:,} rows": (total, total) for total in (ROWS // 5, 2 * ROWS)}),
        ("CSV files of 3 rows", ".csv", {f"{n:,} files": (3 * n, 3) for n in (TINY_FILES, 10 * TINY_FILES)}),
    ):
        contenders = {label: (ingested, landed(folder, *each, suffix)) for label, each in sizes.items()}
        compare(folder, name, contenders, count, rounds=1, warm_up=list(contenders)[:1], same=False)


CASES = [ingest, ingest_growth]
