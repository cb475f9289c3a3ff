"""Give an asset's function its `Cursor`, and keep Dagster from taking its pages for events."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import chain, islice
from typing import Any, get_args, get_origin

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.orchestration.compat.step import Step, current_step
from dagster_lake.orchestration.config.table_options import ParsedTableOptions
from dagster_lake.orchestration.execution.step_state import run_tags, state_of
from dagster_lake.orchestration.execution.target import own_target
from dagster_lake.table.incremental.source_cursor import Cursor, CursorRefresh
from dagster_lake.table.write.pages import Pages, is_page, is_paged

_PAGE_CLASSES = {"DataFrame", "LazyFrame", "Table", "RecordBatch", "list", "dict"}


def cursor_parameter(function: Callable[..., Any], options: ParsedTableOptions) -> str | None:
    names = [name for name, each in _signature(function).parameters.items() if each.annotation is Cursor]
    if len(names) > 1:
        raise InputError("it has two cursors. Keep one, and give that a dict as its value.")
    if names and (options["mode"] == "overwrite" or options["delete_missing"]):
        raise InputError(
            f'with the cursor {names[0]!r} it gets only new rows. Use mode="append" or mode="merge", and no '
            "`delete_missing`."
        )
    if names and _is_async(function):
        raise InputError("an asset with a cursor must not be async.")
    return next(iter(names), None)


def with_outside_source(
    function: Callable[..., Any], cursor: str | None, *, may_skip: bool
) -> Callable[..., Any]:
    """`may_skip` says that a generator which yields nothing skips the asset, as in Dagster."""
    if _is_async(function):
        return function
    signature = _signature(function)
    gives_pages = _are_pages(signature.return_annotation)

    @wraps(function)
    def reading(*args: Any, **kwargs: Any) -> Any:
        if cursor:
            kwargs[cursor] = _cursor_of(step) if (step := current_step()) else Cursor()
        if isinstance(result := function(*args, **kwargs), list) and cursor:
            return Pages(result)
        if not is_paged(result):
            return result
        items = iter(result)
        first = list(islice(items, 1))
        if gives_pages or (is_page(*first) if first else cursor or not may_skip):
            return Pages(chain(first, items))
        # An output is committed as it is yielded, and the cursor may move after that.
        return (each for each in ([*first, *items] if cursor else chain(first, items)))

    if cursor or gives_pages:
        kept = [each for each in signature.parameters.values() if each.name != cursor]
        returns = signature.empty if gives_pages else signature.return_annotation
        vars(reading)["__signature__"] = signature.replace(parameters=kept, return_annotation=returns)
        hints = {**{each.name: each.annotation for each in kept}, "return": returns}
        reading.__annotations__ = {name: hint for name, hint in hints.items() if hint is not signature.empty}
    elif inspect.isgeneratorfunction(function):
        return _as_generator(reading)
    return reading


def _as_generator(reading: Callable[..., Any]) -> Callable[..., Any]:
    """Dagster reads the annotation of a generator in another way."""

    @wraps(reading)
    def generating(*args: Any, **kwargs: Any) -> Iterator[Any]:
        result = reading(*args, **kwargs)
        yield from [dg.Output(result)] if isinstance(result, Pages) else result

    return generating


def _cursor_of(step: Step) -> Cursor:
    _, target = own_target(step)
    tags = run_tags(step)
    with error_context(target.handle.name):
        state_of(step).cursor = refresh = CursorRefresh(
            target.handle,
            target.scope,
            tags.start_cursors.get(target.key.to_user_string()),
            force_full=tags.asks_full_refresh(target.key) and target.options["allow_full_refresh"],
            rebuild_on_gap=target.rebuilds_on_gap,
        )
    return refresh.cursor


def _are_pages(annotation: Any) -> bool:
    """As in `Iterator[pl.DataFrame]`, or the same `| None`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if not (isinstance(origin, type) and issubclass(origin, Iterable)):
        return any(map(_are_pages, arguments))
    item = (get_origin(arguments[0]) or arguments[0]) if arguments else None
    return not hasattr(origin, "__len__") and getattr(item, "__name__", "") in _PAGE_CLASSES


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    with suppress(NameError):  # Dagster says so itself.
        return inspect.signature(function, eval_str=True)
    return inspect.signature(function)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
