"""`on_new_data()` waits for blocking checks. No table is needed to tell."""

from itertools import count

import dagster as dg
import pytest

from dagster_lake import lake_source, on_new_data
from tests.orchestration.harness import QUIET


def run(definitions, instance, *steps):
    """As the daemon would, so that the run says what it selects."""
    keys = {key for each in steps for key in each.keys}
    job = definitions.resolve_implicit_global_asset_job_def().get_subset(
        asset_selection=keys,
        asset_check_selection={key for each in steps for key in each.check_keys},
    )
    job.execute_in_process(
        QUIET, instance, raise_on_error=False, asset_selection=list(keys) if len(keys) > 1 else None
    )


class Family:
    def __init__(self, instance, *, blocking=True, condition=None):
        self.instance, self.passes, self.cursor, versions = instance, True, None, count()
        instance.wipe()

        def new_data():
            return dg.MaterializeResult(data_version=dg.DataVersion(str(next(versions))))

        self.root = dg.asset(name="root")(new_data)
        self.parent = dg.asset(name="parent", deps=["root"], automation_condition=condition)(new_data)
        self.child = dg.asset(name="child", deps=["parent"], automation_condition=on_new_data())(new_data)
        self.check = dg.asset_check(asset="parent", name="check", blocking=blocking)(
            lambda: dg.AssetCheckResult(passed=self.passes)
        )
        self.definitions = dg.Definitions([self.root, self.parent, self.child], asset_checks=[self.check])
        self.run(self.root, self.parent, self.check, self.child)
        self.tick()

    def run(self, *assets, passes=True):
        self.passes = passes
        run(self.definitions, self.instance, *assets)

    def tick(self):
        result = dg.evaluate_automation_conditions(self.definitions, self.instance, cursor=self.cursor)
        self.cursor = result.cursor
        return [name for name in ("parent", "child") if result.get_num_requested(dg.AssetKey(name))]


def test_a_child_waits_until_the_check_has_passed_for_the_new_data(instance):
    family = Family(instance)
    family.run(family.parent)
    assert family.tick() == []
    family.run(family.check, passes=False)
    assert family.tick() == []
    family.run(family.check)
    assert [family.tick(), family.tick()] == [["child"], []]


def test_a_child_that_a_check_kept_out_of_a_run_is_not_forgotten(instance):
    family = Family(instance)
    family.run(family.parent, family.check, family.child)
    assert family.tick() == []
    family.run(family.parent, family.check, family.child, passes=False)
    assert family.tick() == []
    family.run(family.check)
    assert [family.tick(), family.tick()] == [["child"], []]


@pytest.mark.parametrize(
    ("blocking", "ticks"), [(True, [["parent"], ["child"]]), (False, [["parent", "child"], []])]
)
def test_only_a_blocking_check_keeps_a_child_out_of_its_parents_run(instance, blocking, ticks):
    family = Family(instance, blocking=blocking, condition=on_new_data())
    family.run(family.root)
    first = family.tick()
    family.run(*(getattr(family, name) for name in first), family.check, passes=blocking)
    assert [first, family.tick()] == ticks


def test_an_observed_source_waits_only_for_its_own_checks(instance):
    instance.wipe()
    check = dg.asset_check(asset="checked", name="check", blocking=True)(
        lambda: dg.AssetCheckResult(passed=True)
    )
    names = "checked", "plain"
    children = [
        dg.asset(name=f"of_{each}", deps=[each], automation_condition=on_new_data())(lambda: None)
        for each in names
    ]
    definitions = dg.Definitions(
        [*map(lake_source, names), *children], asset_checks=[check], resources={"lake": None}
    )
    cursor, requested = None, []
    for step in range(3):
        if step == 2:
            run(definitions, instance, check)
        for name in names if step == 1 else ():
            instance.report_runless_asset_event(dg.AssetObservation(name, tags={"dagster/data_version": "1"}))
        result = dg.evaluate_automation_conditions(definitions, instance, cursor=cursor)
        cursor = result.cursor
        requested.append([result.get_num_requested(each.key) for each in children])
    assert requested == [[0, 0], [0, 1], [1, 0]]
