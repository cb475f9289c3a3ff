"""Expectations and audits as asset checks. An IO manager cannot emit those, so the function is wrapped."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any

import dagster as dg
import polars as pl

from dagster_lake.audits.auditor import AuditError, Auditor
from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.compat.checks import check_spec, for_each_partition
from dagster_lake.orchestration.compat.known_assets import EXPECTATIONS
from dagster_lake.orchestration.compat.step import Step, current_step
from dagster_lake.orchestration.config.audits import Audit
from dagster_lake.orchestration.execution import reporting
from dagster_lake.orchestration.execution.outputs import store_output, validator_for
from dagster_lake.orchestration.execution.step_state import state_of
from dagster_lake.orchestration.resources.io_manager import LakeIOManager
from dagster_lake.storage.best_effort import after_commit
from dagster_lake.table.write.expectations import Expect, ExpectationError, ExpectationValidator

_EFFECTS = {
    "warn": "are kept",
    "drop": "are dropped",
    "quarantine": "are quarantined",
    "fail": "fail the batch",
}
_WAIVED = "lake/waived_audits"
_SEVERITIES = {True: dg.AssetCheckSeverity.ERROR, False: dg.AssetCheckSeverity.WARN}


def rules_of(arguments: Mapping[str, Any]) -> tuple[Sequence[Expect], Sequence[Audit]]:
    rules = [arguments.get(name) or () for name in ("expect", "audits")]
    expectations, audits = ([each] if isinstance(each, Expect | Audit) else list(each) for each in rules)
    if not all(isinstance(each, Expect) for each in expectations):
        raise InputError("`expect` is a list of `Expect`, as in [Expect('positive', 'amount > 0')].")
    if not all(isinstance(each, Audit) for each in audits):
        raise InputError("`audits` is a list of `Audit`, as in [Audit.unique('email')].")
    names = [each.name for each in (*expectations, *audits)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two expectations or audits have one name, {repeated[0]!r}. Name each differently.")
    return expectations, audits  # type: ignore[return-value]


def check_specs(
    asset: dg.AssetsDefinition, expectations: Sequence[Expect], audits: Sequence[Audit]
) -> list[dg.AssetCheckSpec]:
    told = {
        each.name: f"Rows that break `{each.condition}` {_EFFECTS[each.on_violation]}."
        for each in expectations
    } | {each.name: each._rule.describe() for each in audits}
    return [check_spec(asset, name, description) for name, description in told.items()]


def audited_deps(asset: dg.AssetsDefinition, audits: Sequence[Audit]) -> list[dg.AssetDep]:
    """The assets that its audits read, and on which it does not depend yet."""
    keys = {dg.AssetKey.from_user_string(name) for each in audits for name in each._rule.assets}
    whole = dg.AllPartitionMapping() if asset.partitions_def else None
    return [
        dg.AssetDep(key, partition_mapping=whole)
        for key in sorted(keys - {asset.key, *asset.dependency_keys})
    ]


def with_checks(
    function: Callable[..., Any], expectations: Sequence[Expect], audits: Sequence[Audit]
) -> Callable[..., Any]:
    if (
        inspect.isgeneratorfunction(function)
        or inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
    ):
        raise InputError(
            "an asset with `expect` or `audits` must return its rows, and not yield or await them."
        )
    names = [*(each.name for each in expectations), *(each.name for each in audits)]

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result, step = function(*args, **kwargs), current_step()
        if step is None:  # Called in a unit test.
            return result, *(dg.AssetCheckResult(passed=True, check_name=name) for name in names)
        return _events(step, result, expectations, audits)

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


def _events(
    step: Step, result: Any, expectations: Sequence[Expect], audits: Sequence[Audit]
) -> Iterator[Any]:
    [spec] = step.outputs()
    if not isinstance(manager := step.io_manager_of(spec.key), LakeIOManager):
        raise InputError(
            "an asset with `expect` or `audits` must be stored by LakeIOManager.", spec.key.to_user_string()
        )
    is_wrapped = isinstance(result, dg.Output | dg.MaterializeResult)
    validator, rows, shown = (
        validator_for(spec, expectations),
        result.value if is_wrapped else result,
        manager.preview_rows,
    )

    def results(*, has_audited: bool) -> Iterator[Any]:
        auditor = state_of(step).auditor
        for each in [
            *_expectation_results(validator, shown),
            *(_audit_results(auditor, audits, shown) if auditor and has_audited else ()),
        ]:
            yield from for_each_partition(step, spec.key, each)

    try:
        stored = store_output(manager.lake, step, spec, rows, shown, validator, audits)
    except (ExpectationError, AuditError) as error:
        yield from results(has_audited=isinstance(error, AuditError))
        raise
    metadata = dict(result.metadata or {}) if is_wrapped else {}
    if (auditor := state_of(step).auditor) and (waived := _waived(auditor, audits)):
        metadata[_WAIVED] = ",".join(waived)
    yield dg.Output(stored, metadata=metadata, tags=result.tags if is_wrapped else None)
    yield from results(has_audited=True)
    if isinstance(result, dg.MaterializeResult):
        yield from result.check_results


def _expectation_results(validator: ExpectationValidator, sample_rows: int) -> Iterator[dg.AssetCheckResult]:
    for each in validator.expectations:
        counts = validator.counts_by_name[each.name]
        yield dg.AssetCheckResult(
            check_name=each.name,
            passed=not counts.violations,
            severity=_SEVERITIES[each.on_violation == "fail"],
            description=f"{counts.violations:,} of {counts.rows:,} new rows break it. "
            f"Such rows {_EFFECTS[each.on_violation]}.",
            metadata={
                "lake/rows_checked": reporting.count(counts.rows),
                **_findings(each.name, counts.violations, counts.sample.head(sample_rows)),
            },
        )


def _audit_results(
    auditor: Auditor, audits: Sequence[Audit], sample_rows: int
) -> Iterator[dg.AssetCheckResult]:
    waived = _waived(auditor, audits)
    for name in auditor.rules:
        if (verdict := auditor.verdicts.get(name)) is None:
            yield dg.AssetCheckResult(check_name=name, passed=True, description="There is no table yet.")
            continue
        metadata = _findings(name, verdict.violations, verdict.sample.head(sample_rows))
        yield dg.AssetCheckResult(
            check_name=name,
            passed=not verdict.violations,
            severity=_SEVERITIES[name in auditor.binding],
            description=f"Violations: {verdict.violations:,}.{' A run tag waived it.' * (name in waived)}",
            metadata=metadata | ({_WAIVED: name} if name in waived else {}),
        )


def _waived(auditor: Auditor, audits: Sequence[Audit]) -> list[str]:
    return [each.name for each in audits if each.on_violation == "fail" and each.name not in auditor.binding]


def _findings(name: str, violations: int, sample: pl.DataFrame) -> dict[str, Any]:
    metadata: dict[str, Any] = {"lake/violations": reporting.count(violations)}
    if violations and sample.height:
        with after_commit(f"the rows that break {name!r} could not be shown"):
            metadata["lake/sample"] = reporting.markdown(sample.columns, [sample])
    return metadata
