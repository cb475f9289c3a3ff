import polars as pl
import pytest

from dagster_lake import InputError, LakeResource, lake_asset, lake_view
from tests.orchestration.harness import Pipeline


def test_the_lakes_way_to_update_rows_is_for_new_tables_whose_asset_names_none(tmp_path, format, instance):
    def keyed(name, **options):
        return lake_asset(name=name, mode="merge", primary_key="id", **options)(
            lambda: pl.DataFrame({"id": [1]})
        )

    old, view = keyed("old"), lake_view(name="view")(lambda new: new.group_by("id").len())
    Pipeline(tmp_path, format, instance).run(old)
    pipeline = Pipeline(tmp_path, format, instance, row_updates="copy_on_write")
    ran = pipeline.run(old, keyed("new"), keyed("own", row_updates="merge_on_read"), view)
    marking = {name for name in ran if pipeline.lake.table(name)._handle.head().metadata.merge_on_read}
    assert (len(ran), marking) == (4, {"old", "own"})
    with pytest.raises(InputError, match="row_updates is 'cow'"):
        LakeResource(root=tmp_path, row_updates="cow")
