"""Table features: which ones a protocol has, which we implement, and the protocol that a set needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.model.errors import unsupported
from dagster_lake.model.schema import listed

# The writer version that implies each feature older than feature lists.
_LEGACY = {
    "appendOnly": 2,
    "invariants": 2,
    "checkConstraints": 3,
    "changeDataFeed": 4,
    "generatedColumns": 4,
    "columnMapping": 5,
    "identityColumns": 6,
}
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
IMPLEMENTED = frozenset(
    {*_LEGACY, *_READER_FEATURES, "domainMetadata", "inCommitTimestamp", "rowTracking"} - {"identityColumns"}
)
# These ask nothing of a table that makes no use of them. Its schema and properties show whether it does.
_HARMLESS_TO_READ = {
    "geospatial",
    "geospatial-preview",
    "typeWidening-preview",
    "variantType",
    "variantType-preview",
    "variantShredding",
    "variantShredding-preview",
}
_HARMLESS_TO_WRITE = {
    "allowColumnDefaults",
    "clustering",
    "icebergCompatV1",
    "icebergCompatV2",
    "identityColumns",
}


@dataclass(frozen=True)
class Protocol:
    action: Action

    @classmethod
    def needing(cls, features: frozenset[str], *, lists_features: bool) -> Self:
        """The oldest protocol that has all of these, so that the most engines can use the table."""
        reader = 2 if "columnMapping" in features else 1
        if features <= _LEGACY.keys() and not lists_features:
            writer = max((_LEGACY[feature] for feature in features), default=2)
            return cls({"minReaderVersion": reader, "minWriterVersion": writer})
        action = {"minReaderVersion": reader, "minWriterVersion": 7, "writerFeatures": sorted(features)}
        if for_readers := features & (_READER_FEATURES | _HARMLESS_TO_READ):
            action |= {"minReaderVersion": 3, "readerFeatures": sorted(for_readers)}
        return cls(action)

    @cached_property
    def features(self) -> frozenset[str]:
        writer = self.action["minWriterVersion"]
        implied = [name for name, since in _LEGACY.items() if since <= writer < 7 and name != "columnMapping"]
        if self.action["minReaderVersion"] == 2:  # Readers must know of it too.
            implied.append("columnMapping")
        named = [*(self.action.get("readerFeatures") or ()), *(self.action.get("writerFeatures") or ())]
        return frozenset([*implied, *named])

    def check_readable(self) -> None:
        if (version := self.action["minReaderVersion"]) > 3:
            raise unsupported(f"reader version {version}", "read")
        if unknown := set(self.action.get("readerFeatures") or ()) - _READER_FEATURES - _HARMLESS_TO_READ:
            raise unsupported(f"the feature {listed(sorted(unknown))}", "read")

    def check_writable(self) -> None:
        if (version := self.action["minWriterVersion"]) > 7:
            raise unsupported(f"writer version {version}", "write")
        if unknown := self.features - IMPLEMENTED - _HARMLESS_TO_READ - _HARMLESS_TO_WRITE:
            raise unsupported(f"the feature {listed(sorted(unknown))}", "write")
