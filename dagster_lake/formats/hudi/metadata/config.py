"""`hoodie.properties`: what all writers and readers of a table must agree on."""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from dagster_lake.model.errors import LakeError, MissingFileError, damage, unsupported
from dagster_lake.storage.store import Store

META = ".hoodie"
CONFIG = f"{META}/hoodie.properties"

NAME, DATABASE, CHECKSUM = "hoodie.table.name", "hoodie.database.name", "hoodie.table.checksum"
TYPE, VERSION = "hoodie.table.type", "hoodie.table.version"
KEY_FIELDS, PARTITION_FIELDS = "hoodie.table.recordkey.fields", "hoodie.table.partition.fields"
KEY_GENERATOR, KEY_GENERATOR_CLASS = "hoodie.table.keygenerator.type", "hoodie.table.keygenerator.class"
ORDERING_FIELDS, MERGE_MODE = "hoodie.table.ordering.fields", "hoodie.record.merge.mode"
CREATE_SCHEMA, TIME_ZONE = "hoodie.table.create.schema", "hoodie.table.timeline.timezone"
HIVE_STYLE = "hoodie.datasource.write.hive_style_partitioning"
URL_ENCODED = "hoodie.datasource.write.partitionpath.urlencode"
DROPS_PARTITION_COLUMNS = "hoodie.datasource.write.drop.partition.columns"
SLASHED_DATES = "hoodie.datasource.write.slash.separated.date.partitioning"
METADATA_ENABLED = "hoodie.metadata.enable"
METADATA_PARTITIONS = ("hoodie.table.metadata.partitions", "hoodie.table.metadata.partitions.inflight")
TABLE_ID = "dagster_lake.table.id"

MergeMode = Literal["commit_time", "event_time"]

_MERGE_MODES: dict[str, MergeMode] = {
    "COMMIT_TIME_ORDERING": "commit_time",
    "EVENT_TIME_ORDERING": "event_time",
    "OverwriteWithLatestAvroPayload": "commit_time",
    "DefaultHoodieRecordPayload": "event_time",
    "EventTimeAvroPayload": "event_time",
}
_BUILT_IN_MERGERS = ("eeb8d96f-b1e4-49fd-bbf8-28ac514178e5", "ce9acb64-bde0-424c-9b91-f6ebba25356d")
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_LINE = re.compile(r"((?:\\.|[^\\=: \t])+)[ \t]*[=:]?[ \t]*(.*)")


@dataclass(frozen=True)
class Config:
    values: Mapping[str, str]

    def text(self, key: str, default: str = "") -> str:
        return self.values.get(key) or default

    def flag(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default)).lower() == "true"

    def names(self, key: str) -> tuple[str, ...]:
        """A partition field may be written `name:TYPE`."""
        return tuple(name.partition(":")[0].strip() for name in self.text(key).split(",") if name.strip())

    @property
    def version(self) -> int:
        return int(self.text(VERSION, "0"))

    @property
    def table_id(self) -> str:
        """Hudi has no ids. Another engine's table that is made anew shows by its instants."""
        return self.text(TABLE_ID, f"{self.text(DATABASE)}.{self.text(NAME)}")

    @property
    def is_merge_on_read(self) -> bool:
        return self.text(TYPE) == "MERGE_ON_READ"

    @property
    def has_metadata_table(self) -> bool:
        return any(map(self.text, METADATA_PARTITIONS))

    def without_metadata_table(self) -> "Config":
        return self.overlaid({**dict.fromkeys(METADATA_PARTITIONS, ""), METADATA_ENABLED: "false"})

    @property
    def timeline_folder(self) -> str:
        return META if self.version < 8 else f"{META}/{self.text('hoodie.timeline.path', 'timeline')}"

    @property
    def archive_folder(self) -> str:
        if self.version < 8:
            return f"{META}/{self.text('hoodie.archivelog.folder', 'archived')}"
        return f"{self.timeline_folder}/{self.text('hoodie.timeline.history.path', 'history')}"

    @property
    def key_generator(self) -> str:
        """Its kind in lower case, such as `simple`, whichever way the table spells it."""
        name = self.text(KEY_GENERATOR_CLASS).rpartition(".")[2] or self.text(KEY_GENERATOR)
        if not name:
            many = max(len(self.names(KEY_FIELDS)), len(self.names(PARTITION_FIELDS))) > 1
            name = "nonpartition" if not self.names(PARTITION_FIELDS) else "complex" if many else "simple"
            return "custom" if ":" in self.text(PARTITION_FIELDS) else name
        return re.sub(r"_|avro|keygenerator|based|ed(?=avro|key)", "", name.lower())

    @property
    def ordering_fields(self) -> tuple[str, ...]:
        """What decides between a stored row and a logged one. With none, the later commit does."""
        fields = self.names(ORDERING_FIELDS) or self.names("hoodie.table.precombine.field")
        rule = self.text(MERGE_MODE) or self.text("hoodie.compaction.payload.class").rpartition(".")[2]
        merger = self.text("hoodie.compaction.record.merger.strategy", _BUILT_IN_MERGERS[0])
        if (rule and rule not in _MERGE_MODES) or merger not in _BUILT_IN_MERGERS:
            raise unsupported(f"log files with the merge rule {rule or merger!r}", "read")
        for key, value in self.values.items():
            is_partial = key == "hoodie.table.partial.update.mode" and value not in ("", "NONE")
            if is_partial or key.startswith("hoodie.record.merge.property."):
                raise unsupported(f"log files with the merge setting {key!r}", "read")
        return fields if _MERGE_MODES.get(rule, "event_time") == "event_time" else ()

    def overlaid(self, values: Mapping[str, str]) -> "Config":
        return Config({**self.values, **values})

    def content(self) -> bytes:
        checksum = zlib.crc32(f"{self.text(DATABASE)}.{self.text(NAME)}".encode())
        values = {**self.values, CHECKSUM: str(checksum)}
        return "".join(f"{_escape(key)}={_escape(value)}\n" for key, value in sorted(values.items())).encode()


