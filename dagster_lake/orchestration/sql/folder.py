"""A folder of .sql files as views."""

import os
import re
from pathlib import Path
from typing import Any, Unpack

import dagster as dg

from dagster_lake.model.errors import InputError, error_context
from dagster_lake.model.keyword_options import showing_options
from dagster_lake.orchestration.config.validation import refuse_options
from dagster_lake.orchestration.sql.header import header_options
from dagster_lake.orchestration.sql.view import SqlViewOptions, prefixed, sql_view
from dagster_lake.views.sql.syntax.parsing import MOST_CHARACTERS
from dagster_lake.views.sql.syntax.references import TableName
from dagster_lake.views.sql.syntax.text import SqlText

_MERGED = ("metadata", "tags", "table_properties")


@showing_options
def build_sql_views(
    folder: str | os.PathLike[str], **options: Unpack[SqlViewOptions]
) -> list[dg.AssetsDefinition]:
    """Define a view for each .sql file in a folder, as `build_sql_view` does.

    The comment at the top of a file is its description, and can set options. Those win over the ones given
    here, which are for all files.

    Args:
        folder: A file's path in it is its key: `sales/revenue.sql` is the asset "sales/revenue".

    Example::

        models = build_sql_views(Path(__file__).parent / "models", group_name="gold")
    """
    root = Path(folder)
    with error_context(str(root)):
        refuse_options(options, ["uri", "catalog_table", "ins"], "a whole folder")
        files = _files(root)
    keys = {name: prefixed(_key(root, path), options) for name, path in files.items()}
    views = []
    for name, path in files.items():
        with error_context(keys[name].to_user_string()):
            text = SqlText(_text(path), str(path))
            own = header_options(text)
            given: dict[str, Any] = dict(options)
            merged = {
                each: {**given[each], **own[each]} for each in _MERGED if given.get(each) and each in own
            }
            views.append(sql_view(keys[name], text, given | own | merged, keys))
    return views


def _key(root: Path, path: Path) -> dg.AssetKey:
    return dg.AssetKey(path.relative_to(root).with_suffix("").parts)


def _files(root: Path) -> dict[TableName, Path]:
    """By their names in lower case. Hidden ones, such as an editor's copies, are left out."""
    if not root.is_dir():
        raise InputError(
            f"there is no folder {str(root.absolute())!r}. Give the one that holds the .sql files."
        )
    found: dict[TableName, Path] = {}
    for path in sorted(root.rglob("*.[sS][qQ][lL]")):
        parts = _key(root, path).path
        if path.is_dir() or any(each.startswith(".") for each in parts):
            continue
        if not all(re.fullmatch(r"[A-Za-z0-9_]+", each) for each in parts):
            raise InputError(
                f"{path} cannot name an asset. Use only letters, digits and underscores in its path."
            )
        if (other := found.setdefault(tuple(map(str.lower, parts)), path)) != path:
            raise InputError(f"{other} and {path} have one name in SQL. Rename one.")
    if not found:
        raise InputError("it holds no .sql file. Add one with a SELECT.")
    return found


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS + 1)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
