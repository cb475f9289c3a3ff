"""Maintenance, for `defs.yaml`."""

from typing import Any

import dagster as dg
from pydantic import Field

from dagster_lake.orchestration.components.fields import fields_from, options_from
from dagster_lake.orchestration.components.scaffolding import scaffolded
from dagster_lake.orchestration.maintenance.definitions import JobOptions, build_maintenance_defs
from dagster_lake.orchestration.maintenance.policy import Policy

_JobFields: Any = fields_from(JobOptions)
# One table's policy overrides only what it sets.
_PolicyFields: Any = fields_from(Policy, all_optional=True, zorder_by=list[str])


class _TablePolicy(dg.Model, dg.Resolvable, _PolicyFields):
    asset: str = Field(description="The key of one of the tables.")


@scaffolded(assets=["my_table"], cron_schedule="0 3 * * *")
class LakeMaintenanceComponent(dg.Component, dg.Model, dg.Resolvable, _PolicyFields, _JobFields):
    """Compaction, expiry and health checks of lake tables, with a job and a schedule or a sensor.

    Example::

        type: dagster_lake.LakeMaintenanceComponent
        attributes:
          assets: [orders, revenue]
          cron_schedule: "0 3 * * *"
          older_than_days: 14
          policies:
            - {asset: orders, purge: true}
    """

    assets: list[str] = Field(description="The keys of the tables.")
    cron_schedule: str | None = Field(default=None, description="When to run the job.")
    policies: list[_TablePolicy] = Field(default=[], description="Other settings for single tables.")

    def settings(self) -> Policy:
        """The policy for all tables, as the keywords of `build_maintenance_defs`."""
        return options_from(self, Policy)

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_maintenance_defs(
            self.assets,
            self.cron_schedule,
            policies=[(each.asset, options_from(each, Policy)) for each in self.policies],
            **options_from(self, JobOptions),
            **self.settings(),
        )
