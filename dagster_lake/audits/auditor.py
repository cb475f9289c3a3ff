"""Run an asset's audits between the staging of a write and its commit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from dagster_lake.audits.rules import Rule, Subject, Verdict
from dagster_lake.model.errors import ConstraintError, InputError, error_context
from dagster_lake.table.metadata.partition_scope import Scope
from dagster_lake.table.transaction.commit import Clearance
from dagster_lake.table.transaction.proposal import Proposal


class AuditError(ConstraintError):
    """The table would break an audit."""


@dataclass
class Auditor:
    key: str
    """The asset's."""
    rules: Mapping[str, Rule]
    binding: Collection[str]
    """The names of those that stop a commit."""
    scope: Scope | None
    others: Callable[[str], Proposal]
    waiver: Callable[[Collection[str]], str]
    """The run tag that lets a run pass some audits."""
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """Of the last attempt."""

    def judge(self, table: Proposal) -> Clearance:
        subject = Subject(table, self.scope, lambda key: table if key == self.key else self.others(key))
        self.verdicts = {name: self._verdict(name, subject) for name in self.rules}
        if failed := [name for name in self.rules if name in self.binding and self.verdicts[name].violations]:
            told = " and ".join(
                f"{name!r} (violations: {self.verdicts[name].violations:,})" for name in failed
            )
            raise AuditError(
                f"it would fail the audit {told}, so nothing was committed. "
                f"Correct the rows, or let one run pass with the tag {self.waiver(failed)}."
            )
        verdicts = self.verdicts.values()
        marks = {name: mark for each in verdicts for name, mark in each.marks.items()}
        return Clearance(marks, any(each.is_news for each in verdicts))

    def _verdict(self, name: str, subject: Subject) -> Verdict:
        try:
            with error_context(subject.table.handle.name):
                return self.rules[name].judge(subject)
        except InputError as error:
            error.message = f"the audit {name!r} cannot be run: {error.message}"
            raise
