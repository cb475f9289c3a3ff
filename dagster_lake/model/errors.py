"""The errors that users see. Each names the table, the cause and the way out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from polars.exceptions import PolarsError
from pyarrow import ArrowException

_OF_VALUES = ArithmeticError | LookupError | PolarsError | RecursionError | ValueError | ArrowException
_OF_CODE = AssertionError | AttributeError | TypeError
_WRONG_CALL = re.compile(r"\(\) (takes|got|missing) ")


class LakeError(Exception):
    """The root of every error that this package raises."""

    def __init__(self, message: str, table: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.table = table

    def __str__(self) -> str:
        return f"Table {self.table}: {self.message}" if self.table else self.message


class InputError(LakeError):
    """An argument, an option or the rows given cannot be used."""


class SchemaError(InputError):
    """Columns or types do not fit the table."""


class ConstraintError(InputError):
    """The write would break a rule of the table."""


class TableNotFoundError(LakeError):
    """There is no table at the location."""


class TableExistsError(LakeError):
    """There is a table at the location already."""


class VersionNotFoundError(LakeError):
    """The version never existed, or has expired."""


class GapError(LakeError):
    """The changes since a version cannot be known."""


class UnsupportedError(LakeError):
    """The table uses a feature that is not implemented here."""


class ConflictError(LakeError):
    """Other writers got in the way. Nothing was committed."""


class CommitUnknownError(LakeError):
    """Storage did not say whether the commit landed."""


class StorageError(LakeError):
    """Storage refused or failed a request."""


class AccessDeniedError(StorageError):
    """The credentials do not allow the request."""


class RefusedError(StorageError):
    """A catalog turned a request down, so it had no effect."""


class NoListingError(UnsupportedError):
    """The storage neither lists nor deletes files, as in S3 Tables, which cleans up by itself."""


class ClusterError(LakeError):
    """Spark could not do its part."""


class DamagedTableError(LakeError):
    """A file of the table cannot be understood."""


class MissingFileError(DamagedTableError):
    """A file that the table needs is gone."""


def unsupported(what: str, verb: str) -> UnsupportedError:
    return UnsupportedError(
        f"it uses {what}, which dagster-lake cannot {verb}. "
        f"{verb.capitalize()} it with an engine that can, or drop the feature there."
    )


def by_rewriting(step: str) -> str:
    """The way out when a column cannot change in place. An overwrite with new rows would lose the old."""
    return (
        "To keep its rows, rewrite them while nothing else writes: "
        f'`table.overwrite(table.scan().{step}, schema_mode="overwrite")`. '
        "That forgets the deletes that `sequence_by` remembers, so give an asset with `Changes` inputs a "
        "full refresh afterwards."
    )


BY_COPYING = (
    "Declare what it has. To change it, create a new table with the new setting, append `table.scan()` to "
    "that, and give the asset its `uri`. An asset with `Changes` inputs and no partitions can run a full "
    "refresh instead."
)
"""The way out when a table's key or partitioning cannot change in place."""


def damage(what: str, verdict: str, cause: object) -> LakeError:
    """For a parser of stored metadata, where a value of the wrong type is damage and a wrong call is not."""
    if isinstance(cause, AssertionError | NameError) or (
        isinstance(cause, TypeError) and _WRONG_CALL.search(str(cause))
    ):
        return _unexpected(what, cause)
    told = _brief(cause) if isinstance(cause, Exception) else cause
    return DamagedTableError(f"{what} {verdict} ({told}). Restore it from a backup.")


@contextmanager
def error_context(table: str) -> Iterator[None]:
    """Name `table` in the errors raised inside, so that inner code need not carry the name."""
    try:
        yield
    except LakeError as error:
        error.table = error.table or table
        raise
    except Exception as error:
        frames = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        # No user's code runs in a format, and metadata that parses can still make no sense.
        if modules := [name for name in frames if name.startswith("dagster_lake.formats.")]:
            if isinstance(error, _OF_VALUES) and not any(".write." in name for name in modules):
                raise DamagedTableError(
                    f"its metadata cannot be understood ({_brief(error)}). "
                    "Restore it from a backup, or report this if other engines read the table.",
                    table,
                ) from error
            if isinstance(error, _OF_VALUES | _OF_CODE):
                raise _unexpected("its metadata", error, table) from error
        if isinstance(error, PolarsError):
            cause = str(error).partition("\n\n")[0]
            raise InputError(
                f"Polars could not evaluate the rows or an expression: {cause}", table
            ) from error
        raise


def _unexpected(what: str, error: Exception, table: str | None = None) -> LakeError:
    return LakeError(
        f"dagster-lake failed while working with {what} ({_brief(error)}). This is a fault in dagster-lake, "
        "or metadata that it does not expect. If other engines read the table, report this with its "
        "traceback.",
        table,
    )


def _brief(error: Exception) -> str:
    cause = str(error).partition("\n\n")[0][:300]
    return f"{type(error).__name__}: {cause}"
