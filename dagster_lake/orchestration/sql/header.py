"""The comment at the top of a query: its description, and its options in YAML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from textwrap import dedent
from typing import Any

import yaml

from dagster_lake.model.errors import InputError
from dagster_lake.orchestration.sql.yaml_options import YAML_OPTIONS, python_options
from dagster_lake.views.sql.syntax.text import SqlText

_COMMENT = re.compile(r"\s*(?:--+(?P<line>.*)|/\*+(?P<block>(?s:.*?))\*/)")
_OPTION = re.compile(r"(?P<name>\w+) ?(?P<sign>[:=])")
_OF_DBT = {"materialized", "unique_key", "incremental_strategy", "on_schema_change"}


@dataclass
class _Entry:
    offset: int
    lines: list[str]


def header_options(sql: SqlText) -> dict[str, Any]:
    """A line that starts with an option's name sets it, with the indented lines below. The rest is prose."""
    prose, entries, indent = list[str](), list[_Entry](), None
    for offset, line in _lines(sql.text):
        depth = len(line) - len(line.lstrip())
        if indent is not None and line.strip() and (depth > indent or line[depth:].startswith("- ")):
            entries[-1].lines.append(line)
        elif _is_option(line.strip()):
            entries.append(_Entry(offset + depth, [line]))
            indent = depth
        else:
            prose.append(line)
            indent = None
    options: dict[str, Any] = {}
    for entry in entries:
        try:
            options |= _parsed(dedent("\n".join(entry.lines)), options)
        except InputError as error:
            raise InputError(f"{sql.place(entry.offset)}: {error.message}") from None
    description = dedent("\n".join(prose)).strip()
    return {"description": description, **options} if description else options


def _lines(text: str) -> list[tuple[int, str]]:
    lines, end = [], 0
    while found := _COMMENT.match(text, end):
        kind, end = str(found.lastgroup), found.end()
        offset = found.start(kind)
        for line in found[kind].split("\n"):
            start = len(star[0]) if kind == "block" and (star := re.match(r"\s*\*(?= |$)", line)) else 0
            lines.append((offset + start, line[start:].rstrip().replace("\xa0", " ").expandtabs(4)))
            offset += len(line) + 1
    return lines


def _is_option(line: str) -> bool:
    """Also what looks like one, so that a slip in its name is not taken for prose."""
    if not (found := _OPTION.match(line)):
        return False
    name = found["name"]
    is_near = "_" in name or name.islower()
    return name in YAML_OPTIONS or (
        is_near and bool(get_close_matches(name.lower(), YAML_OPTIONS | _OF_DBT, 1, 0.8))
    )


def _parsed(text: str, earlier: Mapping[str, Any]) -> Mapping[str, Any]:
    found = _OPTION.match(text)
    assert found is not None
    name = found["name"]
    if name in _OF_DBT:
        raise InputError(
            f"`{name}` is an option of dbt. A view works out its own increments, so leave it out."
        )
    if found["sign"] == "=":
        raise InputError(f"write the option as `{name}: value`.")
    try:
        value = yaml.safe_load(f"{name}: {text[found.end() :]}")[name]
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(
            f"the option {name} is not valid YAML ({getattr(error, 'problem', error)})."
        ) from None
    options = python_options({name: value})
    if options.keys() & earlier.keys():
        raise InputError(f"the option {name} is set twice. Keep one.")
    return options
