"""The `defs.yaml` that `dg scaffold` writes for a component."""

from typing import Any

import dagster as dg
from pydantic import BaseModel


def scaffolded(**attributes: Any) -> Any:
    """A new `defs.yaml` starts with these attributes, and loads as it stands."""

    class Example(dg.Scaffolder[BaseModel]):
        def scaffold(self, request: dg.ScaffoldRequest[BaseModel]) -> None:
            dg.scaffold_component(request, attributes)

    return dg.scaffold_with(Example)
