"""The run tags that steer a refresh."""

import json
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import dagster as dg

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.config.validation import check_names, suggestion
from dagster_lake.table.incremental.source_cursor import Cursor
from dagster_lake.table.metadata.time_travel import parse_timestamp

FULL_REFRESH, AS_OF, VERSIONS = "lake/full_refresh", "lake/as_of", "lake/versions"
WAIVE_AUDITS, START_CURSOR = "lake/waive_audits", "lake/start_cursor"
RUN_TAGS = FULL_REFRESH, AS_OF, VERSIONS, WAIVE_AUDITS, START_CURSOR
_FULL_REFRESH_VALUES = "Set it to 'true', 'false', or asset keys as in 'orders,shop/items'."


@dataclass(frozen=True)
class RunTags:
    full_refresh: bool | frozenset[str] = False
    """For all of the run's assets, or for those of these keys."""
    as_of: datetime | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    waivers: frozenset[tuple[str, str]] = frozenset()
    """Each an asset's key, or "" for any, and the name of an audit."""
    start_cursors: Mapping[str, Cursor] = field(default_factory=dict)

    @classmethod
    def of(cls, tags: Mapping[str, str]) -> Self:
        for name in tags:
            if (
                name.startswith("lake/")
                and name not in RUN_TAGS
                and (hint := suggestion(name, RUN_TAGS, cutoff=0.8))
            ):
                raise InputError(f"there is no run tag {name!r}.{hint}")
        text = tags.get(FULL_REFRESH, "false").strip()
        if not (names := frozenset(filter(None, map(str.strip, text.split(","))))):
            raise InputError(f"the run tag {FULL_REFRESH} is empty. {_FULL_REFRESH_VALUES}")
        full_refresh = {"true": True, "false": False}.get(text.lower(), names)
        pairs = [pair.rpartition("=") for pair in tags.get(VERSIONS, "").split(",") if pair.strip()]
        if not all(key.strip() and version.strip() for key, _, version in pairs):
            raise InputError(
                f"the run tag {VERSIONS} is {tags[VERSIONS]!r}. Write it like 'orders=12,shop/items=3'."
            )
        as_of = parse_timestamp(tags[AS_OF]) if AS_OF in tags else None
        waivers = (each.rpartition(":") for each in tags.get(WAIVE_AUDITS, "").split(",") if each.strip())
        return cls(
            full_refresh,
            as_of,
            {key.strip(): version.strip() for key, _, version in pairs},
            frozenset((key.strip(), name.strip()) for key, _, name in waivers),
            _start_cursors(tags.get(START_CURSOR, "{}")),
        )

    def waived_audits(self, key: dg.AssetKey, known: Collection[str]) -> set[str]:
        own = {name for asset, name in self.waivers if asset == key.to_user_string()}
        check_names(sorted(own), known, f"audit, for the run tag {WAIVE_AUDITS}, called")
        return own | {name for asset, name in self.waivers if not asset}

    @property
    def refreshed_assets(self) -> frozenset[str]:
        return frozenset() if isinstance(self.full_refresh, bool) else self.full_refresh

    def asks_full_refresh(self, key: dg.AssetKey) -> bool:
        return self.full_refresh is True or key.to_user_string() in self.refreshed_assets

    def check_assets(self, known: Set[str], *, is_whole: bool) -> None:
        """A misspelt key would do nothing. Unless `known` is whole, only a likely misspelling is refused."""
        for tag, names in (
            (VERSIONS, self.versions.keys()),
            (START_CURSOR, self.start_cursors.keys()),
            (FULL_REFRESH, self.refreshed_assets),
        ):
            for name in sorted(names - known):
                longer = [each for each in known if each.endswith(f"/{name}")]
                hint = suggestion(name, longer, cutoff=0) or suggestion(name, known - names, cutoff=0.8)
                if tag == FULL_REFRESH and not hint and known.isdisjoint(names):
                    hint = f" {_FULL_REFRESH_VALUES}{suggestion(name, ['true', 'false'])}"
                if hint or is_whole:
                    raise InputError(
                        f"the run tag {tag} names {name!r}, which is no asset.{hint or ' Correct it.'}"
                    )


def _start_cursors(text: str) -> dict[str, Cursor]:
    try:
        return {key: Cursor(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise InputError(
            f"""the run tag {START_CURSOR} is not a JSON object by asset. Write it like {{"tickets": 42}}."""
        ) from None
