"""The base of the JSON records that this package leaves in tables."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dagster_lake.model.errors import DamagedTableError, UnsupportedError

FORMAT_VERSION = 1


class _Versioned(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True)

    format_version: int = FORMAT_VERSION


class StoredRecord(_Versioned):
    newest_version: ClassVar[int] = FORMAT_VERSION
    """That it can read."""

    @classmethod
    def parse(cls, text: str | bytes, place: str) -> Self:
        try:
            check_format_version(
                _Versioned.model_validate_json(text).format_version, place, cls.newest_version
            )
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise DamagedTableError(
                f"{place} is not a valid record ({error.errors()[0]['msg']}). Restore it from a backup."
            ) from error


def stored_as(key: str) -> Any:
    """For a field whose key in the JSON is not its name. A key never changes."""
    return Field(validation_alias=key, serialization_alias=key)


def check_format_version(version: int, place: str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise UnsupportedError(
            f"{place} has format version {version}, from a later release. Upgrade dagster-lake."
        )
