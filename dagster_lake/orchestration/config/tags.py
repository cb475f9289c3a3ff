"""The run tags that steer a refresh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.config.validation import suggestion
from dagster_lake.table.metadata.time_travel import parse_timestamp

FULL_REFRESH, AS_OF, VERSIONS = "lake/full_refresh", "lake/as_of", "lake/versions"


@dataclass(frozen=True)
class RunTags:
    full_refresh: bool = False
    as_of: datetime | None = None
    versions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> Self:
        known = [FULL_REFRESH, AS_OF, VERSIONS]
        for name in tags:
            if (
                name.startswith("lake/")
                and name not in known
                and (hint := suggestion(name, known, cutoff=0.8))
            ):
                raise InputError(f"there is no run tag {name!r}.{hint}")
        if (full_refresh := tags.get(FULL_REFRESH, "false").lower()) not in {"true", "false"}:
            raise InputError(
                f"the run tag {FULL_REFRESH} is {full_refresh!r}. "
                f"Set it to 'true' or 'false'.{suggestion(full_refresh, ['true', 'false'])}"
            )
        pairs = [pair.rpartition("=") for pair in tags.get(VERSIONS, "").split(",") if pair.strip()]
        if not all(key.strip() and version.strip() for key, _, version in pairs):
            raise InputError(
                f"the run tag {VERSIONS} is {tags[VERSIONS]!r}. Write it like 'orders=12,shop/items=3'."
            )
        as_of = parse_timestamp(tags[AS_OF]) if AS_OF in tags else None
        return cls(full_refresh == "true", as_of, {key.strip(): version.strip() for key, _, version in pairs})
