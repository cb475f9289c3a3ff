"""The options of a view as YAML spells them, in a file's comment or in `defs.yaml`."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

import dagster as dg
from pydantic import TypeAdapter, ValidationError

from dagster_lake.model.errors import InputError
from dagster_lake.model.keyword_options import options_of
from dagster_lake.orchestration.automation.conditions import on_new_data
from dagster_lake.orchestration.config.audits import Audit
from dagster_lake.orchestration.config.options import InputOptions, ViewOptions
from dagster_lake.orchestration.config.validation import check_names, suggestion, validated
from dagster_lake.table.write.expectations import Expect

_PARTITIONS: dict[str, Callable[..., Any]] = {
    "hourly": dg.HourlyPartitionsDefinition,
    "daily": dg.DailyPartitionsDefinition,
    "weekly": dg.WeeklyPartitionsDefinition,
    "monthly": dg.MonthlyPartitionsDefinition,
    "static": dg.StaticPartitionsDefinition,
}
_PARTITION_KEYS = TypeAdapter(list[str])
_CONDITIONS = {"on_new_data": on_new_data, "eager": dg.AutomationCondition.eager}


def _partitions(given: Mapping[str, Any]) -> Any:
    settings = {name: str(value) if name.endswith("_date") else value for name, value in given.items()}
    _PARTITION_KEYS.validate_python(settings.get("partition_keys", []))
    check_names([kind := str(settings.pop("type", ""))], _PARTITIONS, "type of partitions")
    return _PARTITIONS[kind](**settings)


def _audit(given: Mapping[str, Any]) -> Audit:
    settings = dict(given)
    if (names := given.keys() - {"name", "on_violation"}) == {"unique"}:
        return Audit.unique(settings.pop("unique"), **settings)
    if names == {"references", "asset", "its_columns"}:
        return Audit.references(settings.pop("references"), **settings)
    if names == {"max_drop"}:
        return Audit.row_count(**settings)
    if names == {"query"} and "name" in given:
        return Audit(**settings)
    raise InputError(
        f"an audit is {settings}. Give it `unique`, or `max_drop`, or `name` and `query`, or `references`, "
        "`asset` and `its_columns`."
    )


def _inputs(given: Mapping[str, Mapping[str, Any]]) -> dict[str, dg.AssetIn]:
    for options in given.values():
        check_names(options, options_of(InputOptions), "option of an input")
    return {table: dg.AssetIn(metadata=options) for table, options in given.items()}


_FORMS: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {
    **dict.fromkeys(("description", "group_name", "code_version", "io_manager_key", "pool"), (str, None)),
    "incremental": (Literal["auto", "require"], None),
    "owners": (list[str], None),
    "kinds": (list[str], set),
    "tags": (dict[str, str], None),
    "metadata": (dict[str, Any], None),
    "max_hold_age_days": (float, lambda days: timedelta(days)),
    "automation_condition": (Literal["on_new_data", "eager"], lambda name: _CONDITIONS[name]()),
    "partitions_def": (dict[str, Any], _partitions),
    "expect": (list[dict[str, str]], lambda rules: [Expect(**each) for each in rules]),
    "audits": (list[dict[str, Any]], lambda audits: list(map(_audit, audits))),
    "ins": (dict[str, dict[str, Any]], _inputs),
}
"""The type of each in YAML, and what makes the argument of it. The options of a table need neither."""
YAML_OPTIONS = frozenset({*_FORMS, *options_of(ViewOptions)} - {"max_hold_age"})


def python_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """As `build_sql_view` takes them."""
    check_names(given, YAML_OPTIONS, "option")
    return {name.removesuffix("_days"): _argument(name, value) for name, value in given.items()}


def _argument(name: str, value: Any) -> Any:
    if value is None:
        raise InputError(f"the option {name} has no value. Give it one, or leave it out.")
    if name not in _FORMS:
        validated(ViewOptions, {name: value})
        if isinstance(value, str) and "," in value and name.endswith(("_by", "_key", "_filters")):
            raise InputError(f"put the columns of {name} in brackets, as in [{value}].")
        return value
    form, make = _FORMS[name]
    try:
        value = TypeAdapter(form).validate_python(value)
        return make(value) if make else value
    except ValidationError as error:
        hint = suggestion(value, [each for each in getattr(form, "__args__", ()) if isinstance(each, str)])
        if (first := error.errors()[0])["type"] == "string_type":
            hint = f" Put the text that gave {first['input']!r} in double quotes."
        raise InputError(f"the option {name} is {value!r}. {first['msg']}.{hint}") from None
    except (TypeError, ValueError, OverflowError, dg.DagsterError) as error:
        raise InputError(f"the option {name} is {value!r}, which does not fit: {error}") from None
