"""The actions of the log, and one commit file's worth of them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from dagster_lake.model.errors import LakeError, damage

Action = dict[str, Any]
Actions = Mapping[str, list[Action]]
"""Actions by their kind."""
LogicalFile = tuple[str, str | None]
"""A decoded path, and its deletion vector's id."""

INFO_KEY = "dagsterLake"
COUNT_KEY = "dagsterLakeActions"

_TEXT, _LONG, _FLAG = pa.string(), pa.int64(), pa.bool_()
_MAP, _TEXTS = pa.map_(_TEXT, _TEXT), pa.list_(_TEXT)


def _struct(**fields: pa.DataType) -> pa.StructType:
    return pa.struct(fields)


_VECTOR = _struct(
    storageType=_TEXT, pathOrInlineDv=_TEXT, offset=pa.int32(), sizeInBytes=pa.int32(), cardinality=_LONG
)
_FILE = {
    "path": _TEXT,
    "partitionValues": _MAP,
    "size": _LONG,
    "dataChange": _FLAG,
    "deletionVector": _VECTOR,
    "baseRowId": _LONG,
    "defaultRowCommitVersion": _LONG,
}
ACTION_TYPES = {
    "add": _struct(**_FILE, modificationTime=_LONG, stats=_TEXT, tags=_MAP, clusteringProvider=_TEXT),
    "remove": _struct(**_FILE, deletionTimestamp=_LONG, extendedFileMetadata=_FLAG),
    "metaData": _struct(
        id=_TEXT,
        name=_TEXT,
        description=_TEXT,
        format=_struct(provider=_TEXT, options=_MAP),
        schemaString=_TEXT,
        partitionColumns=_TEXTS,
        createdTime=_LONG,
        configuration=_MAP,
    ),
    "protocol": _struct(
        minReaderVersion=pa.int32(), minWriterVersion=pa.int32(), readerFeatures=_TEXTS, writerFeatures=_TEXTS
    ),
    "txn": _struct(appId=_TEXT, version=_LONG, lastUpdated=_LONG),
    "domainMetadata": _struct(domain=_TEXT, configuration=_TEXT, removed=_FLAG),
    "checkpointMetadata": _struct(version=_LONG, tags=_MAP),
    "sidecar": _struct(path=_TEXT, sizeInBytes=_LONG, modificationTime=_LONG, tags=_MAP),
}
_FIELD_NAMES = {action_type: fields.names for action_type, fields in ACTION_TYPES.items()}
_PART = pl.col("deletionVector").struct
_MASK_ID = _PART["storageType"] + _PART["pathOrInlineDv"] + pl.format("@{}", _PART["offset"]).fill_null("")
_REQUIRED = {
    "add": {"path", "size"},
    "remove": {"path"},
    "cdc": {"path", "size"},
    "metaData": {"id"},
    "protocol": {"minReaderVersion", "minWriterVersion"},
    "txn": {"appId", "version"},
    "domainMetadata": {"domain"},
    "sidecar": {"path"},
}


def parse_actions(data: bytes, path: str) -> Actions:
    actions = defaultdict(list)
    try:
        lines = [json.loads(line) for line in data.splitlines() if line.strip()]
        for line in lines:
            for action_type, action in line.items():
                if action is None:
                    continue
                if missing := [key for key in _REQUIRED.get(action_type, ()) if action.get(key) is None]:
                    raise ValueError(f"an action '{action_type}' has no {missing[0]}")
                actions[action_type].append(action)
        # A file cut at the end of a line is still JSON, so our own commits say how long they are.
        promised = next((info.get(COUNT_KEY) for info in actions.get("commitInfo", ())), None)
        if len(lines) < (promised or 1):
            raise ValueError(f"it ends after {len(lines)} actions")
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise damaged_log(path, error) from error
    return dict(actions)


def serialize_actions(actions: Iterable[tuple[str, Action]]) -> bytes:
    lines = (
        json.dumps({action_type: {k: v for k, v in action.items() if v is not None}}, separators=(",", ":"))
        for action_type, action in actions
    )
    return "".join(f"{line}\n" for line in lines).encode()


def damaged_log(path: str, cause: object) -> LakeError:
    return damage(f"the log file {path}", "is truncated or damaged", cause)


def logical_file(action: Action) -> LogicalFile:
    """The `file` and `mask_id` that `file_frame` gives it."""
    try:
        if not (vector := action.get("deletionVector")):
            return unquote(action["path"]), None
        offset = "" if vector.get("offset") is None else f"@{vector['offset']:d}"
        return unquote(action["path"]), vector["storageType"] + vector["pathOrInlineDv"] + offset
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged_log(f"that names {action['path']!r}", error) from error


def file_frame(action_type: str, actions: list[Action] | pa.ChunkedArray) -> pl.DataFrame:
    """`add` or `remove` actions as columns, with the decoded `file` and the vector's `mask_id`."""
    return _file_frame(action_type, actions) if len(actions) else _no_files(action_type).clone()


@cache
def _no_files(action_type: str) -> pl.DataFrame:
    return _file_frame(action_type, [])


def _file_frame(action_type: str, actions: list[Action] | pa.ChunkedArray) -> pl.DataFrame:
    if isinstance(actions, list):
        try:
            table = pa.Table.from_struct_array(pa.array(actions, ACTION_TYPES[action_type]))
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise damaged_log(f"with an action '{action_type}'", error) from error
        names = list(map(logical_file, actions))
        for at, name in enumerate(("file", "mask_id")):
            table = table.append_column(name, pa.array([each[at] for each in names], pa.string()))
        return pl.DataFrame(table)
    frame = pl.DataFrame(pa.Table.from_struct_array(actions))
    frame = frame.with_columns(file="path", mask_id=_MASK_ID)
    if not (is_escaped := frame["path"].str.contains("%", literal=True)).any():
        return frame
    escaped = frame["path"].filter(is_escaped).unique()
    return frame.with_columns(pl.col("file").replace({path: unquote(path) for path in escaped}))


def as_action(action_type: str, row: Mapping[str, Any]) -> Action:
    """The fields of `row` that belong in an action of this kind."""
    action = {name: row[name] for name in _FIELD_NAMES[action_type] if row.get(name) is not None}
    if vector := action.get("deletionVector"):
        action["deletionVector"] = {key: value for key, value in vector.items() if value is not None}
    return action
