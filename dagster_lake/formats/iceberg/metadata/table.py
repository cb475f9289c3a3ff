"""A table's metadata file. It stays JSON, so that what we do not know about is carried along."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Self

import pyarrow as pa
from pydantic_core import from_json

from dagster_lake.formats.iceberg.metadata.schemas import Json, field_id, parse_schema
from dagster_lake.formats.iceberg.metadata.transforms import Transform
from dagster_lake.model.errors import InputError, LakeError, damage, unsupported
from dagster_lake.model.schema import FieldPath, walk
from dagster_lake.model.table_metadata import TableMetadata
from dagster_lake.storage.limits import unpacked

PRIMARY_KEY = "lake.primary-key-ids"
RECORDS = "lake.records"
ROW_MODES = ("write.delete.mode", "write.update.mode", "write.merge.mode")
PREVIOUS_VERSIONS = "write.metadata.previous-versions-max"
DELETE_AFTER_COMMIT = "write.metadata.delete-after-commit.enabled"
OF_NEW_TABLES = {DELETE_AFTER_COMMIT: "true", PREVIOUS_VERSIONS: "20"}
"""Each metadata file repeats the history, so together they would grow as its square."""
DEFAULTED = "lake.defaulted"
"""Names those of them that no user has set."""
NAME_MAPPING = "schema.name-mapping.default"


@dataclass(frozen=True)
class PartitionField:
    id: int
    name: str
    source_id: int
    transform: Transform

    @property
    def key(self) -> str:
        """Its name in our parsed manifests."""
        return f"p{self.id}"


@dataclass(frozen=True, eq=False)
class IcebergMetadata:
    json: Json
    path: str = ""
    """The file that it came from."""
    _schemas: dict[int, pa.Schema] = field(default_factory=dict)

    @classmethod
    def parse(cls, content: bytes, path: str) -> Self:
        try:
            parsed = from_json(unpacked(content, "gzip") if content[:2] == b"\x1f\x8b" else content)
            return cls.of(parsed, path)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged(path, error) from error

    @classmethod
    def of(cls, parsed: Json, path: str) -> Self:
        """With version 1's single schema and spec put where later versions have them."""
        if parsed["format-version"] > 3:
            raise unsupported(f"format version {parsed['format-version']}", "read")
        if parsed.get("encryption-keys") or "encryption.key-id" in (parsed.get("properties") or {}):
            raise unsupported("encryption", "read")
        if "schemas" not in parsed:
            schema = {"schema-id": 0, **parsed["schema"]}
            parsed = {**parsed, "schemas": [schema], "current-schema-id": schema["schema-id"]}
        if "partition-specs" not in parsed:
            parsed = {
                **parsed,
                "partition-specs": [{"spec-id": 0, "fields": parsed["partition-spec"]}],
                "default-spec-id": 0,
            }
        return cls(parsed, path)

    @property
    def format_version(self) -> int:
        return self.json["format-version"]

    @property
    def properties(self) -> dict[str, str]:
        return self.json.get("properties") or {}

    @property
    def defaulted(self) -> dict[str, str]:
        names = self.properties.get(DEFAULTED, "").split(",")
        return {k: v for k, v in OF_NEW_TABLES.items() if k in names and self.properties.get(k) == v}

    @property
    def most_previous_versions(self) -> int:
        if not (text := self.properties.get(PREVIOUS_VERSIONS, "100")).lstrip("-").isdecimal():
            raise InputError(f"its property {PREVIOUS_VERSIONS} is {text!r}. Set it to a whole number.")
        return max(1, int(text))

    @property
    def previous_files(self) -> set[str]:
        return {each["metadata-file"] for each in self.json.get("metadata-log") or ()}

    @cached_property
    def snapshots(self) -> dict[int, Json]:
        return {snapshot["snapshot-id"]: snapshot for snapshot in self.json.get("snapshots") or ()}

    @property
    def current(self) -> Json | None:
        number = self.json.get("current-snapshot-id")
        if number not in (None, -1) and number not in self.snapshots:
            raise damaged(self.path, f"it lacks its current snapshot {number}")
        return None if number is None else self.snapshots.get(number)

    @property
    def refs(self) -> dict[str, Json]:
        main = (
            {"main": {"snapshot-id": self.current["snapshot-id"], "type": "branch"}} if self.current else {}
        )
        return main | (self.json.get("refs") or {})

    def ancestry(self, snapshot: Json | None) -> Iterator[Json]:
        for _ in self.snapshots:
            if snapshot is None:
                return
            yield snapshot
            snapshot = self.snapshots.get(snapshot.get("parent-snapshot-id", -1))

    @cached_property
    def times(self) -> dict[int, int]:
        """By snapshot, in milliseconds. Each is after its parent's, even if its writer's clock was behind."""
        times: dict[int, int] = {}
        for snapshot in self.snapshots.values():
            line = takewhile(lambda each: each["snapshot-id"] not in times, self.ancestry(snapshot))
            for each in reversed(list(line)):
                earliest = times.get(each.get("parent-snapshot-id", -1), -1) + 1
                times[each["snapshot-id"]] = max(each["timestamp-ms"], earliest)
        return times

    def schema_json(self, schema_id: int) -> Json | None:
        return next((each for each in self.json["schemas"] if each.get("schema-id", 0) == schema_id), None)

    def schema(self, schema_id: int) -> pa.Schema:
        if schema_id not in self._schemas:
            try:
                mapping = json.loads(self.properties.get(NAME_MAPPING, "null"))
                self._schemas[schema_id] = parse_schema(self.schema_json(schema_id) or {}, mapping)
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise damaged(f"{self.path}, in schema {schema_id},", error) from error
        return self._schemas[schema_id]

    def find_field(self, number: int) -> tuple[pa.Schema, FieldPath, pa.Field]:
        """In the newest schema that has it: delete files and old specs can name a dropped column."""
        ids = [each.get("schema-id", 0) for each in reversed(self.json["schemas"])]
        for schema_id in [self.json["current-schema-id"], *ids]:
            if found := fields_by_id(self.schema(schema_id)).get(number):
                return self.schema(schema_id), *found
        raise damaged(self.path, f"no schema has the field {number}")

    @cached_property
    def specs(self) -> dict[int, list[PartitionField]]:
        return {
            spec["spec-id"]: [
                PartitionField(
                    each.get("field-id", 1000 + at),
                    each["name"],
                    _source(each),
                    Transform.of(each["transform"]),
                )
                for at, each in enumerate(spec["fields"])
            ]
            for spec in self.json["partition-specs"]
        }

    @property
    def default_spec(self) -> list[PartitionField]:
        return self.specs[self.json["default-spec-id"]]

    @property
    def sort_fields(self) -> list[Json]:
        orders = self.json.get("sort-orders") or ()
        return next(
            (o["fields"] for o in orders if o["order-id"] == self.json.get("default-sort-order-id")), []
        )

    def is_same_table(self, other: Self) -> bool:
        return self.json.get("table-uuid") == other.json.get("table-uuid")

    def table_metadata(self, schema_id: int) -> TableMetadata:
        schema = self.schema(schema_id)
        names = {number: ".".join(path) for number, (path, _) in fields_by_id(schema).items()}
        identifiers = (self.schema_json(schema_id) or {}).get("identifier-field-ids") or []
        key = [
            names.get(number, "")
            for number in json.loads(self.properties.get(PRIMARY_KEY, "null")) or identifiers
        ]
        partitions = (
            each for each in self.default_spec if each.transform.name != "void" and each.source_id in names
        )
        hidden = {PRIMARY_KEY, RECORDS, DEFAULTED, *ROW_MODES, *self.defaulted}
        return TableMetadata(
            schema,
            partition_by=tuple(each.transform.term(names[each.source_id]) for each in partitions),
            primary_key=tuple(key) if set(key) <= set(schema.names) else (),
            sort_by=tuple(sort_term(each, names) for each in self.sort_fields if _source(each) in names),
            merge_on_read=self.properties.get(ROW_MODES[-1]) == "merge-on-read",
            properties={k: v for k, v in self.properties.items() if k not in hidden},
        )


def fields_by_id(schema: pa.Schema) -> dict[int, tuple[FieldPath, pa.Field]]:
    return {field_id(found): (path, found) for path, found in walk(schema)}


def sort_term(sort_field: Json, names: dict[int, str]) -> str:
    term = Transform.of(sort_field["transform"]).term(names[_source(sort_field)])
    return f"{term} desc" if sort_field["direction"] == "desc" else term


def damaged(path: str, cause: object) -> LakeError:
    return damage(f"the metadata file {path}", "is truncated or damaged", cause)


def _source(each: Json) -> int:
    return each.get("source-id") or each["source-ids"][0]
