"""A LazyFrame that remembers the calls made on it.

Whatever bypasses these methods (`pl.concat`, SQL, `plain.join(recorded)`) gives a frame with no query,
which can only be refreshed in full.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any

import polars as pl
from polars.lazyframe.group_by import LazyGroupBy

from dagster_lake.model.errors import InputError

UNION = "union"


@dataclass(frozen=True, eq=False)
class Step:
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def apply(self, to: Any) -> Any:
        if self.method == UNION:
            return pl.concat([to, *self.args], **self.kwargs)
        return getattr(to, self.method)(*self.args, **self.kwargs)


@dataclass(frozen=True, eq=False)
class Query:
    source: str
    steps: tuple[Step, ...] = ()


class RecordedFrame(pl.LazyFrame):
    _lake_query: Query | None = None


def recorded(frame: pl.LazyFrame, query: Query | None) -> pl.LazyFrame:
    copy = pl.LazyFrame.clone(frame)
    copy.__class__ = RecordedFrame
    vars(copy)["_lake_query"] = query
    return copy


def query_of(value: object) -> Query | None:
    return value._lake_query if isinstance(value, RecordedFrame) else None


def replay(steps: tuple[Step, ...], frame: pl.LazyFrame) -> pl.LazyFrame:
    for step in steps:
        frame = step.apply(frame)
    return frame


def run_query(query: Query, scan: Callable[[str], pl.LazyFrame]) -> Any:
    """The query over other frames in place of its inputs."""

    def inner(value: object) -> object:
        return run_query(nested, scan) if (nested := query_of(value)) else value

    result = scan(query.source)
    for step in query.steps:
        result = Step(
            step.method, tuple(map(inner, step.args)), {k: inner(v) for k, v in step.kwargs.items()}
        ).apply(result)
    return result


def union(*frames: pl.LazyFrame, how: str = "vertical") -> pl.LazyFrame:
    """Concatenate frames, as `pl.concat` does, in a way that a view can refresh from changes.

    Args:
        frames: The frames, one by one.
        how: "vertical", "vertical_relaxed", "diagonal" or "diagonal_relaxed".

    Example::

        @lake_view()
        def sales(web: pl.LazyFrame, store: pl.LazyFrame) -> pl.LazyFrame:
            return union(web, store, how="diagonal")
    """
    if (
        not frames
        or not all(isinstance(each, pl.LazyFrame) for each in frames)
        or not how.startswith(("vertical", "diagonal"))
    ):
        raise InputError("`union` takes LazyFrames, one by one, and a `how` that is vertical or diagonal.")
    return _call(frames[0], query_of(frames[0]), UNION, frames[1:], {"how": how})


class _RecordedGroupBy:
    def __init__(self, groups: LazyGroupBy, query: Query | None) -> None:
        self._groups = groups
        self._query = query

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(self._groups, method)
        return lambda *args, **kwargs: _call(self._groups, self._query, method, args, kwargs)


def _call(target: object, query: Query | None, method: str, args: Any, kwargs: Any) -> Any:
    step = Step(method, _frozen(args), _frozen(kwargs))
    result = step.apply(target)
    longer = query and Query(query.source, (*query.steps, step))
    if isinstance(result, pl.LazyFrame):
        return recorded(result, longer)
    return _RecordedGroupBy(result, longer) if isinstance(result, LazyGroupBy) else result


def _frozen(value: Any) -> Any:
    """A copy that the caller cannot change or use up after the call."""
    if type(value) is dict:
        return {key: _frozen(inner) for key, inner in value.items()}
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    return (
        [_frozen(inner) for inner in value] if type(value) is list or isinstance(value, Iterator) else value
    )


def _recording(method: str) -> Callable[..., Any]:
    @wraps(getattr(pl.LazyFrame, method))
    def call(frame: RecordedFrame, *args: Any, **kwargs: Any) -> Any:
        plain = pl.LazyFrame.clone(frame)
        plain.__class__ = pl.LazyFrame
        return _call(plain, frame._lake_query, method, args, kwargs)

    return call


for _name, _member in vars(pl.LazyFrame).items():
    # `pipe` and `lazy` hand the frame on as it is, so what follows them is recorded by itself.
    if inspect.isfunction(_member) and not _name.startswith("_") and _name not in {"pipe", "lazy"}:
        setattr(RecordedFrame, _name, _recording(_name))
