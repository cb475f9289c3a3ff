"""Lower `join` and `join_asof`."""

from collections.abc import Mapping, Sequence

import polars as pl

from dagster_lake.views.lowering.arguments import expanded, expressions
from dagster_lake.views.lowering.row_steps import Arguments
from dagster_lake.views.plan.joins import joined, joined_as_of, repeats
from dagster_lake.views.plan.relation import Ordering, Relation
from dagster_lake.views.plan.trees import NotIncrementalError, col, column_name


def join(left: Relation, right: Relation, given: Arguments, after: pl.Schema) -> Relation:
    how, nulls_equal, order = given["how"], given["nulls_equal"], given["maintain_order"] or "none"
    keys = _keys(left, right, given, "on", "left_on", "right_on")
    if how == "right":
        rows, left_names = joined(
            right, left, "left", keys[::-1], nulls_equal=nulls_equal, keeps_order=order == "right"
        )
        right_names = {name: name for name in right.names}
    else:
        rows, right_names = joined(
            left,
            right,
            "inner" if how == "cross" else how,
            keys,
            nulls_equal=nulls_equal,
            keeps_order=order == "left",
        )
        left_names = {name: name for name in left.names}
    if order not in ("none", "right" if how == "right" else "left"):
        rows = rows.ordered(Ordering.LOST)
    for side, key, rule in zip((left, right), keys, given["validate"].split(":"), strict=True):
        if rule == "1":
            rows = rows.unless(repeats(side, key, nulls_equal=nulls_equal))
    if how in ("semi", "anti"):
        return rows
    coalesces = how != "full" if given["coalesce"] is None else given["coalesce"]
    pairs = _merged_pairs(*keys) if coalesces else []
    own = {name: col(left_names[name]) for name in left.names}
    other = {name: col(right_names[name]) for name in right.names}
    for one, two in reversed(pairs):  # Of a key that is given twice, the first partner counts.
        if how == "full":
            own[one] = pl.coalesce(col(left_names[one]), col(right_names[two]))
        if how == "right":
            own.pop(one, None)
        else:
            other.pop(two, None)
    return _named(rows, [*own.values(), *other.values()], after)


def join_asof(left: Relation, right: Relation, given: Arguments, after: pl.Schema) -> Relation:
    [(one, two)] = _merged_pairs(*_keys(left, right, given, "on", "left_on", "right_on")) or [("", "")]
    by = _keys(left, right, given, "by", "by_left", "by_right")
    within = [[column_name(key) or "" for key in keys] for keys in by]
    if not (left.is_sorted_by(one, within[0]) and right.is_sorted_by(two, within[1])):
        raise NotIncrementalError(
            "its `join_asof` depends on the order of rows. Sort both frames by its key first"
        )
    options = {name: given[name] for name in ("strategy", "tolerance", "allow_exact_matches")}
    rows, names = joined_as_of(left, right, by, (one, two), options)
    dropped = {*within[1], *([two] if given["coalesce"] and one == two else [])}
    if len(after) < len(left.names) + len(set(right.names) - dropped):
        dropped.add(two)
    return _named(
        rows,
        [*map(col, left.names), *(col(names[name]) for name in right.names if name not in dropped)],
        after,
    )


def _keys(
    left: Relation, right: Relation, given: Arguments, both: str, *each: str
) -> tuple[list[pl.Expr], list[pl.Expr]]:
    one, other = (given[name] if given[both] is None else given[both] for name in each)
    if one is None:
        return [], []
    return expanded(expressions([one]), left.schema), expanded(expressions([other]), right.schema)


def _merged_pairs(left: Sequence[pl.Expr], right: Sequence[pl.Expr]) -> list[tuple[str, str]]:
    """Polars makes one column of two keys only if all keys are plain columns."""
    pairs = [
        (column_name(one) or "", column_name(other) or "") for one, other in zip(left, right, strict=True)
    ]
    return pairs if all(one and other for one, other in pairs) else []


def _named(rows: Relation, values: Sequence[pl.Expr], after: Mapping[str, pl.DataType]) -> Relation:
    rows = rows.computing(dict(zip(after, values, strict=True)))
    return rows.computing(
        {name: col(name).cast(dtype) for name, dtype in after.items() if rows.node.schema[name] != dtype}
    )
