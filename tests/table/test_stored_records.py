"""The keys of our stored records never change, whatever their fields are called."""

import json

import pytest

from dagster_lake.formats.hudi.metadata.facts import CommitFacts
from dagster_lake.model.commit import CommitInfo
from dagster_lake.table.metadata.holds import MinRetainedVersion

INFO = {
    "format_version": 1,
    "id": "a",
    "write_id": "b",
    "inserted": 1,
    "updated": 2,
    "deleted": 3,
    "refresh": "full",
    "rows_as_of": 4,
    "drift": "replaced",
}
LATER = {**INFO, "run_id": "c", "restored": 0, "audited": {"d": [1, 2]}}
FLOOR = {"format_version": 1, "table_id": "t", "version": 5, "order": 6, "drift": "edited"}
FACTS = {
    "format_version": 1,
    "instant": "7",
    "note": INFO,
    "operation": "append",
    "changes_rows": True,
    "is_first": False,
    "records": {},
    "settings": None,
    "base_files": {},
    "log_files": {},
}


@pytest.mark.parametrize(
    ("record", "stored"),
    [(CommitInfo, INFO), (CommitInfo, LATER), (MinRetainedVersion, FLOOR), (CommitFacts, FACTS)],
)
def test_a_record_is_written_as_format_version_1_spells_it(record, stored):
    parsed = record.parse(json.dumps(stored), "a test")
    assert json.loads(parsed.model_dump_json()) == parsed.model_dump(mode="json") == stored
