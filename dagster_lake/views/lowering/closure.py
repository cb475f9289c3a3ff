"""Spell out any LazyFrame whose result depends on nothing but its plan and the view's inputs."""

import hashlib
import re
from collections.abc import Collection, Iterator

import msgpack
import polars as pl
from polars.exceptions import PolarsError

from dagster_lake.model.filters.expressions import is_repeatable
from dagster_lake.views.plan.trees import Tree, root, spelled

_HEADER = re.compile(rb"DSL_VERSION.{4}[0-9a-f]{64}", re.DOTALL)
_CLOSED = {
    *("Cache", "DataFrameScan", "Distinct", "Filter", "Gather", "GroupBy", "HConcat", "HStack", "IR", "Join"),
    *("MapFunction", "MatchToSchema", "MergeSorted", "Pivot", "PythonScan", "SQL", "Select", "Slice", "Sort"),
    "Union",
}


def closed_digest(frame: pl.LazyFrame, inputs: Collection[str]) -> str | None:
    """None if it reads something else, calls Python code or draws random values."""
    try:
        content = frame.serialize()
    except PolarsError:  # Python code that cannot be pickled.
        return None
    if not (header := _HEADER.match(content)):
        return None
    plan = msgpack.unpackb(content[header.end() :], strict_map_key=False)
    steps = [step for slot in plan["dsl_plans"] if slot["value"] for step in _with_parts(slot["value"])]
    for step in steps:
        own = step[root(step)]
        if "PythonScan" in step and own["options"]["explain_detail"] not in inputs:
            return None
        if "PythonScan" in step:
            del own["options"]["scan_fn"]
        if "Cache" in step:
            del own["id"]
        if root(step) not in _CLOSED or not is_repeatable(step):
            return None
    resolved = ""
    if any("SQL" in step for step in steps):
        # The text does not tell what it reads. Resolved, `now()` is a literal and `random()` a hash.
        resolved = frame.explain(optimized=False)
        if "hash(" in resolved or resolved.count(" SCAN") != resolved.count("[lake] SCAN"):
            return None
    return hashlib.sha256(spelled(plan) + resolved.encode()).hexdigest()


def _with_parts(step: Tree) -> Iterator[Tree]:
    """A concatenation holds its parts itself, where other steps refer to theirs. They come first."""
    for part in step[root(step)].get("inputs", ()):
        yield from _with_parts(part)
    yield step
