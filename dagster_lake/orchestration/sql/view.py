"""A view whose query is SQL."""

import inspect
import keyword
import re
from collections.abc import Mapping
from typing import Any, Unpack

import dagster as dg
import polars as pl

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.orchestration.assets.decorators import MOST_KINDS, lake_view
from dagster_lake.orchestration.compat.step import current_step
from dagster_lake.orchestration.config.dagster_arguments import AssetKeyLike, NamelessArguments, key_of
from dagster_lake.orchestration.config.options import CheckOptions, IncrementalOption, ViewOptions
from dagster_lake.orchestration.config.validation import check_names, refuse_options
from dagster_lake.orchestration.execution.step_state import planning
from dagster_lake.orchestration.sql.header import header_options
from dagster_lake.views.sql.query import check_text
from dagster_lake.views.sql.result import sql_result
from dagster_lake.views.sql.syntax.lineage import column_origins
from dagster_lake.views.sql.syntax.mistakes import MistakeError
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText

SQL = "lake/sql"
_RESERVED = re.compile(
    r"_*context_*|_|conf(ig)?|meta|((in|out)put_)?arg_dict|dict|int|bool|float|str|(in|out)put|type"
)
"""Dagster allows no input one of these names."""


class SqlViewOptions(ViewOptions, CheckOptions, IncrementalOption, NamelessArguments):
    pass


@showing_options
def build_sql_view(name: AssetKeyLike, sql: str, **options: Unpack[SqlViewOptions]) -> dg.AssetsDefinition:
    """Define an asset whose table always equals a SQL query, with the meaning that it has in DuckDB.

    It is a `lake_view` in every other way, and takes the same options. `ins` is by the names of its tables.

    Args:
        name: The asset's key, as in "revenue" or "sales/revenue".
        sql: One SELECT. Its tables are assets: `sales.orders` is the asset "sales/orders".

    Example::

        revenue = build_sql_view("revenue", "SELECT region, sum(amount) AS amount FROM orders GROUP BY 1")
    """
    key = prefixed(key_of(name), options)
    with error_context(key.to_user_string()):
        if not isinstance(sql, str):
            raise InputError(
                f"its query is a {type(sql).__name__}. Give it the text, or use `build_sql_views`."
            )
        text = SqlText(sql)
        return sql_view(key, text, {**header_options(text), **options}, {})


def prefixed(key: dg.AssetKey, options: Mapping[str, Any]) -> dg.AssetKey:
    return dg.AssetKey([*(key_of(prefix).path if (prefix := options.get("key_prefix")) else ()), *key.path])


def sql_view(
    key: dg.AssetKey, text: SqlText, given: Mapping[str, Any], neighbours: Mapping[TableName, dg.AssetKey]
) -> dg.AssetsDefinition:
    """`neighbours` are keys by their names in lower case."""
    refuse_options(given, ["name", "key"], "a SQL view")
    check_text(text)
    options = {name: value for name, value in given.items() if name != "key_prefix"}
    ins = _inputs(key, text, options.get("ins") or {}, neighbours)
    names = _input_names(text)

    def view(**frames: pl.LazyFrame) -> pl.LazyFrame:
        with error_context(key.to_user_string()), planning(current_step()):
            return sql_result(text, names, {name: each.lazy() for name, each in frames.items()})

    parameter = inspect.Parameter
    view.__annotations__ = dict.fromkeys([*names.values(), "return"], pl.LazyFrame)
    vars(view)["__signature__"] = inspect.Signature(
        [
            parameter(name, parameter.POSITIONAL_OR_KEYWORD, annotation=pl.LazyFrame)
            for name in names.values()
        ],
        return_annotation=pl.LazyFrame,
    )
    with text.placing_mistakes():
        lineage = {
            name: [
                dg.TableColumnDep(each, column)
                for each, column in sorted((_key(ins[table]), column) for table, column in own)
            ]
            for name, own in column_origins(text.tree).items()
        }
    fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text.text))])
    metadata: dict[str, Any] = {SQL: dg.MetadataValue.md(f"{fence}sql\n{text.text.strip()}\n{fence}")}
    if lineage:
        metadata["dagster/column_lineage"] = dg.MetadataValue.column_lineage(dg.TableColumnLineage(lineage))
    if len(kinds := set(options.get("kinds") or ())) < MOST_KINDS - 1 and not options.get("compute_kind"):
        options["kinds"] = {*kinds, "sql"}
    options |= {
        "ins": {names[table]: each for table, each in ins.items()},
        "metadata": metadata | dict(options.get("metadata") or {}),
    }
    try:
        return lake_view(view, **{**options, "key": key})
    except dg.DagsterInvalidDefinitionError as error:
        raise InputError(f"Dagster cannot make an asset of {text.place(None)}: {error}") from None
    except InputError as error:
        raise InputError(f"{text.file}: {error.message}" if text.file else error.message) from None


def _key(input: dg.AssetIn) -> dg.AssetKey:
    assert input.key is not None
    return input.key


def _inputs(
    own: dg.AssetKey,
    text: SqlText,
    given: Mapping[str, dg.AssetIn],
    neighbours: Mapping[TableName, dg.AssetKey],
) -> dict[TableName, dg.AssetIn]:
    by_name = {".".join(re.split("[./]", name)).lower(): each for name, each in given.items()}
    check_names(
        by_name, [".".join(table).lower() for table in text.tables], "table in its query, for `ins`, called"
    )
    ins: dict[TableName, dg.AssetIn] = {}
    with text.placing_mistakes():
        for table, node in text.tables.items():
            input = by_name.get(".".join(table).lower(), dg.AssetIn())
            named = neighbours.get(tuple(map(str.lower, table)), dg.AssetKey(table))
            if named == own:  # Under a prefix, a file may have the name of the table that it reads.
                named = dg.AssetKey(table)
            key = input.key or dg.AssetKey([*(input.key_prefix or ()), *named.path])
            if key == own and input.partition_mapping is None:
                raise MistakeError("a view cannot read itself. Give it another name than its table.", node)
            if any(each.key == key for each in ins.values()):
                raise MistakeError(
                    f"the asset {key.to_user_string()!r} has two names here. Spell it one way.", node
                )
            ins[table] = input._replace(key=key, key_prefix=None)
    return ins


def _input_names(text: SqlText) -> dict[TableName, str]:
    names: dict[TableName, str] = {}
    for table in sorted(text.tables):
        name = re.sub(r"^(?=\d)|-", "_", "_".join(table))
        while name in names.values() or _RESERVED.fullmatch(name) or keyword.iskeyword(name):
            name += "_table"
        names[table] = name
    return {table: names[table] for table in text.tables}
