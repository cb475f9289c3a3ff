"""Estimate what a refresh from changes would read, and what a full one would, from the files' statistics.

Work on rows counts as the stored bytes that could be read in the same time. A change is put high and a full
refresh low, so that a wrong choice is never much slower than a full refresh.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from dagster_lake.model.format import TableState
from dagster_lake.table.state.run_file import RunFile
from dagster_lake.views.operators.joins import COPIES
from dagster_lake.views.pending_input import CHANGED_ROW_BYTES, PendingInput
from dagster_lake.views.plan.lineage import column_origins
from dagster_lake.views.plan.nodes import (
    Aggregate,
    AsOfJoin,
    Explode,
    Filter,
    Join,
    Node,
    Project,
    Scan,
    Union,
    in_order,
)
from dagster_lake.views.plan.plan import Plan

_FEW_CHANGED, _FEW_AFFECTED = 100_000, 1_000_000
"""Up to so many rows, a refresh from changes takes too little time to be worth an estimate."""
_SCANNED_ROW_BYTES, _STORED_ROW_BYTES = 2, 100
"""In a full refresh, for a row of an input, and for one of the state or of the view."""
_FEW_GROUPS = 1000


class Estimate(NamedTuple):
    incremental: float
    full: float

    @property
    def sentence(self) -> str:
        figures = (
            f"{self.incremental / 2**20:,.1f} MiB from the changes, and {self.full / 2**20:,.1f} MiB in full"
        )
        return f"The estimated cost was {figures}."


class _Size(NamedTuple):
    rows: float
    changed: float

    @property
    def share(self) -> float:
        return self.changed / max(self.rows, 1)


class Costs:
    def __init__(
        self,
        plan: Plan,
        inputs: Mapping[str, PendingInput],
        stored: Mapping[str, Mapping[int, RunFile]],
        view: TableState | None,
    ) -> None:
        """`view` is the table, if a full refresh would compare all its rows."""
        self._plan, self._inputs, self._stored, self._view = plan, inputs, stored, view

    def estimate(self, changed: Mapping[str, int], *, is_read: bool) -> Estimate | None:
        """Given each input's changed rows, and whether those are at hand. None if it is cheap anyway."""
        if sum(changed.values()) <= _FEW_CHANGED and self._affected(changed) <= _FEW_AFFECTED:
            return None
        sizes, inputs = self._sizes(changed), self._inputs
        steps = (
            node for node in self._plan.nodes if not isinstance(node, Project | Filter | Explode | Union)
        )
        passed = (
            sum(sizes[each].changed for node in steps for each in node.inputs)
            + 2 * sizes[self._plan.root].changed
        )
        full, work = self._full(), (passed + (0 if is_read else sum(changed.values()))) * CHANGED_ROW_BYTES
        if work > full:  # Finding out where so many rows are would take long, and change nothing.
            return Estimate(work + sum(each.scan_bytes for each in inputs.values()), full)
        lookups = Counter[str]()
        for name, size in self._lookups(sizes):
            lookups[name] += int(size)
        found = (
            min(size, inputs[name].scan_bytes) if inputs[name].is_read_once else size
            for name, size in lookups.items()
        )
        read = (0 if is_read else each.change_bytes(changed[name]) for name, each in inputs.items())
        return Estimate(work + sum(found) + sum(read), full)

    def _full(self) -> float:
        uses = Counter(
            each.source for node in self._plan.nodes for each in node.inputs if isinstance(each, Scan)
        )
        scans = sum(
            (1 if each.is_read_once else max(uses[name], 1))
            * (each.scan_bytes + each.rows * _SCANNED_ROW_BYTES)
            for name, each in self._inputs.items()
        )
        kept = (self._view.row_count() if self._view else 0) + sum(map(self._stored_rows, self._stored))
        return scans + kept * _STORED_ROW_BYTES

    def _affected(self, changed: Mapping[str, int]) -> float:
        """One changed row of a small table can have many partners."""
        rows = {name: each.rows for name, each in self._inputs.items()}
        most = (
            2
            * max(rows.values())
            * sum(min(1, count / max(rows[name], 1)) for name, count in changed.items())
        )
        return most if most <= _FEW_AFFECTED else max(each.changed for each in self._sizes(changed).values())

    def _sizes(self, changed: Mapping[str, int]) -> dict[Node, _Size]:
        """A join is taken to be as large as its larger side. Only the state tells what filters leave."""
        sizes: dict[Node, _Size] = {}
        for node in self._plan.nodes:
            inputs = [sizes[each] for each in node.inputs]
            rows, moved = sum(each.rows for each in inputs), sum(each.changed for each in inputs)
            if isinstance(node, Scan):
                rows, moved = self._inputs[node.source].rows, changed[node.source]
            elif isinstance(node, Join | AsOfJoin):
                rows = max(each.rows for each in inputs)
                for side, copy in enumerate(node.digest + each for each in COPIES):
                    if copy in self._stored and isinstance(node, Join) and node.how == "inner":
                        rows *= min(1, self._stored_rows(copy) / max(inputs[side].rows, 1))
                moved = min(2 * rows, rows * sum(each.share for each in inputs))
            elif node.digest in self._stored:
                groups = self._stored_rows(node.digest)
                if any(isinstance(each, Filter) for each in in_order(node)):
                    # Its groups may be few since the filters leave few rows, of the changed ones too.
                    moved = max(moved * groups / max(rows, 1), min(moved, _FEW_GROUPS))
                rows, moved = groups, min(moved, 2 * groups)
            sizes[node] = _Size(rows, moved)
        return sizes

    def _lookups(self, sizes: Mapping[Node, _Size]) -> Iterator[tuple[str, float]]:
        """The input that each lookup reads, and how much of it."""
        for node in self._plan.nodes:
            if isinstance(node, Aggregate):
                yield from self._lookup(node.inputs[0], node.keys, node.inputs[0], node.keys, sizes)
            elif isinstance(node, Join | AsOfJoin):
                for side in (side for side in (0, 1) if self._is_looked_up(node, side)):
                    other = node.inputs[1 - side], node.keys[1 - side]
                    yield from self._lookup(node.inputs[side], node.keys[side], *other, sizes)

    def _lookup(
        self, node: Node, keys: Sequence[str], asker: Node, own: Sequence[str], sizes: Mapping[Node, _Size]
    ) -> Iterator[tuple[str, float]]:
        if not (share := min(1, sizes[asker].share)):
            return
        known: dict[str, tuple[str, pl.DataFrame | None]] = {}
        for key, given in zip(keys, own, strict=True):
            for (name, column), (other, its) in zip(_origin(node, key), _origin(asker, given), strict=False):
                has_choice = len(self._inputs[name].slices) > 1 and self._inputs[other].moved
                known.setdefault(
                    name, (column, self._inputs[other].changed_bounds(its) if has_choice else None)
                )
        waiting = [node]
        while waiting:
            if isinstance(each := waiting.pop(), Scan):
                yield (
                    each.source,
                    self._inputs[each.source].lookup_bytes(share, *known.get(each.source, (None, None))),
                )
            elif isinstance(each, Join | AsOfJoin):
                waiting += (one for side, one in enumerate(each.inputs) if self._is_looked_up(each, side))
            elif each.digest not in self._stored:
                waiting += each.inputs

    def _is_looked_up(self, join: Join | AsOfJoin, side: int) -> bool:
        is_counted = side == 1 and isinstance(join, Join) and join.how in ("semi", "anti")
        return not is_counted and join.digest + COPIES[side] not in self._stored

    def _stored_rows(self, name: str) -> int:
        return sum(run.rows for run in self._stored[name].values())


def _origin(node: Node, name: str) -> list[tuple[str, str]]:
    """The input and its column, if there is just one."""
    origins = list(column_origins(Plan(node, [name], ()))[name])
    return origins if len(origins) == 1 else []
