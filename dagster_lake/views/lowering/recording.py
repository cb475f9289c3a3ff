"""A LazyFrame that remembers the calls made on it.

Whatever bypasses these methods (`pl.concat`, SQL, `plain.join(recorded)`) gives a frame with no query,
which can only be refreshed in full.
"""

import inspect
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from functools import wraps
from typing import Any

import polars as pl
from polars.lazyframe.group_by import LazyGroupBy

from dagster_lake.model.errors import InputError

UNION = "union"


@dataclass(frozen=True, eq=False)
class MethodCall:
    method: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def apply(self, to: Any) -> Any:
        if self.method == UNION:
            return pl.concat([to, *self.args], **self.kwargs)
        return getattr(to, self.method)(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults, for a method of LazyFrame."""
        bound = inspect.signature(getattr(pl.LazyFrame, self.method)).bind(None, *self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments


@dataclass(frozen=True, eq=False)
class Query:
    before: "Query | str"
    """The name of an input, if there are no calls."""
    calls: tuple[MethodCall, ...] = ()
    """Those that lead to the next frame, such as `group_by` and `agg`."""


class RecordedFrame(pl.LazyFrame):
    _lake_query: Query | None = None


def recorded(frame: pl.LazyFrame, query: Query | None) -> pl.LazyFrame:
    copy = pl.LazyFrame.clone(frame)
    copy.__class__ = RecordedFrame
    vars(copy)["_lake_query"] = query
    return copy


def query_of(value: object) -> Query | None:
    return value._lake_query if isinstance(value, RecordedFrame) else None


def union(*frames: pl.LazyFrame | Sequence[pl.LazyFrame], how: str = "vertical") -> pl.LazyFrame:
    """Concatenate frames, as `pl.concat` does, in a way that a view can refresh from changes.

    Args:
        frames: The frames, one by one or as a list.
        how: "vertical", "vertical_relaxed", "diagonal" or "diagonal_relaxed".

    Example::

        @lake_view()
        def sales(web: pl.LazyFrame, store: pl.LazyFrame) -> pl.LazyFrame:
            return union(web, store, how="diagonal")
    """
    parts = [part for each in frames for part in (each if isinstance(each, list | tuple) else [each])]
    lazy = [each for each in parts if isinstance(each, pl.LazyFrame)]
    if not lazy or len(lazy) < len(parts) or not how.startswith(("vertical", "diagonal")):
        raise InputError("`union` takes LazyFrames, and a `how` that is vertical or diagonal.")
    return _call(lazy[0], query_of(lazy[0]), (), MethodCall(UNION, tuple(lazy[1:]), {"how": how}))


class _RecordedGroupBy:
    def __init__(self, groups: LazyGroupBy, before: Query | None, calls: tuple[MethodCall, ...]) -> None:
        self._groups, self._before, self._calls = groups, before, calls

    def __getattr__(self, method: str) -> Callable[..., Any]:
        getattr(self._groups, method)

        def call(*args: Any, **kwargs: Any) -> Any:
            last = MethodCall(method, _frozen(args), _frozen(kwargs))
            result = _call(self._groups, self._before, self._calls, last)
            if isinstance(result, _RecordedGroupBy) and result._groups is self._groups:
                self._calls = result._calls  # `having` changes the groups that it is called on.
                return self
            return result

        return call


def _call(target: object, before: Query | None, earlier: tuple[MethodCall, ...], last: MethodCall) -> Any:
    result, calls = last.apply(target), (*earlier, last)
    if isinstance(result, pl.LazyFrame):
        return recorded(result, before and Query(before, calls))
    return _RecordedGroupBy(result, before, calls) if isinstance(result, LazyGroupBy) else result


def _frozen(value: Any) -> Any:
    """A copy that the caller cannot change or use up after the call."""
    if type(value) is dict:
        return {key: _frozen(inner) for key, inner in value.items()}
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    if type(value) in (list, set, frozenset) or isinstance(value, Iterator | KeysView | ValuesView):
        return [_frozen(inner) for inner in value]
    return value.clone() if isinstance(value, pl.Series | pl.DataFrame) else value


def _recording(method: str) -> Callable[..., Any]:
    @wraps(getattr(pl.LazyFrame, method))
    def call(frame: RecordedFrame, *args: Any, **kwargs: Any) -> Any:
        plain = pl.LazyFrame.clone(frame)
        plain.__class__ = pl.LazyFrame
        return _call(plain, frame._lake_query, (), MethodCall(method, _frozen(args), _frozen(kwargs)))

    return call


for _name, _member in vars(pl.LazyFrame).items():
    # `pipe` and `lazy` hand the frame on as it is, so what follows them is recorded by itself.
    if inspect.isfunction(_member) and not _name.startswith("_") and _name not in {"pipe", "lazy"}:
        setattr(RecordedFrame, _name, _recording(_name))
