"""Spell a plain `LazyFrame.sql` as other calls. Polars parses each expression, so it keeps its meaning."""

import re
from collections.abc import Sequence
from itertools import pairwise

import polars as pl
from polars.exceptions import PolarsError
from sqlglot import TokenType, tokenize
from sqlglot.errors import TokenError

from dagster_lake.model.errors import InputError
from dagster_lake.model.filters.predicate import condition
from dagster_lake.views.lowering.arguments import expanded
from dagster_lake.views.lowering.recording import MethodCall
from dagster_lake.views.plan.trees import NotIncrementalError, col, column_name, no_rows, unnamed

_CLAUSES = ("SELECT", "DISTINCT", "FROM", "WHERE", "GROUP_BY", "HAVING", "ORDER_BY", "LIMIT")
_OTHER_CLAUSES = {"EXCEPT", "FETCH", "INTERSECT", "OFFSET", "QUALIFY", "UNION", "WINDOW", "WITH", "ON"}
_SORT_KEY = re.compile(r'(\w+|"[^"]+")(?:\s+(ASC|DESC))?(?:\s+NULLS\s+(FIRST|LAST))?', re.IGNORECASE)
_NOT_PLAIN = (
    "it uses `sql` for more than one plain SELECT, which cannot be followed. Use `build_sql_view` for that"
)

_Steps = list[Sequence[MethodCall]]


def sql_steps(call: MethodCall, schema: pl.Schema) -> _Steps:
    given = call.arguments()
    try:
        clauses = _clauses(given["query"])
        _require(clauses.get("FROM") == [given["table_name"]])
        return _steps(clauses, schema, call.apply(no_rows(schema)))
    except (InputError, PolarsError, TokenError, IndexError, KeyError, ValueError):
        raise NotIncrementalError(_NOT_PLAIN) from None


def _require(is_plain: object) -> None:
    if not is_plain:
        raise NotIncrementalError(_NOT_PLAIN)


def _clauses(text: str) -> dict[str, list[str]]:
    """The text of each clause, split at its commas."""
    tokens, depth = [each for each in tokenize(text) if each.token_type != TokenType.SEMICOLON], 0
    clauses: dict[str, list[list[int]]] = {}
    for at, token in enumerate(tokens):
        kind = token.token_type.name
        _require((kind == "SELECT") == (at == 0) and (depth or kind not in _OTHER_CLAUSES))
        if kind in _CLAUSES and not depth:
            _require(kind not in clauses)
            clauses[kind] = parts = [list[int]()]
        elif kind == "COMMA" and not depth:
            parts.append([])
        else:
            parts[-1] += token.start, token.end + 1
            depth += (kind in ("L_PAREN", "L_BRACKET")) - (kind in ("R_PAREN", "R_BRACKET"))
    _require(all(_CLAUSES.index(one) < _CLAUSES.index(other) for one, other in pairwise(clauses)))
    return {kind: [text[each[0] : each[-1]] for each in parts if each] for kind, parts in clauses.items()}


def _steps(clauses: dict[str, list[str]], schema: pl.Schema, result: pl.LazyFrame) -> _Steps:
    names, own_plan = result.collect_schema().names(), result.explain(optimized=False)

    def parsed(text: str) -> list[pl.Expr]:
        """Only if it is what Polars makes of it within the query."""
        values = list(map(unnamed, expanded([pl.all() if text == "*" else pl.sql_expr(text)], schema)))
        for each in values:
            alone = no_rows(schema).select(each).explain(optimized=False).splitlines()[0]
            _require(column_name(each) or alone.removeprefix("SELECT [").removesuffix("]") in own_plan)
        return values

    values = [value for each in [*clauses["SELECT"], *clauses.get("DISTINCT", ())] for value in parsed(each)]
    items = dict(zip(names, values, strict=True))
    steps: _Steps = [[_call("filter", condition(each, schema))] for each in clauses.get("WHERE", ())]
    if "GROUP_BY" in clauses:
        keys = []
        for each in clauses["GROUP_BY"]:
            keys.append(items[name] if (name := _item(each, names)) else parsed(each)[0])
            _require(
                each.isdigit() or name not in schema or column_name(keys[-1]) == name
            )  # Else it is either.
        steps += _grouped(
            items, keys, [value for each in clauses.get("HAVING", ()) for value in parsed(each)]
        )
    else:
        _require("HAVING" not in clauses and any(each.meta.root_names() for each in values))
        steps.append([_call("select", [value.alias(name) for name, value in items.items()])])
    _require(len(clauses.get("LIMIT", ())) <= 1)
    if "DISTINCT" in clauses:
        steps.append([_call("unique", maintain_order=True)])
    if "ORDER_BY" in clauses:
        steps.append([_sort(clauses["ORDER_BY"], names)])
    return [*steps, *([_call("head", int(each))] for each in clauses.get("LIMIT", ()))]


def _call(method: str, *args: object, **kwargs: object) -> MethodCall:
    return MethodCall(method, args, kwargs)


def _item(text: str, names: Sequence[str]) -> str | None:
    """The column of the result that a number or a name stands for."""
    name = names[int(text) - 1] if text.isdigit() else text.strip('"')
    return name if name in names else None


def _grouped(items: dict[str, pl.Expr], keys: Sequence[pl.Expr], tests: Sequence[pl.Expr]) -> _Steps:
    _require(
        all(each.meta.root_names() for each in keys)
        and not any(".over(" in str(each) for each in items.values())
    )
    by = {f"_lake_0_key{at}": key for at, key in enumerate(keys)}
    old = {
        name: next((own for own, key in by.items() if key.meta.eq(value)), name)
        for name, value in items.items()
    }
    aggregates = [value.alias(name) for name, value in items.items() if old[name] == name]
    return [
        [_call("group_by", **by), *(_call("having", each) for each in tests), _call("agg", aggregates)],
        [_call("select", [col(own).alias(name) for name, own in old.items()])],
    ]


def _sort(keys: Sequence[str], names: Sequence[str]) -> MethodCall:
    by, descending, nulls_last = [], [], []
    for key in keys:
        if not (found := _SORT_KEY.fullmatch(key)) or not (name := _item(found[1], names)):
            raise NotIncrementalError(_NOT_PLAIN)
        by.append(col(name))
        descending.append((found[2] or "").upper() == "DESC")
        nulls_last.append(found[3].upper() == "LAST" if found[3] else not descending[-1])
    return _call("sort", by, descending=descending, nulls_last=nulls_last)
