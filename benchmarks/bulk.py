"""Scans, bulk writes, compaction, and their memory."""

import shutil

import dagster as dg
import polars as pl

from benchmarks.contest import Contender, contest
from benchmarks.data import SCHEMA, base_table, built, digest_at, parts, reset
from benchmarks.soak import QUIET
from dagster_lake import Changes, LakeIOManager, LakeResource, create_table, lake_asset, open_table


def totals(rows):
    return (
        rows.group_by("region")
        .agg(pl.col("price").sum().round(), pl.col("quantity").sum())
        .sort("region")
        .collect()
        .rows()
    )


def our_scan(clock, uri):
    with clock:
        return totals(open_table(uri).scan())


def polars_scan(clock, uri):
    with clock:
        return totals(pl.scan_parquet(f"{uri}/part-*.parquet"))


def scans(folder):
    def with_dead_rows(uri):
        shutil.copytree(whole, uri)
        open_table(uri).delete("customer % 100 = 0")

    whole = base_table(folder, "delta")
    for name, uri in (("Scan", whole), ("Scan, 1% dead rows", built(folder, "dead", with_dead_rows))):
        contenders = {"Polars": Contender(polars_scan, [uri]), "ours": Contender(our_scan, [uri])}
        contest(name, contenders, rounds=9, warm_up=list(contenders), same=uri == whole)


def our_append(clock, uri):
    rows = pl.concat(parts(10_000_000))
    with clock:
        create_table(uri, SCHEMA).append(rows)
    return uri


def deltalake_append(clock, uri):
    from deltalake import write_deltalake

    rows = pl.concat(parts(10_000_000)).to_arrow()
    with clock:
        write_deltalake(uri, rows)
    return uri


def our_compaction(clock, uri, options=None):
    with clock:
        assert open_table(uri).compact(**options or {}).committed
    return uri


def deltalake_compaction(clock, uri):
    from deltalake import DeltaTable

    with clock:
        DeltaTable(uri).optimize.compact()
    return uri


def writes(folder):
    def small_files(uri):
        table = create_table(uri, SCHEMA, target_size=25_000)
        table.append(next(parts(2_000_000, 2_000_000)))
        table.set_properties({"lake.targetSize": None})
        print(f"{table.snapshot().files().height} small files")

    new, small = folder / "new", built(folder, "small", small_files)
    appends = {"ours": Contender(our_append, [new]), "deltalake": Contender(deltalake_append, [new])}
    contest(
        "Bulk append",
        appends,
        before=lambda _: shutil.rmtree(new, ignore_errors=True),
        check=digest_at,
        warm_up=list(appends),
    )
    packs = {
        "ours": Contender(our_compaction, [small]),
        "deltalake": Contender(deltalake_compaction, [small]),
    }
    contest("Compact 2,000 files", packs, before=lambda _: reset(small), check=digest_at, warm_up=list(packs))


def load(clock, source, root, tags):
    @lake_asset(mode="merge", primary_key="id", sequence_by="updated_at")
    def silver(bronze: Changes):
        return bronze.upserts

    assets, manager = (
        [dg.AssetSpec("bronze", metadata={"uri": source}), silver],
        LakeIOManager(lake=LakeResource(root=root)),
    )
    with clock:
        dg.materialize(assets, QUIET, resources={"io_manager": manager}, tags=tags)
    return f"{root}/silver"


def memory(folder):
    sources = {f"{total // 10**6} million": base_table(folder, "delta", total) for total in (10**7, 10**8)}
    digests = {digest_at(uri) for uri in sources.values()}

    def check(uri):
        assert digest_at(uri) in digests

    for name, tags in (("First load by merge", {}), ("Full refresh", {"lake/full_refresh": "true"})):
        loads = {
            label: Contender(load, [uri, folder / f"{uri.name}.loaded", tags])
            for label, uri in sources.items()
        }
        contest(name, loads, rounds=1, check=check)
    for uri in sources.values():
        shutil.rmtree(folder / f"{uri.name}.loaded")
    for name, options in (("Compact", {}), ("Compact and Z-order", {"zorder_by": ["customer", "price"]})):
        packs = {label: Contender(our_compaction, [uri, options]) for label, uri in sources.items()}
        contest(name, packs, rounds=1, before=lambda label: reset(sources[label]), check=check)


CASES = [scans, writes, memory]
