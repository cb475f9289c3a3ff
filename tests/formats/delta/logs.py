"""Read and forge commit files."""

import json
from pathlib import Path


def commit_file(table, version=None):
    return Path(table.uri, "_delta_log", f"{table.version if version is None else version:020}.json")


def actions(table, kind, version=None):
    lines = map(json.loads, commit_file(table, version).read_text().splitlines())
    return [line[kind] for line in lines if kind in line]


def forge(table, *lines):
    commit_file(table, table.version + 1).write_text("\n".join(map(json.dumps, lines)))


def protocol(table):
    return table._handle.head().native.protocol.action


def forge_features(table, readers=(), writers=(), properties=None, column_metadata=None):
    """As if another engine had turned features on. The column metadata goes on the last column."""
    metadata = dict(table._handle.head().native.action)
    schema = json.loads(metadata["schemaString"])
    schema["fields"][-1]["metadata"] |= column_metadata or {}
    metadata |= {
        "schemaString": json.dumps(schema),
        "configuration": metadata["configuration"] | (properties or {}),
    }
    features = {"readerFeatures": list(readers), "writerFeatures": [*readers, *writers]}
    forge(
        table,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"metaData": metadata},
    )
