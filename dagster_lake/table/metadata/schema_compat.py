"""Whether rows read under an earlier schema still mean the same under a later one."""

from collections.abc import Iterable

import pyarrow as pa
from pyarrow import types

from dagster_lake.model.errors import GapError
from dagster_lake.model.schema import FieldPath, identity
from dagster_lake.model.types import children, shape, type_name, widens


def check_columns_carry_over(
    before: Iterable[pa.Field], after: Iterable[pa.Field], *, by_name_too: bool, parent: FieldPath = ()
) -> None:
    """With `by_name_too`, a name that has passed to another column counts as a change."""
    earlier = {identity(field): field for field in before}
    names = {field.name: known for known, field in earlier.items()}
    for field in after:
        path = (*parent, field.name)
        if by_name_too and names.get(field.name, identity(field)) != identity(field):
            raise GapError(f"its column {'.'.join(path)!r} was replaced by another of the same name.")
        if old := earlier.get(identity(field)):
            _check_type(old.type, field.type, by_name_too, path)


def _check_type(old: pa.DataType, new: pa.DataType, by_name_too: bool, path: FieldPath) -> None:
    if types.is_struct(old) and types.is_struct(new):
        check_columns_carry_over(old, new, by_name_too=by_name_too, parent=path)
    elif shape(old) == shape(new) != "leaf":
        for inner_old, inner_new in zip(children(old), children(new), strict=True):
            _check_type(inner_old.type, inner_new.type, by_name_too, path)
    elif not widens(old, new):
        raise GapError(f"its column {'.'.join(path)!r} changed from {type_name(old)} to {type_name(new)}.")
