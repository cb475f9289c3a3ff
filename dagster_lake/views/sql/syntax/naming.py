"""The names of a query's columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sqlglot import exp

from dagster_lake.views.sql.syntax.calls import bare, call_of
from dagster_lake.views.sql.syntax.mistakes import Syntax

_MOST_WORDS = 4


class Name(NamedTuple):
    text: str
    is_made_up: bool = False


def name_of(item: Syntax) -> Name:
    """An expression without a name has one from its outermost function and its columns."""
    if isinstance(item, exp.Alias):
        return Name(item.alias)
    if isinstance(node := bare(item), exp.Column | exp.Dot) and isinstance(
        node.expression or node.this, exp.Identifier
    ):
        return Name(node.name)
    call = call_of(node.this if isinstance(node, exp.Window) else node)
    columns = sorted(node.find_all(exp.Column), key=lambda each: each.this.meta.get("start", 0))
    words = [call.name, *["star"] * (call.name == "count" and not call.arguments)] if call else []
    words = list(dict.fromkeys([*words, *(each.name.lower() for each in columns)]))[:_MOST_WORDS]
    text = "_".join(re.findall("[a-z0-9]+", " ".join(words)))
    return Name(text if text[:1].isalpha() else f"value_{text}".strip("_"), is_made_up=True)


def told_apart(names: Sequence[Name]) -> list[Name]:
    """A repeated name gets a number. One that was made up yields to one that was given."""
    taken, found = set[str](), list(names)
    for at in sorted(range(len(names)), key=lambda at: names[at].is_made_up):
        text, number = names[at].text, 0
        while text.lower() in taken:
            text = f"{names[at].text}_{(number := number + 1)}"
        taken.add(text.lower())
        found[at] = names[at]._replace(text=text)
    return found
