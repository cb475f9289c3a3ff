"""An explanation lists the steps of the plan, and is that of the next run."""

import random

import dagster as dg
import polars as pl
import pytest

from dagster_lake import InputError, explain_view, lake_asset, lake_view
from tests.checks import data_files_read
from tests.views.grammar import g, k, n, random_rows


def explained_and_run(pipeline, view, *others, partition=None):
    with data_files_read() as read:
        first, *steps = explain_view(view, pipeline.lake, partition_key=partition).splitlines()
    assert not read
    told = pipeline.run(view, *others, select=[view], partition=partition)["view"]
    assert first == f"{told['refresh']}: {told['refresh_reason']}"
    return told["refresh"], steps


def test_an_explanation_is_that_of_the_next_run(pipeline):
    source = pipeline.source("source", random_rows(random.Random(0), 9))
    view = lake_view(name="view")(lambda source: source.filter(k > 0).group_by("g").agg(n.median()))
    kinds = []
    for step in range(3):
        if step == 1:
            source.append(random_rows(random.Random(1), 2))
        kind, steps = explained_and_run(pipeline, view)
        kinds.append(kind)
    assert kinds == ["full", "incremental", "unchanged"]
    assert steps == [
        "1. `source`: reads the changes of (g, k, n).",
        "2. `filter` of 1: works on the changed rows alone.",
        "3. `group_by` of 2: recomputes the touched values of (g), whose rows it looks up in `source`.",
    ]


def test_the_step_that_needs_all_rows_is_named(pipeline):
    pipeline.source("source", random_rows(random.Random(0), 9))
    view = lake_view(name="view")(lambda source: source.filter(k > 0).select(n.median()))
    assert explained_and_run(pipeline, view)[1][-1].startswith("3. `select` of 2: in full, because")


def test_each_partition_is_explained(pipeline):
    partitions = {"partitions_def": dg.StaticPartitionsDefinition(["a", "b"]), "partition_expr": "g"}

    @lake_asset(mode="append", **partitions)
    def source(context):
        return pl.DataFrame({"g": context.partition_key, "n": [1, 2]})

    @lake_view(**partitions)
    def view(context, source):
        return source.filter(g == context.partition_key).group_by("g").agg(n.sum())

    for key in "ab":
        pipeline.run(source, partition=key)
    kinds = [explained_and_run(pipeline, view, source, partition=key)[0] for key in "aab"]
    pipeline.run(source, partition="b")
    assert explain_view(view, pipeline.lake) == explain_view(view, pipeline.lake, partition_key="b")
    kinds.append(explained_and_run(pipeline, view, source, partition="b")[0])
    assert kinds == ["full", "unchanged", "full", "incremental"]
    with pytest.raises(InputError, match="no partition 'c'"):
        explain_view(view, pipeline.lake, partition_key="c")