def read_config(store: Store) -> Config | None:
    # Hudi replaces the file in steps, and meanwhile keeps a backup.
    for path in (CONFIG, f"{CONFIG}.backup", CONFIG):
        with suppress(MissingFileError):
            config = Config(_parse(store.read(path).decode("latin-1")))
            if config.text(NAME) and config.text(VERSION).isdigit():
                _check_readable(config)
                return config
    if store.exists(CONFIG):
        raise damaged(CONFIG, "it names no table and version")
    return None


def replace_file(store: Store, path: str, content: bytes) -> None:
    store.delete(_checksums(store, [path]))
    store.put(path, content)


def delete_with_checksums(store: Store, paths: Sequence[str]) -> None:
    store.delete([*_checksums(store, paths), *paths])


def _checksums(store: Store, paths: Sequence[str]) -> list[str]:
    """Hadoop keeps a checksum beside a local file, and refuses the file if that is stale."""
    parts = (path.rpartition("/") for path in paths if store.is_local)
    return [f"{folder}{slash}.{name}.crc" for folder, slash, name in parts]


def damaged(path: str, cause: object) -> LakeError:
    return damage(path, "cannot be understood", cause)


def _check_readable(config: Config) -> None:
    if config.version not in (6, 8, 9):
        raise unsupported(f"table version {config.version}", "read")
    if config.text("hoodie.bootstrap.base.path"):
        raise unsupported("bootstrapped files", "read")
    for key, known in (("hoodie.table.format", "native"), ("hoodie.table.base.file.format", "parquet")):
        if config.text(key, known).lower() != known:
            raise unsupported(f"{key}={config.text(key)}", "read")


def _parse(text: str) -> dict[str, str]:
    joined = re.sub(r"(?<!\\)((?:\\\\)*)\\\r?\n[ \t]*", r"\1", text)
    lines = (line.lstrip(" \t") for line in re.split(r"[\r\n]+", joined))
    pairs = (_LINE.fullmatch(line) for line in lines if not line.startswith(("#", "!")))
    return {_unescape(pair[1]): _unescape(pair[2]) for pair in pairs if pair}


def _unescape(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(int(found[1], 16)) if found[1] else _ESCAPES.get(found[2], found[2])

    return (
        re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", character, text)
        .encode("utf-16", "surrogatepass")
        .decode("utf-16")
    )


def _escape(text: str) -> str:
    def units(found: re.Match[str]) -> str:
        return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")

    return re.sub(r"[^!-~]", units, re.sub(r"[\\=:#!]", r"\\\g<0>", text))
