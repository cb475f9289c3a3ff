"""Which of its inputs' columns a query uses, and which of them each of its own columns comes from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import polars as pl
from polars.exceptions import PolarsError
from polars.io.plugins import register_io_source

from dagster_lake.views.recording import UNION, Query, Step, query_of, run_query
from dagster_lake.views.steps import flat

Origins = dict[str, set[tuple[str, str]]]
"""By column, the inputs and their columns."""


def used_columns(query: Query, schemas: Mapping[str, pl.Schema]) -> dict[str, list[str]]:
    """See what the optimizer wants from sources with no rows. One that it never asks may need all."""
    uses: list[tuple[str, set[str]]] = []

    def probe(name: str) -> pl.LazyFrame:
        asked: set[str] = set()
        uses.append((name, asked))

        def source(names: list[str] | None, predicate: pl.Expr | None, *_: object) -> Iterator[pl.DataFrame]:
            asked.update(
                schemas[name] if names is None else names,
                () if predicate is None else predicate.meta.root_names(),
            )
            yield from ()

        return register_io_source(source, schema=schemas[name])

    try:
        run_query(query, probe).collect()
    except PolarsError:  # If the query is at fault, running it says so.
        uses = [(name, set()) for name, _ in uses]
    used: dict[str, set[str]] = defaultdict(set)
    for name, asked in uses:
        used[name] |= asked or set(schemas[name])
    return {name: [each for each in schemas[name] if each in columns] for name, columns in used.items()}


def column_origins(query: Query, schemas: Mapping[str, pl.Schema]) -> Origins:
    """Where values come from. Columns that only filter or match rows do not count."""

    def empty(name: str) -> pl.LazyFrame:
        return pl.LazyFrame(schema=schemas[name])

    origins: Origins = {name: {(query.source, name)} for name in schemas[query.source]}
    frame, pending = empty(query.source), list[Step]()
    for at, step in enumerate(query.steps):
        pending.append(step)
        result = run_query(Query(query.source, query.steps[: at + 1]), empty)
        if isinstance(result, pl.LazyFrame):
            names = result.collect_schema().names()
            origins = _next_origins(
                origins, frame, pending, names, lambda inner: column_origins(inner, schemas)
            )
            frame, pending = result, []
    return origins


def _next_origins(
    before: Origins, frame: pl.LazyFrame, steps: list[Step], names: list[str], of: Callable[[Query], Origins]
) -> Origins:
    step = steps[0]
    after = {name: set(before.get(name, ())) for name in names}
    others = [of(inner) for each in flat([step.args, dict(step.kwargs)]) if (inner := query_of(each))]
    if step.method == "rename":
        return dict(zip(names, before.values(), strict=True))
    for other in others:
        for name in names:
            if step.method == UNION or name not in before:
                after[name] |= other.get(name) or other.get(
                    name.removesuffix(step.kwargs.get("suffix", "_right")), set()
                )
    if step.method == "unnest":
        unpacked = {origin for name in before.keys() - after.keys() for origin in before[name]}
        return {name: origins or unpacked for name, origins in after.items()}
    for each in (each for each in steps if each.method in {"select", "with_columns", "group_by", "agg"}):
        named = (
            pl.col(value).alias(name) if isinstance(value, str) else value.alias(name)
            for name, value in each.kwargs.items()
            if isinstance(value, str | pl.Expr)
        )
        for expression in (*flat(each.args), *named):
            if isinstance(expression, pl.Expr):
                roots, is_several = expression.meta.root_names(), expression.meta.has_multiple_outputs()
                made = (
                    frame.select(expression).collect_schema()
                    if is_several
                    else [expression.meta.output_name(raise_if_undetermined=False)]
                )
                for name in after.keys() & set(made):
                    # A selector's outputs are named after its columns, with a prefix or a suffix at most.
                    selected = sorted((old for old in before if is_several and old in name), key=len)[-1:]
                    after[name] = {origin for root in (*roots, *selected) for origin in before.get(root, ())}
    return after
