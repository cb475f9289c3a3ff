"""The Avro in a timeline and in log files."""

import io
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import fastavro

from dagster_lake.formats.hudi.metadata.config import damaged
from dagster_lake.formats.hudi.metadata.instants import Json
from dagster_lake.storage.avro.files import MAGIC, split_avro


def decode_metadata(content: bytes, path: str) -> Json:
    """Table version 6 has JSON for its writes. Some markers are empty."""
    try:
        if content.startswith(MAGIC):
            [found] = split_avro(content).decoded()
            if not isinstance(found, dict):
                raise ValueError("it holds no record")
            return found
        return dict(json.loads(content)) if content else {}
    except Exception as error:  # A parser of damaged bytes fails in any number of ways.
        raise damaged(path, error) from error


def encode_metadata(schema_name: str, value: Json) -> bytes:
    content = io.BytesIO()
    fastavro.writer(content, _parsed(schema_name), [value], strict_allow_default=True)
    return content.getvalue()


@cache
def _parsed(schema_name: str) -> Any:
    return fastavro.parse_schema(_SCHEMAS[schema_name])


def _record(name: str, required: Mapping[str, Any] | None = None, /, **optional: Any) -> Json:
    """Avro matches fields by name, so those that we never fill are left out."""
    fields = [{"name": key, "type": avro_type} for key, avro_type in (required or {}).items()]
    fields += [
        {"name": key, "type": ["null", avro_type], "default": None} for key, avro_type in optional.items()
    ]
    return {"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": fields}


def _list(items: Any) -> Json:
    return {"type": "array", "items": items}


def _map(values: Any) -> Json:
    return {"type": "map", "values": values, "avro.java.string": "String"}


_TEXT = {"type": "string", "avro.java.string": "String"}
_VERSIONED = {"version": ["int", "null"]}

WRITE_COUNTS = (
    *("numWrites", "numDeletes", "numUpdateWrites", "numInserts", "numUpdates", "totalWriteBytes"),
    *(
        "totalWriteErrors",
        "fileSizeInBytes",
        "totalLogRecords",
        "totalUpdatedRecordsCompacted",
        "totalLogBlocks",
    ),
    *("totalCorruptLogBlock", "totalRollbackBlocks", "totalLogFilesCompacted", "totalLogReadTimeMs"),
    "totalLogSizeCompacted",
)
_WRITE_STAT = _record(
    "HoodieWriteStat",
    **dict.fromkeys(("fileId", "path", "prevCommit", "partitionPath", "baseFile", "prevBaseFile"), _TEXT),
    **dict.fromkeys((*WRITE_COUNTS, "logOffset"), "long"),
    logVersion="int",
    logFiles=_list(_TEXT),
)
_COMMIT = {
    "partitionToWriteStats": _map(_list(_WRITE_STAT)),
    "compacted": "boolean",
    "extraMetadata": _map(_TEXT),
    "operationType": _TEXT,
}
_SLICE = {"dataFilePath": _TEXT, "deltaFilePaths": _list(_TEXT), "fileId": _TEXT, "partitionPath": _TEXT}
_CLUSTERING_GROUP = _record(
    "HoodieClusteringGroup",
    {"numOutputFileGroups": ["int", "null"], **_VERSIONED},
    slices=_list(_record("HoodieSliceInfo", _VERSIONED, **_SLICE)),
    metrics=_map("double"),
)
_INSTANT = _record("HoodieInstantInfo", {"commitTime": _TEXT, "action": _TEXT})
_DELETED = {"partitionPath": _TEXT, "successDeleteFiles": _list(_TEXT), "failedDeleteFiles": _list(_TEXT)}
_DELETION = {"timeTakenInMillis": "long", "totalFilesDeleted": "int", **_VERSIONED}

_SCHEMAS = {
    schema["name"]: schema
    for schema in (
        _record("HoodieCommitMetadata", _VERSIONED, **_COMMIT),
        _record(
            "HoodieReplaceCommitMetadata", _VERSIONED, **_COMMIT, partitionToReplaceFileIds=_map(_list(_TEXT))
        ),
        _record(
            "HoodieRequestedReplaceMetadata",
            _VERSIONED,
            operationType=_TEXT,
            extraMetadata=_map(_TEXT),
            clusteringPlan=_record(
                "HoodieClusteringPlan",
                _VERSIONED,
                inputGroups=_list(_CLUSTERING_GROUP),
                strategy=_record(
                    "HoodieClusteringStrategy",
                    _VERSIONED,
                    strategyClassName=_TEXT,
                    strategyParams=_map(_TEXT),
                ),
                extraMetadata=_map(_TEXT),
                preserveHoodieMetadata="boolean",
            ),
        ),
        _record(
            "HoodieCompactionPlan",
            _VERSIONED,
            operations=_list(
                _record("HoodieCompactionOperation", **_SLICE, baseInstantTime=_TEXT, metrics=_map("double"))
            ),
            extraMetadata=_map(_TEXT),
        ),
        _record(
            "HoodieCleanerPlan",
            {"lastCompletedCommitTimestamp": _TEXT, "policy": _TEXT, **_VERSIONED},
            earliestInstantToRetain=_record(
                "HoodieActionInstant", dict.fromkeys(("timestamp", "action", "state"), _TEXT)
            ),
            filesToBeDeletedPerPartition=_map(_list(_TEXT)),
            filePathsToBeDeletedPerPartition=_map(
                _list(_record("HoodieCleanFileInfo", filePath=_TEXT, isBootstrapBaseFile="boolean"))
            ),
            partitionsToBeDeleted=_list(_TEXT),
        ),
        _record(
            "HoodieCleanMetadata",
            {
                **dict.fromkeys(
                    ("startCleanTime", "earliestCommitToRetain", "lastCompletedCommitTimestamp"), _TEXT
                ),
                **_DELETION,
                "partitionMetadata": _map(
                    _record(
                        "HoodieCleanPartitionMetadata",
                        {**_DELETED, "policy": _TEXT, "deletePathPatterns": _list(_TEXT)},
                        isPartitionDeleted="boolean",
                    )
                ),
            },
        ),
        _record(
            "HoodieRollbackPlan",
            _VERSIONED,
            instantToRollback=_INSTANT,
            RollbackRequests=_list(
                _record(
                    "HoodieRollbackRequest",
                    {"partitionPath": _TEXT, "filesToBeDeleted": _list(_TEXT)},
                    fileId=_TEXT,
                    latestBaseInstant=_TEXT,
                    logBlocksToBeDeleted=_map("long"),
                )
            ),
        ),
        _record(
            "HoodieRollbackMetadata",
            {
                "startRollbackTime": _TEXT,
                **_DELETION,
                "commitsRollback": _list(_TEXT),
                "instantsRollback": _list(_INSTANT),
                "partitionMetadata": _map(
                    _record(
                        "HoodieRollbackPartitionMetadata",
                        _DELETED,
                        rollbackLogFiles=_map("long"),
                        logFilesFromFailedCommit=_map("long"),
                    )
                ),
            },
        ),
    )
}
