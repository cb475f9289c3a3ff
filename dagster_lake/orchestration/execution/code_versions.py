"""Notice when an asset that follows changes has rows from more than one version of its code."""

from dagster_lake.model.commit import Records
from dagster_lake.model.digest import digest
from dagster_lake.model.format import TableState
from dagster_lake.storage.best_effort import warn
from dagster_lake.table.incremental.refresh import ChangeRefresh
from dagster_lake.table.metadata.partition_scope import Scope, keys_of, record_name

_CODE, _MIXED = "code", -1


class CodeVersions:
    def __init__(self, code_version: str | None, refresh: ChangeRefresh, scope: Scope | None) -> None:
        self._code_version, self._digest = code_version, digest(repr(code_version))
        rebuilt = keys_of(refresh.rebuilt) if scope and refresh.rebuilt else []
        is_all_rebuilt = refresh.kind == "full"
        self._names = {record_name(_CODE, key): is_all_rebuilt or key in rebuilt for key in keys_of(scope)}
        """By record, whether its rows are replaced."""

    def records(self, base: TableState | None) -> Records:
        """Rows that have no record are taken to be from this code."""
        stored = base.records if base else {}
        return {
            name: self._digest if is_rebuilt or stored.get(name, self._digest) == self._digest else _MIXED
            for name, is_rebuilt in self._names.items()
        }

    def warn_if_mixed(self, base: TableState | None) -> None:
        if _MIXED in self.records(base).values():
            warn(
                f"Its code_version is {self._code_version!r}, and it has rows that other code computed. New "
                "code applies only to new changes. To apply it to all rows, run a full refresh."
            )
