"""The errors that users see. Each names the table, the cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from polars.exceptions import PolarsError
from pyarrow import ArrowException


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
        f'`table.overwrite(table.scan().{step}, schema_mode="overwrite")`.'
    )


def damage(what: str, verdict: str, cause: object) -> LakeError:
    """For a parser of stored metadata. An error that a wrong call raises as well proves no damage."""
    is_mistake = isinstance(cause, AssertionError | AttributeError | NameError | TypeError)
    if is_mistake and not isinstance(cause, ArrowException):
        return _unexpected(what, cause)
    told = repr(cause) if isinstance(cause, Exception) and type(cause) is not ValueError else cause
    return DamagedTableError(f"{what} {verdict} ({told}). Restore it from a backup.")


def _unexpected(what: str, error: object, table: str | None = None) -> LakeError:
    cause = str(error).partition("\n\n")[0][:300]
    return LakeError(
        f"dagster-lake failed while working with {what} ({type(error).__name__}: {cause}). This is a fault "
        "in dagster-lake, or metadata that it does not expect. If other engines read the table, report "
        "this with its traceback.",
        table,
    )


@contextmanager
def error_context(table: str) -> Iterator[None]:
    """Name `table` in the errors raised inside, so that inner code need not carry the name."""
    try:
        yield
    except LakeError as error:
        error.table = error.table or table
        raise
    except Exception as error:
        if _is_from_a_format(error):
            raise _unexpected("its metadata", error, table) from error
        if isinstance(error, PolarsError):
            cause = str(error).partition("\n\n")[0]
            raise InputError(
                f"Polars could not evaluate the rows or an expression: {cause}", table
            ) from error
        raise


def _is_from_a_format(error: Exception) -> bool:
    """Metadata that parses can still make no sense, and that cannot be told from a mistake of ours."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    is_of_data = isinstance(
        error,
        ArithmeticError
        | AssertionError
        | AttributeError
        | LookupError
        | PolarsError
        | RecursionError
        | TypeError
        | ValueError
        | ArrowException,
    )
    return is_of_data and any(name.startswith("dagster_lake.formats.") for name in modules)
