"""Expectations as asset checks. An IO manager cannot emit those, so the asset's function is wrapped."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import dagster as dg

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.compat.known_assets import EXPECTATIONS
from dagster_lake.orchestration.compat.step import Step, current_step
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.execution.outputs import store_output, validator_for
from dagster_lake.orchestration.resources.io_manager import LakeIOManager
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.table.write.expectations import Expect, ExpectationError, ExpectationValidator

_EFFECTS = {
    "warn": "are kept",
    "drop": "are dropped",
    "quarantine": "are quarantined",
    "fail": "fail the batch",
}


def check_specs(key: dg.AssetKey, expectations: Sequence[Expect]) -> list[dg.AssetCheckSpec]:
    if not all(isinstance(each, Expect) for each in expectations):
        raise InputError("`expect` is a list of `Expect`, as in [Expect('positive', 'amount > 0')].")
    if len({each.name for each in expectations}) < len(expectations):
        raise InputError("two expectations have one name. Name each differently.")
    return [
        dg.AssetCheckSpec(
            each.name,
            asset=key,
            description=f"Rows that break `{each.condition}` {_EFFECTS[each.on_violation]}.",
        )
        for each in expectations
    ]


def with_checks(function: Callable[..., Any], expectations: Sequence[Expect]) -> Callable[..., Any]:
    if (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise InputError("an asset with `expect` must return its rows, and not yield or await them.")

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result, step = function(*args, **kwargs), current_step()
        if step is None:  # Called in a unit test.
            return result, *(dg.AssetCheckResult(passed=True, check_name=each.name) for each in expectations)
        return _events(step, result, expectations)

    hints = {
        name: hint
        for name, hint in inspect.get_annotations(function, eval_str=True).items()
        if name != "return"
    }
    checked.__annotations__ = hints
    signature = inspect.signature(function, eval_str=True)
    vars(checked)["__signature__"] = signature.replace(return_annotation=signature.empty)
    setattr(checked, EXPECTATIONS, expectations)
    return checked


def _events(step: Step, result: Any, expectations: Sequence[Expect]) -> Iterator[Any]:
    [spec] = step.outputs()
    if not isinstance(manager := step.io_manager_of(spec.key), LakeIOManager):
        raise InputError("an asset with `expect` must be stored by LakeIOManager.", spec.key.to_user_string())
    is_wrapped = isinstance(result, dg.Output | dg.MaterializeResult)
    validator = validator_for(spec, expectations)
    try:
        stored = store_output(
            manager.lake, step, spec, result.value if is_wrapped else result, manager.preview_rows, validator
        )
    except ExpectationError:
        yield from _results(validator, manager.preview_rows)
        raise
    yield dg.Output(
        stored, metadata=result.metadata if is_wrapped else None, tags=result.tags if is_wrapped else None
    )
    yield from _results(validator, manager.preview_rows)
    if isinstance(result, dg.MaterializeResult):
        yield from result.check_results


def _results(validator: ExpectationValidator, sample_rows: int) -> Iterator[dg.AssetCheckResult]:
    for each in validator.expectations:
        counts = validator.counts_by_name[each.name]
        metadata: dict[str, Any] = {
            "lake/rows_checked": reporting.count(counts.rows),
            "lake/violations": reporting.count(counts.violations),
        }
        if counts.violations and sample_rows > 0:
            with after_commit(f"the rows that break {each.name!r} could not be shown"):
                metadata["lake/sample"] = reporting.markdown(
                    counts.sample.columns, [counts.sample.head(sample_rows)]
                )
        yield dg.AssetCheckResult(
            check_name=each.name,
            passed=not counts.violations,
            severity=dg.AssetCheckSeverity.ERROR
            if each.on_violation == "fail"
            else dg.AssetCheckSeverity.WARN,
            description=f"{counts.violations:,} of {counts.rows:,} new rows break it. "
            f"Such rows {_EFFECTS[each.on_violation]}.",
            metadata=metadata,
        )
