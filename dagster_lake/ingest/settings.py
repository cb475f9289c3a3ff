"""How to read landed files, and the error for one that cannot be read."""

import codecs
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal
from zoneinfo import available_timezones

from pydantic import BaseModel, ConfigDict, Field, field_validator

from dagster_lake.model.errors import InputError


class ReadSettings(BaseModel):
    """None leaves a setting to be found out for each file."""

    model_config = ConfigDict(frozen=True, strict=True)

    pattern: str = "*"
    schema_overrides: Mapping[str, Any] = Field(default_factory=dict)
    file_column: str = Field("source_file", min_length=1)
    on_bad_file: Literal["fail", "set_aside"] = "fail"
    encoding: str | None = None
    delimiter: str | None = Field(None, pattern=r"^[\t !#-~]$")
    header_line: int | None = Field(None, ge=1)
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    time_zone: str | None = None
    sheet: str | None = None
    min_age: timedelta = Field(timedelta(0), ge=timedelta(0))

    @field_validator("encoding")
    @classmethod
    def _is_a_codec(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError("give a codec of Python's, such as 'cp1250'") from None

    @field_validator("time_zone")
    @classmethod
    def _is_a_zone(cls, name: str | None) -> str | None:
        if name not in (None, "UTC") and name not in available_timezones():
            raise ValueError("give a name such as 'Europe/Paris'")
        return name


class BadFileError(InputError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line
        self.member: str | None = None
        """Of an archive."""

    def about(self, path: str) -> str:
        member = "" if self.member is None else f", in {self.member!r}"
        return f"{path!r}{member}{'' if self.line is None else f', line {self.line}'}: {self.message}"
