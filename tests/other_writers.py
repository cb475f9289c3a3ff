"""Stand in for another engine in any format: write as we do, and take our marks out of the commit."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import fastavro

from dagster_lake import open_table
from dagster_lake.formats.delta.metadata.actions import INFO_KEY
from dagster_lake.formats.hudi.metadata.facts import FACTS
from dagster_lake.table.write import delete_update


@contextmanager
def as_another_engine(uri):
    """For one append, update or delete."""
    table = open_table(uri)
    before = table._handle.head()
    with patch.object(delete_update, "follow_update"), patch.object(table._handle.format, "post_commit"):
        yield table
    if (after := table._handle.head()).version != before.version:
        {"delta": _delta, "iceberg": _iceberg, "hudi": _hudi}[table.format](Path(uri), before, after)


def _delta(folder, before, after):
    path = folder / f"_delta_log/{after.version:020}.json"
    first, *others = path.read_text().splitlines()
    info = json.loads(first)
    del info["commitInfo"][INFO_KEY]
    path.write_text("\n".join([json.dumps(info), *others]) + "\n")


def _iceberg(folder, before, after):
    metadata = json.loads((path := folder / after.native.path).read_text())
    summary = metadata["snapshots"][-1]["summary"]
    metadata["snapshots"][-1]["summary"] = {k: v for k, v in summary.items() if not k.startswith("lake.")}
    path.write_text(json.dumps(metadata | {"properties": before.native.properties}))


def _hudi(folder, before, after):
    [path] = folder.glob(f".hoodie/timeline/{after.version}_*")
    with path.open("rb") as file:
        [metadata] = reader = fastavro.reader(file)
    del metadata["extraMetadata"][FACTS]
    with path.open("wb") as file:
        fastavro.writer(file, reader.writer_schema, [metadata])
