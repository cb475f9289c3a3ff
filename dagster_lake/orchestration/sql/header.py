"""The comment at the top of a query: its description, and its options in YAML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from textwrap import dedent
from typing import Any

import yaml

from dagster_lake.model.errors import InputError
from dagster_lake.model.keyword_options import options_of
from dagster_lake.orchestration.config.dagster_arguments import NamelessArguments
from dagster_lake.orchestration.config.table_options import OPTION_NAMES
from dagster_lake.orchestration.config.validation import suggestion
from dagster_lake.orchestration.sql.yaml_options import YAML_OPTIONS, python_options
from dagster_lake.views.sql.syntax.text import SqlText

_COMMENT = re.compile(r"\s*(?:--+(?P<line>.*)|/\*+(?P<block>(?s:.*?))\*/)")
_OPTION = re.compile(r"(?P<name>\w+(?:[ -]\w+){0,2}) ?(?P<sign>[:=])")
_OF_DBT = {"materialized", "unique_key", "incremental_strategy", "on_schema_change"}
_OF_RULES = {"condition", "on_violation"}
_OF_PYTHON = {*OPTION_NAMES, *options_of(NamelessArguments), "group"} - YAML_OPTIONS


@dataclass
class _Entry:
    offset: int
    lines: list[str]


def header_options(sql: SqlText) -> dict[str, Any]:
    """A line that starts with an option's name sets it, with the indented lines below. The rest is prose."""
    prose, entries, lines = list[str](), list[_Entry](), _lines(sql.text)
    margin, is_open = min((_indent(line) for _, line in lines if line), default=0), False
    for offset, line in lines:
        if is_open and (not line or _indent(line) > margin + 1 or line.lstrip()[:2] == "- "):
            entries[-1].lines.append(line)
            prose += [""] * (not line)
        elif is_open := _indent(line) <= margin + 1 and _is_option(line.strip()):
            entries.append(_Entry(offset + _indent(line), [line]))
        else:
            prose.append(line)
    options: dict[str, Any] = {}
    for entry in entries:
        try:
            options |= _parsed(dedent("\n".join(entry.lines)), options)
        except InputError as error:
            raise InputError(f"{sql.place(entry.offset)}: {error.message}") from None
    description = dedent("\n".join(prose)).strip()
    description = "\n\n".join(filter(None, [options.get("description"), description]))
    return {**options, "description": description} if description else options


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


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_option(line: str) -> bool:
    """Also what looks like one, so that a slip in its name is not taken for prose."""
    if not (found := _OPTION.match(line)):
        return False
    given, name = found["name"], _plain(found["name"])
    is_near = "_" in given or (given.islower() and " " not in given)
    return name in YAML_OPTIONS | _OF_DBT or (
        is_near and (name in _OF_PYTHON | _OF_RULES or bool(get_close_matches(name, YAML_OPTIONS, 1, 0.8)))
    )


def _plain(name: str) -> str:
    return re.sub("[ -]", "_", name.lower())


def _parsed(text: str, earlier: Mapping[str, Any]) -> Mapping[str, Any]:
    found = _OPTION.match(text)
    assert found is not None
    name, rest = _plain(found["name"]), text[found.end() :]
    if name in _OF_DBT:
        raise InputError(
            f"`{name}` is an option of dbt. A view works out its own increments, so leave it out."
        )
    if name in _OF_RULES:
        raise InputError(f"`{name}` is part of a rule. Indent it under its `-` in `expect` or `audits`.")
    if name in _OF_PYTHON:
        raise InputError(f"a comment cannot set `{name}`.{suggestion(name, YAML_OPTIONS)}")
    if name == "description" and not rest.lstrip().startswith(("|", ">", '"')):
        options = {name: " ".join(rest.split())}  # In YAML, a colon or a `#` would end it.
    elif found["sign"] == "=" or name != found["name"]:
        raise InputError(f"write the option as `{name}: value`. If this line is prose, start it otherwise.")
    else:
        try:
            options = python_options({name: yaml.safe_load(f"{name}: {rest}")[name]})
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(
                f"the option {name} is not valid YAML ({getattr(error, 'problem', error)}). "
                "Put a text that has a comma or a colon in double quotes."
            ) from None
    if options.keys() & earlier.keys():
        raise InputError(f"the option {name} is set twice. Keep one.")
    return options
