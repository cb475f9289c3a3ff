"""What a Delta table demands of each new row."""

from dagster_lake.formats.delta.metadata import Metadata
from dagster_lake.formats.delta.protocol import refusal
from dagster_lake.formats.delta.schemas import native
from dagster_lake.model.format import RowRules
from dagster_lake.model.schema import walk


def row_rules(metadata: Metadata) -> RowRules:
    if metadata.definition.constraints:
        raise refusal("the feature 'checkConstraints'", "write")
    for _, field in walk(metadata.definition.schema):
        for key, feature in (
            ("delta.invariants", "invariants"),
            ("delta.generationExpression", "generatedColumns"),
        ):
            if key in native(field):
                raise refusal(f"the feature {feature!r}", "write")
    return RowRules({}, {})
