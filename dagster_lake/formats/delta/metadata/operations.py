"""Operations under the names that Spark gives them in `commitInfo`."""

from dagster_lake.formats.delta.metadata.actions import Action
from dagster_lake.model.commit import Operation

_NAMES = {
    Operation.CREATE: "CREATE TABLE",
    Operation.MERGE: "MERGE",
    Operation.DELETE: "DELETE",
    Operation.UPDATE: "UPDATE",
    Operation.RESTORE: "RESTORE",
    Operation.COMPACT: "OPTIMIZE",
    Operation.ALTER: "ALTER TABLE",
}
_PARAMETERS = {
    Operation.APPEND: {"mode": "Append"},
    Operation.OVERWRITE: {"mode": "Overwrite"},
    # The condition itself is left out: it may hold the very values that are being erased.
    Operation.REPLACE_WHERE: {"mode": "Overwrite", "predicate": "(not recorded)"},
}


def spell_operation(operation: Operation) -> Action:
    return {
        "operation": _NAMES.get(operation, "WRITE"),
        "operationParameters": _PARAMETERS.get(operation, {}),
    }


def restored_version(info: Action) -> int | None:
    version = str((info.get("operationParameters") or {}).get("version"))
    return int(version) if info.get("operation") == "RESTORE" and version.isdecimal() else None


def operation_of(info: Action) -> Operation:
    name, parameters = str(info.get("operation")), info.get("operationParameters") or {}
    if name == "WRITE" and parameters.get("mode") == "Overwrite":
        is_partial = parameters.get("predicate") not in (None, "[]")
        return Operation.REPLACE_WHERE if is_partial else Operation.OVERWRITE
    if "REPLACE TABLE" in name or name == "TRUNCATE" or parameters.get("outputMode") == "Complete":
        return Operation.OVERWRITE
    if name in {"WRITE", "STREAMING UPDATE"}:
        return Operation.APPEND
    if name == "CLONE":
        return Operation.OVERWRITE
    if name.startswith(("ADD ", "CHANGE ", "DROP ", "RENAME ", "SET ", "UNSET ")):
        return Operation.ALTER
    return next((operation for operation, known in _NAMES.items() if name.startswith(known)), Operation.OTHER)
