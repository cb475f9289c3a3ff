"""WHERE, ON, HAVING and QUALIFY."""

from sqlglot import exp

from dagster_lake.views.sql.algebra.rows import where
from dagster_lake.views.sql.binding.block import Block
from dagster_lake.views.sql.binding.expressions import operands_of, truth_of, value_of
from dagster_lake.views.sql.binding.subqueries import keep_if_exists, keep_if_in
from dagster_lake.views.sql.syntax.calls import QUERIES, bare
from dagster_lake.views.sql.syntax.mistakes import Syntax, located


def keep_where(block: Block, condition: Syntax, step: str) -> None:
    """The plain tests come first: they hold the keys of joins, and none moves past a shared step."""
    for test in sorted(operands_of(condition, exp.And), key=_adds_steps):
        with located(test):
            if not _as_join(block, test):
                value = truth_of(block, test)
                if not (value.is_constant and value.constant):
                    block.rows = where(block.rows, [value.expr], step)


def _adds_steps(test: Syntax) -> bool:
    return any(
        isinstance(each, QUERIES) or each.name.lower() == "random"
        for each in test.find_all(exp.Anonymous, *QUERIES)
    )


def _as_join(block: Block, test: Syntax) -> bool:
    is_negated = isinstance(test, exp.Not)
    test = bare(test.this) if is_negated else test
    if isinstance(test, exp.Exists):
        keep_if_exists(block, block.subquery(test.this), wanted=not is_negated)
        return True
    if isinstance(test, exp.In) and test.args.get("query") and not is_negated:
        left = bare(test.this)
        values = [
            value_of(block, each) for each in (left.expressions if isinstance(left, exp.Tuple) else [left])
        ]
        keep_if_in(block, values, block.subquery(test.args["query"]))
        return True
    return False
