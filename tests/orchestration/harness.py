"""Run assets against a lake in a temporary folder."""

import dagster as dg
import polars as pl

from dagster_lake import LakeIOManager, LakeResource, TableNotFoundError, create_table

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class Pipeline:
    def __init__(self, root, format, instance=None, **settings):
        self.lake = LakeResource(root=root, format=format, **settings)
        self.resources = {"lake": self.lake, "io_manager": LakeIOManager(lake=self.lake)}
        self.instance = instance or dg.DagsterInstance.ephemeral()
        self._sources = []

    def source(self, name, rows, **options):
        """A table that the test writes by hand, declared as an asset."""
        table = create_table(f"{self.lake.root}/{name}", rows.schema, format=self.lake.format, **options)
        table.append(rows)
        if all(spec.key.path != [name] for spec in self._sources):
            self._sources.append(dg.AssetSpec(name))
        return table

    def run(self, *assets, select=None, partition=None, **tags):
        """Each asset's metadata by its name. `full_refresh="true"` stands for the tag `lake/full_refresh`.

        `partition` is a key, or the first and the last of a range.
        """
        tags = {f"lake/{name}": value for name, value in tags.items()}
        return _by_asset(
            self._materialize([*assets, *self._sources], select or list(assets), partition, tags)
        )

    def _materialize(self, assets, selection, partition, tags):
        if isinstance(partition, tuple):
            tags |= {
                f"dagster/asset_partition_range_{end}": key
                for end, key in zip(("start", "end"), partition, strict=True)
            }
        result = dg.materialize(
            assets,
            selection=selection,
            resources=self.resources,
            instance=self.instance,
            run_config=QUIET,
            tags=tags,
            partition_key=None if isinstance(partition, tuple) else partition,
        )
        return _materializations(result)

    def rows(self, name, *columns):
        try:
            return sorted(self.lake.table(name).scan().select(columns or pl.all()).collect().rows(), key=repr)
        except TableNotFoundError:
            return None


def shown(result):
    return _by_asset(_materializations(result))


def _materializations(result):
    return [event.materialization for event in result.get_asset_materialization_events()]


def _by_asset(events):
    return {
        event.asset_key.to_user_string(): {
            **{name.partition("/")[2] or name: value.value for name, value in event.metadata.items()},
            "data_version": event.tags["dagster/data_version"],
        }
        for event in events
    }
