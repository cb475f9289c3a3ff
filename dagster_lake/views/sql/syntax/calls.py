"""A call of a function, in whichever form the parser has given it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, check_parts, quoted, refused

_OWN_NODES = {
    "argmax": ("arg_max", "this", "expression"),
    "argmin": ("arg_min", "this", "expression"),
    "ceil": ("ceil", "this"),
    "chr": ("chr", "expressions"),
    "currentdate": ("current_date",),
    "currenttimestamp": ("now",),
    "floor": ("floor", "this"),
    "groupconcat": ("string_agg", "this", "separator"),
    "if": ("if", "this", "true", "false"),
    "localtimestamp": ("localtimestamp",),
    "max": ("max", "this", "expressions"),
    "min": ("min", "this", "expressions"),
    "percentilecont": ("quantile_cont", "this", "expression"),
    "percentiledisc": ("quantile_disc", "this", "expression"),
    "quantile": ("quantile", "this", "quantile"),
    "strposition": ("strpos", "this", "substr"),
    "substring": ("substring", "this", "start", "length"),
    "unnest": ("unnest", "expressions"),
}
_WITHIN_GROUP = {"percentile_cont": "quantile_cont", "percentile_disc": "quantile_disc", "mode": "mode"}
QUERIES = exp.Select, exp.SetOperation, exp.Subquery, exp.Values


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Sequence[Syntax]
    is_distinct: bool = False
    order: Sequence[Syntax] = ()
    filter: Syntax | None = None
    ignores_nulls: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.is_distinct or self.order or self.filter or self.ignores_nulls)

    @property
    def parts(self) -> list[Syntax]:
        return [*self.arguments, *self.order, *filter(None, [self.filter])]


def call_of(node: Syntax) -> Call | None:
    if isinstance(node, exp.Filter | exp.IgnoreNulls | exp.RespectNulls | exp.WithinGroup):
        if (call := call_of(node.this)) is None:
            raise MistakeError(f"{quoted(node)} is not a call of an aggregate.", node)
        return _wrapped(call, node)
    if isinstance(node, exp.Anonymous):
        return _unwrapped(Call(node.name.lower(), node.expressions))
    if isinstance(node, exp.Extract):
        return Call("date_part", [exp.Literal.string(node.name), node.expression])
    if node.key == "dayofweek":
        return Call(
            "date_part", [exp.Literal.string("dow" if node.args.get("zero_based") else ""), node.this]
        )
    if isinstance(node, exp.Trim):
        name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.args.get("position") or "", "trim")
        return Call(name, list(filter(None, [node.this, node.expression])))
    if node.key not in _OWN_NODES or (
        isinstance(node, exp.If) and isinstance(node.parent, exp.Case) and node.arg_key == "ifs"
    ):
        return None
    name, *keys = _OWN_NODES[node.key]
    check_parts(node, *keys)
    parts = (node.args.get(key) for key in keys)
    return _unwrapped(
        Call(name, [each for part in parts if part for each in (part if isinstance(part, list) else [part])])
    )


def _wrapped(call: Call, node: Syntax) -> Call:
    if isinstance(node, exp.Filter):
        return replace(call, filter=node.expression.this)
    if not isinstance(node, exp.WithinGroup):
        return replace(call, ignores_nulls=isinstance(node, exp.IgnoreNulls))
    [key, *more] = node.expression.expressions
    if call.name not in _WITHIN_GROUP or more or key.args.get("desc"):
        raise refused(f"WITHIN GROUP in {quoted(node)}", node, "Put an ORDER BY inside the call")
    return replace(call, name=_WITHIN_GROUP[call.name], arguments=[key.this, *call.arguments])


def _unwrapped(call: Call) -> Call:
    """DISTINCT, ORDER BY and IGNORE NULLS are around its arguments."""
    for at, each in enumerate(call.arguments):
        if isinstance(each, exp.Order | exp.Distinct | exp.IgnoreNulls | exp.RespectNulls):
            inner = each.expressions if isinstance(each, exp.Distinct) else list(filter(None, [each.this]))
            call = Call(
                call.name,
                [*call.arguments[:at], *inner, *call.arguments[at + 1 :]],
                call.is_distinct or isinstance(each, exp.Distinct),
                each.expressions if isinstance(each, exp.Order) else call.order,
                ignores_nulls=call.ignores_nulls or isinstance(each, exp.IgnoreNulls),
            )
            return _unwrapped(call)
    if call.is_distinct and any(isinstance(each, exp.Star) for each in call.arguments):
        raise MistakeError("DISTINCT needs columns, and not `*`. Write `DISTINCT (a, b)`.", call.arguments[0])
    is_count_of_rows = call.name == "count" and [
        each.sql() for each in call.arguments[:2] if isinstance(each, exp.Star)
    ] == ["*"]
    return replace(call, arguments=call.arguments[1:]) if is_count_of_rows else call


def found_in(roots: Iterable[Syntax], is_wanted: Callable[[Syntax], bool]) -> Iterator[Syntax]:
    """The outermost such nodes, outside of subqueries. The function before an OVER does not count."""
    waiting = list(roots)[::-1]
    while waiting:
        if isinstance(node := waiting.pop(), QUERIES):
            continue
        if is_wanted(node):
            yield node
            continue
        parts = list(node.iter_expressions())
        if isinstance(node, exp.Window) and (call := call_of(node.this)):
            parts = [*call.parts, *(each for each in parts if each is not node.this)]
        waiting += reversed(parts)


def is_call_of(node: Syntax, names: Iterable[str]) -> bool:
    return (call := call_of(node)) is not None and call.name in names


def bare(node: Syntax) -> Syntax:
    """Without its brackets."""
    while isinstance(node, exp.Paren):
        node = node.this
    return node
