"""The settings that say how a table is maintained."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any

import dagster as dg
from pydantic import Field
from typing_extensions import TypedDict

from dagster_lake.model.column_names import names_of
from dagster_lake.model.errors import InputError
from dagster_lake.model.keyword_options import Default, options_of
from dagster_lake.orchestration.config.dagster_arguments import AssetName
from dagster_lake.orchestration.config.validation import check_names, validated
from dagster_lake.table.maintenance.compaction_plan import CompactionRule
from dagster_lake.table.maintenance.expire import MINIMUM_AGE


class Policy(TypedDict, total=False):
    target_size: Annotated[int | None, Field(gt=0)]
    """The size of compacted files, in bytes. By default the table's own, or 128 MiB."""
    zorder_by: str | list[str] | None
    """The columns by which compaction arranges rows, so that a filter on any of them skips files."""
    purge: Annotated[bool, Default(False)]
    """Whether compaction rewrites every file that has a deleted row."""
    max_bytes: Annotated[int | None, Field(gt=0)]
    """The most that one compaction rewrites."""
    on_spark: Annotated[bool, Default(False)]
    """Whether Spark's executors do the compaction."""
    older_than: Annotated[timedelta, Field(ge=timedelta(0)), Default(timedelta(days=7))]
    """A version expires this long after the next one replaced it."""
    keep_last: Annotated[int, Field(gt=0), Default(1)]
    """How many of the newest versions never expire."""
    orphans_older_than: Annotated[timedelta | None, Field(ge=timedelta(0)), Default(timedelta(days=3))]
    """The age at which the files of failed writers are deleted."""
    force: Annotated[bool, Default(False)]
    """Whether to overrule the minimum age of an hour, and the table's own retention properties."""
    max_small_files: Annotated[int, Field(ge=0), Default(50)]
    """With more small files than this, the health check warns and the sensor starts a compaction."""
    max_dead_share: Annotated[float, Field(ge=0, le=1), Default(0.2)]
    """With a larger share of deleted rows, the health check warns and the sensor starts a compaction."""
    max_old_versions: Annotated[int, Field(ge=0), Default(100)]
    """With more versions than this that could expire, the sensor starts an expiry."""
    max_lag: Annotated[timedelta, Default(timedelta(days=1))]
    """If a consumer leaves a change waiting for longer than this, the health check warns."""


Policies = Mapping[Any, Policy] | Sequence[tuple[AssetName | dg.AssetSelection, Policy]]


def parse_policy(settings: Mapping[str, Any]) -> Policy:
    check_names(settings, options_of(Policy), "maintenance setting")
    policy = validated(Policy, settings, strict=True)
    for name, age in (
        ("older_than", policy["older_than"]),
        ("orphans_older_than", policy["orphans_older_than"]),
    ):
        if age is not None and age < MINIMUM_AGE and not policy["force"]:
            raise InputError(f"maintenance needs `{name}` of an hour or more. Give that, or force=True.")
    return policy


def compaction_rule(policy: Policy) -> CompactionRule:
    zorder_by = names_of(policy["zorder_by"])
    return CompactionRule(
        policy["target_size"], zorder_by=zorder_by, purge=policy["purge"], max_bytes=policy["max_bytes"]
    )
