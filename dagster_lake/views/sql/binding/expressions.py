"""Bind an expression."""

import random
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

import polars as pl
from sqlglot import exp

from dagster_lake.views.plan.nodes import SortKey
from dagster_lake.views.plan.trees import col
from dagster_lake.views.sql.algebra.conditions import all_of, any_of
from dagster_lake.views.sql.algebra.rows import ROW_NUMBER, Over
from dagster_lake.views.sql.binding import subqueries
from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.columns import resolved, signature
from dagster_lake.views.sql.scalars import comparisons, nested, times
from dagster_lake.views.sql.scalars.aggregates import AGGREGATES
from dagster_lake.views.sql.scalars.casts import cast
from dagster_lake.views.sql.scalars.functions import FUNCTIONS, negative
from dagster_lake.views.sql.scalars.literals import number_of
from dagster_lake.views.sql.scalars.patterns import like
from dagster_lake.views.sql.scalars.reading import interval_of
from dagster_lake.views.sql.scalars.signatures import Function, check_count, fixed, implicit
from dagster_lake.views.sql.scalars.types import (
    BOOLEAN,
    DATE,
    DOUBLE,
    TEXT,
    TIMESTAMP,
    TIMESTAMPTZ,
    parsed_type,
)
from dagster_lake.views.sql.scalars.values import NULL, Value, constant
from dagster_lake.views.sql.scalars.windows import WINDOW_FUNCTIONS
from dagster_lake.views.sql.syntax.calls import QUERIES, Call, bare, call_of
from dagster_lake.views.sql.syntax.mistakes import (
    MistakeError,
    Syntax,
    check_parts,
    located,
    nearest,
    quoted,
    refused,
)

