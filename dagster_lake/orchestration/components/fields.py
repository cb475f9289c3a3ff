"""A component's fields, from the options of the function that it calls."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, get_args

from pydantic import BaseModel, Field, create_model

from dagster_lake.model.keyword_options import Option, options_of


def fields_from(declared: type, *, all_optional: bool = False, **types: Any) -> Any:
    """A base class with a field for each option of a TypedDict. YAML has no durations, so those are in days.

    With `all_optional`, each default is None. `types` are for the options that need a plainer one in YAML.
    """
    fields: dict[str, Any] = {}
    for name, option in options_of(declared).items():
        annotation = float if _is_duration(option) else types.get(name, option.type)
        fields[_field_name(name, option)] = (
            annotation | None if all_optional else annotation,
            Field(None if all_optional else option.default, description=option.description),
        )
    return create_model(f"{declared.__name__}Fields", **fields)


def options_from(model: BaseModel, declared: type) -> Any:
    """The options that a model with `fields_from(declared)` sets."""
    values: Mapping[str, Any] = dict(model)
    return {
        name: timedelta(days=value) if _is_duration(option) else value
        for name, option in options_of(declared).items()
        if (value := values[_field_name(name, option)]) is not None
    }


def _field_name(name: str, option: Option) -> str:
    return f"{name}_days" if _is_duration(option) else name


def _is_duration(option: Option) -> bool:
    return timedelta in (option.type, *get_args(option.type))
