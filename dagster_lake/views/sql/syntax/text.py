"""The text of a query, with where it came from."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from dagster_lake.model.errors import InputError
from dagster_lake.views.sql.syntax.mistakes import MistakeError, Syntax, printable
from dagster_lake.views.sql.syntax.parsing import parsed
from dagster_lake.views.sql.syntax.references import TableName, definition_of, named_tables, table_name


class SqlText:
    def __init__(self, text: str, file: str | None = None) -> None:
        self.text, self.file = text, file
        self.tables: dict[TableName, Syntax] = {}
        """Each with its first use."""
        self.uses = Counter[int]()
        """How often each part of a WITH clause is used, by its id."""
        with self.placing_mistakes():
            self.tree = parsed(text)
            for table in named_tables(self.tree):
                if definition := definition_of(table):
                    self.uses[id(definition)] += 1
                else:
                    self.tables.setdefault(table_name(table), table)

    def place(self, offset: int | None) -> str:
        if offset is None:
            return self.file or "its SQL"
        line, column = self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset)
        return f"{self.place(None)}, line {line}, column {column}"

    @contextmanager
    def placing_mistakes(self) -> Iterator[None]:
        try:
            yield
        except MistakeError as mistake:
            raise InputError(f"{self.place(mistake.offset)}: {printable(mistake.message)}") from None
        except RecursionError:
            raise InputError(
                f"{self.place(None)}: too many steps rest on each other. Move some into a WITH clause, or "
                "into views of their own."
            ) from None
