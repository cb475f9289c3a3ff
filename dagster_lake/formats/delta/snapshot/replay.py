"""The log's actions, reconciled."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import polars as pl

from dagster_lake.formats.delta.metadata.actions import Action, Actions, LogicalFile, file_frame, logical_file

_MOST_WAITING = 1000
"""Commits whose removals nobody has asked about."""


@dataclass(frozen=True)
class Replay:
    """What is left of the actions up to some version."""

    metadata: Action | None = None
    protocol: Action | None = None
    transactions: Mapping[str, Action] = field(default_factory=dict)
    domains: Mapping[str, Action] = field(default_factory=dict)
    adds: pl.DataFrame = field(default_factory=lambda: file_frame("add", []))
    earlier_removes: Callable[[], pl.DataFrame] = field(default=partial(file_frame, "remove", []))
    waiting: Sequence[Actions] = ()
    """The commits since `earlier_removes`. Only checkpoints and expiry need them worked in."""

    @cached_property
    def removes(self) -> pl.DataFrame:
        return _removes_after(self.earlier_removes(), self.waiting)

    def after(self, later: Iterable[Actions]) -> "Replay":
        commits, metadata, protocol = list(later), self.metadata, self.protocol
        transactions, domains = dict(self.transactions), dict(self.domains)
        for actions in commits:
            metadata = actions.get("metaData", [metadata])[-1]
            protocol = actions.get("protocol", [protocol])[-1]
            transactions |= {action["appId"]: action for action in actions.get("txn", ())}
            domains |= {action["domain"]: action for action in actions.get("domainMetadata", ())}
        is_settled = "removes" in vars(self) or len(self.waiting) > _MOST_WAITING
        return Replay(
            metadata,
            protocol,
            transactions,
            {name: action for name, action in domains.items() if not action.get("removed")},
            _adds_after(self.adds, commits),
            self.removes.clone if is_settled else self.earlier_removes,
            commits if is_settled else [*self.waiting, *commits],
        )


def _adds_after(before: pl.DataFrame, commits: Sequence[Actions]) -> pl.DataFrame:
    """A path is added only once, and within a commit an `add` outlasts a `remove`."""
    live: dict[str, Action] = {}
    added, removed = set[str](), set[LogicalFile]()
    for actions in commits:
        for path, mask in map(logical_file, actions.get("remove", ())):
            removed.add((path, mask))
            if path in live and logical_file(live[path])[1] == mask:
                del live[path]
        for action in actions.get("add", ()):
            added.add(path := logical_file(action)[0])
            live.pop(path, None)  # So that it comes last.
            live[path] = action
    if added and before.height:
        before = before.filter(~before["file"].is_in(list(added)))
    return _joined(
        "add", _without(before, [each for each in removed if each[0] not in added]), list(live.values())
    )


def _removes_after(before: pl.DataFrame, commits: Sequence[Actions]) -> pl.DataFrame:
    newest: dict[LogicalFile, Action | None] = {}
    for actions in commits:
        newest |= {logical_file(action): action for action in actions.get("remove", ())}
        newest |= dict.fromkeys(map(logical_file, actions.get("add", ())))
    return _joined("remove", _without(before, newest), list(filter(None, newest.values())))


def _without(files: pl.DataFrame, named: Collection[LogicalFile]) -> pl.DataFrame:
    if not named or files.is_empty():
        return files
    gone = pl.DataFrame(list(named), {"file": pl.String, "mask_id": pl.String}, orient="row")
    return files.join(gone, ["file", "mask_id"], "anti", nulls_equal=True, maintain_order="left")


def _joined(action_type: str, files: pl.DataFrame, actions: list[Action]) -> pl.DataFrame:
    return pl.concat([files, file_frame(action_type, actions)]) if actions else files