COMPARISONS = {"eq": "=", "neq": "<>", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
_OPERATORS = {
    **{
        "add": "+",
        "sub": "-",
        "mul": "*",
        "div": "/",
        "intdiv": "//",
        "mod": "%",
        "pow": "pow",
        "dpipe": "||",
    },
    **{"bitwiseand": "&", "bitwiseor": "|", "nullsafeeq": "is", "nullsafeneq": "is not"},
    **dict.fromkeys(("regexplike", "regexpfullmatch", "similarto"), "regexp_full_match"),
}
_CLOCKS = {
    **dict.fromkeys(("now", "get_current_timestamp", "transaction_timestamp"), TIMESTAMPTZ),
    **{"current_date": DATE, "today": DATE, "localtimestamp": TIMESTAMP, "current_localtimestamp": TIMESTAMP},
}
_OF_CLAUSES = ("grouping", "grouping_id", "unnest")
_OF_OTHER_DIALECTS = {
    **{
        "nvl": "coalesce",
        "isnull": "coalesce",
        "iff": "if",
        "iif": "if",
        "getdate": "now",
        "dateadd": "date_add",
    },
    **{"to_char": "strftime", "date_format": "strftime", "to_date": "strptime", "charindex": "strpos"},
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def value_of(block: Block, node: Syntax) -> Value:
    chain = []
    while (
        value := _known(block, node)
    ) is None and node.key in _OPERATORS:  # It can be longer than the stack.
        chain.append(node)
        node = node.this
    if value is None:
        with block.binding.at(node):
            value = _bound(block, node)
    for step in reversed(chain):
        with block.binding.at(step.expression):
            check_parts(step, "this", "expression", "safe", "full_match")
            if step.key.startswith("regexp") and isinstance(step.expression, exp.DPipe):
                raise MistakeError("put brackets around the pattern.")
            value = block.applied(FUNCTIONS[_OPERATORS[step.key]], value, value_of(block, step.expression))
    return value


def truth_of(block: Block, node: Syntax) -> Value:
    with located(node):
        value = value_of(block, node)
        return value if value.dtype == BOOLEAN else block.applied(partial(implicit, to=BOOLEAN), value)


def sort_key(block: Block, ordered: Syntax, value: Value | None = None) -> SortKey:
    with located(ordered):
        check_parts(ordered, "this", "desc", "nulls_first")
        name = block.store(comparisons.in_order(value or value_of(block, ordered.this)))
    return SortKey(name, bool(ordered.args.get("desc")), not ordered.args.get("nulls_first"))


def operands_of(node: Syntax, connector: type[Syntax]) -> list[Syntax]:
    """Of a chain of ANDs, or of ORs."""
    found, waiting = [], [node]
    while waiting:
        if isinstance(each := bare(waiting.pop()), connector):
            waiting += [each.expression, each.this]
        else:
            found.append(each)
    return found


def check_function(name: str) -> None:
    known = [*FUNCTIONS, *AGGREGATES, *WINDOW_FUNCTIONS, *_OF_SYNTAX, *_CLOCKS, *_OF_CLAUSES]
    if name not in known and not name.startswith("percentile_"):
        hint = nearest(_OF_OTHER_DIALECTS.get(name, name), known, likeness=0.75)
        raise MistakeError(f"{refused(f'the function `{name}`').message} {hint}".strip())


def _known(block: Block, node: Syntax) -> Value | None:
    if id(node) in block.known:
        return block.known[id(node)]
    return block.keys.get(signature(block, node)) if block.keys else None


def _bound(block: Block, node: Syntax) -> Value:
    if bind := _BY_KIND.get(node.key):
        return bind(block, node)
    if node.key.startswith(("current", "local")) and block.scope.find([name := node.sql_name()]):
        return resolved(block, exp.column(name), value_of)
    if call := call_of(node):
        return _called(block, call)
    raise refused(quoted(node))


def _of(block: Block, function: Function, *nodes: Syntax) -> Value:
    return block.applied(function, *(value_of(block, each) for each in nodes))


def _called(block: Block, call: Call) -> Value:
    check_function(name := call.name)
    if name.startswith("percentile_"):
        raise MistakeError(f"`{name}` needs WITHIN GROUP.")
    if name in AGGREGATES or name in _OF_CLAUSES:
        raise MistakeError(
            f"`{name}` cannot stand here. Compute it in a subquery, or filter by it with HAVING."
        )
    if name in WINDOW_FUNCTIONS:
        raise MistakeError(f"`{name}` needs an OVER clause.")
    if not call.is_plain:
        raise MistakeError(
            f"`{name}` is no aggregate that a SQL view knows. {nearest(name, AGGREGATES)}".strip()
        )
    if name in _CLOCKS and not call.arguments:
        block.binding.volatile = name
        return cast(
            constant((block.binding.now - _EPOCH) // timedelta(microseconds=1), TIMESTAMPTZ), _CLOCKS[name]
        )
    if bind := _OF_SYNTAX.get(name):
        check_count(name, bind, len(call.arguments), besides=1)
        return bind(block, *call.arguments)
    if name not in FUNCTIONS:
        raise MistakeError(f"`{name}` takes no argument.")
    check_count(name, FUNCTIONS[name], len(call.arguments))
    return _of(block, FUNCTIONS[name], *call.arguments)


def _random(block: Block) -> Value:
    block.binding.volatile, name = "random", block.binding.names.new("random")
    bits = ROW_NUMBER.hash(random.SystemRandom().getrandbits(63)) // 2**11
    block.rows = Over(
        (block.rows,), (), (), {name: bits.cast(DOUBLE, strict=False) * 2.0**-53}, step="random"
    )
    return Value(col(name), DOUBLE)


def _coalesced(block: Block, first: Syntax, *others: Syntax) -> Value:
    values: list[Value] = []
    for node in (first, *others):
        with block.guarded([each.expr.is_null() for each in values]):
            values.append(value_of(block, node))
    return block.applied(comparisons.coalesced, *values)


def _choice(
    block: Block, branches: Sequence[tuple[Callable[[], Value], Syntax]], default: Syntax | None
) -> Value:
    tests, results, missed = list[Value](), list[Value](), list[pl.Expr]()
    for bind_test, result in branches:
        with block.guarded(missed):
            tests.append(bind_test())
        with block.guarded([*missed, tests[-1].expr]):
            results.append(value_of(block, result))
        missed.append(~tests[-1].expr.fill_null(False))
    with block.guarded(missed):
        results.append(NULL if default is None else value_of(block, default))
    return block.applied(
        lambda *values: comparisons.chosen(values[: len(tests)], values[len(tests) :]), *tests, *results
    )


def _case(block: Block, node: Syntax) -> Value:
    subject = node.this and value_of(block, node.this)

    def test(when: Syntax) -> Value:
        return (
            block.applied(FUNCTIONS["="], subject, value_of(block, when))
            if subject
            else truth_of(block, when)
        )

    branches = [(partial(test, each.this), each.args["true"]) for each in node.args["ifs"]]
    return _choice(block, branches, node.args.get("default"))


def _connected(block: Block, node: Syntax) -> Value:
    is_and, values, still_open = isinstance(node, exp.And), list[Value](), list[pl.Expr]()
    for each in operands_of(node, type(node)):
        with block.guarded(still_open):
            values.append(truth_of(block, each))
        still_open.append(values[-1].expr.ne_missing(not is_and))
    return Value((all_of if is_and else any_of)([each.expr for each in values]), BOOLEAN)


def _negation(block: Block, value: Value) -> Value:
    return (
        block.applied(lambda each: Value(~each.expr, BOOLEAN), value)
        if value.is_constant
        else Value(~value.expr, BOOLEAN)
    )


def _level(node: Syntax) -> bool | None:
    """DuckDB takes no chain of equalities, and none of other comparisons."""
    return node.key in ("eq", "neq") if node.key in COMPARISONS else None


def _compared(block: Block, node: Syntax) -> Value:
    test, right = COMPARISONS[node.key], node.expression
    # Releases of the parser differ in how tightly they bind IS.
    is_unclear = isinstance(right, exp.Is | exp.Not) or {node.this.key, right.key} & {
        "nullsafeeq",
        "nullsafeneq",
    }
    if is_unclear or any(_level(each) == _level(node) for each in (node.this, right)):
        raise MistakeError("put brackets around one of these two comparisons.")
    if not isinstance(right, exp.Any | exp.All):
        return _of(block, FUNCTIONS[test], node.this, right)
    left, source, is_all = value_of(block, node.this), bare(right.this), isinstance(right, exp.All)
    if not isinstance(source, QUERIES):
        raise refused(
            f"{quoted(right)} over a list", right, "Use IN, `list_contains`, or a subquery with `unnest`"
        )
    found = subqueries.any_row(
        block, left, subqueries.OPPOSITES[test] if is_all else test, block.subquery(source)
    )
    return _negation(block, found) if is_all else found


def _in(block: Block, node: Syntax) -> Value:
    check_parts(node, "this", "expressions", "query", "field")
    if isinstance(bare(node.this), exp.Tuple):
        raise refused("IN with several columns here", node, "Use EXISTS or NOT EXISTS")
    if query := node.args.get("query"):
        return subqueries.any_row(block, value_of(block, node.this), "=", block.subquery(query))
    if whole := node.args.get("field"):
        return _of(block, nested.contains, whole, node.this)
    if not node.expressions:
        raise MistakeError("IN needs at least one value.")
    return _of(block, comparisons.among, node.this, *node.expressions)


def _is(block: Block, node: Syntax) -> Value:
    if isinstance(node.expression, exp.Null):
        found = _of(block, lambda value: Value(value.expr.is_null(), BOOLEAN), node.this)
    elif isinstance(node.expression, exp.Boolean):
        found = block.applied(FUNCTIONS["is"], truth_of(block, node.this), value_of(block, node.expression))
    else:
        raise refused(quoted(node))
    return _negation(block, found) if node.args.get("negate") else found


def _like(block: Block, node: Syntax, *escape: Syntax) -> Value:
    if not isinstance(node, exp.Like | exp.ILike):
        raise refused("ESCAPE here")
    found = _of(
        block, partial(like, in_any_case=isinstance(node, exp.ILike)), node.this, node.expression, *escape
    )
    return _negation(block, found) if node.args.get("negate") else found


def _between(block: Block, node: Syntax) -> Value:
    check_parts(node, "this", "low", "high")
    return _of(block, comparisons.between, node.this, node.args["low"], node.args["high"])


def _cast(block: Block, node: Syntax) -> Value:
    check_parts(node, "this", "to", "safe")
    return _of(
        block, partial(cast, to=parsed_type(node.to), is_strict=not isinstance(node, exp.TryCast)), node.this
    )


def _negative(block: Block, node: Syntax) -> Value:
    if isinstance(inner := bare(node.this), exp.Literal) and not inner.is_string:
        return number_of(inner.name, is_negative=True)
    return _of(block, negative, inner)


def _interval(block: Block, node: Syntax) -> Value:
    if unit := node.args.get("unit"):
        return _of(block, partial(times.interval, name=unit.sql()), node.this)
    return interval_of(fixed(value_of(block, node.this), TEXT) or "")


def _member(block: Block, node: Syntax) -> Value:
    [index, *more] = node.expressions or [None]
    if more or index is None or index.args.get("step"):
        raise refused(quoted(node))
    if not isinstance(index, exp.Slice):
        return _of(block, nested.member_of, node.this, index)
    ends = index.this or exp.Literal.number(1), index.expression or exp.Neg(this=exp.Literal.number(1))
    return _of(block, nested.sliced, node.this, *ends)


def _field(block: Block, node: Syntax) -> Value:
    if not isinstance(node.expression, exp.Identifier):
        raise refused(f"the call {quoted(node)}", node, "Put the function's name first")
    return _of(block, partial(nested.field_of, name=node.name), node.this)


def _struct(block: Block, *parts: Syntax) -> Value:
    if not parts or not all(isinstance(each, exp.PropertyEQ) for each in parts):
        raise MistakeError("each field of a struct needs a name, as in {'a': 1}.")
    return _packed(block, {each.this.name: each.expression for each in parts})


def _packed(block: Block, fields: dict[str, Syntax]) -> Value:
    return _of(block, lambda *values: nested.packed(dict(zip(fields, values, strict=True))), *fields.values())


def _side_by_side(block: Block, node: Syntax) -> Value:
    raise MistakeError("two texts follow each other. Put a comma or `||` between them.")


def _misplaced_window(block: Block, node: Syntax) -> Value:
    raise MistakeError(
        "a window function cannot stand here. Filter by it with QUALIFY, or compute it in a subquery."
    )


_OF_SYNTAX: dict[str, Callable[..., Value]] = {
    "coalesce": _coalesced,
    "ifnull": lambda block, first, second: _coalesced(block, first, second),
    "if": lambda block, test, then, otherwise: _choice(
        block, [(partial(truth_of, block, test), then)], otherwise
    ),
    "random": _random,
    "struct_pack": _struct,
}
_BY_KIND: dict[str, Callable[[Block, Syntax], Value]] = {
    "column": lambda block, node: resolved(block, node, value_of),
    "paren": lambda block, node: value_of(block, node.this),
    "null": lambda block, node: NULL,
    "boolean": lambda block, node: constant(node.this, BOOLEAN),
    "literal": lambda block, node: (
        constant(node.name, TEXT, is_literal=True) if node.is_string else number_of(node.name)
    ),
    "rawstring": lambda block, node: constant(node.name, TEXT, is_literal=True),
    "neg": _negative,
    "concat": _side_by_side,
    "not": lambda block, node: _negation(block, truth_of(block, node.this)),
    **dict.fromkeys(("and", "or"), _connected),
    **dict.fromkeys(COMPARISONS, _compared),
    **dict.fromkeys(("like", "ilike"), _like),
    "escape": lambda block, node: _like(block, node.this, node.expression),
    **{"in": _in, "is": _is, "between": _between, "case": _case, "cast": _cast, "trycast": _cast},
    **{"interval": _interval, "bracket": _member, "dot": _field, "window": _misplaced_window},
    "attimezone": lambda block, node: _of(block, times.in_zone, node.args["zone"], node.this),
    "array": lambda block, node: _of(block, nested.listed, *node.expressions),
    "struct": lambda block, node: _struct(block, *node.expressions),
    "tuple": lambda block, node: _packed(
        block, {f"v{at}": each for at, each in enumerate(node.expressions, 1)}
    ),
    "exists": lambda block, node: subqueries.exists(block, block.subquery(node.this).rows),
    "subquery": lambda block, node: subqueries.scalar(block, block.subquery(node)),
}
