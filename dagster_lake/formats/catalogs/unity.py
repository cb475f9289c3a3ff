"""Unity Catalog, through its own client."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from fsspec.asyn import get_loop, sync

from dagster_lake.formats.catalogs.access import Settings, asking
from dagster_lake.formats.catalogs.directory import Directory, Registration, aws_credentials, sql_type
from dagster_lake.model.errors import InputError, RefusedError, StorageError

try:
    from unitycatalog import client as unity
except ImportError as error:
    raise StorageError("Unity Catalog cannot be used. Install dagster-lake[unity].") from error

_API = "/api/2.1/unity-catalog"
_SECONDS = 60.0


class UnityDirectory(Directory):
    @classmethod
    def of(cls, settings: Settings, name: Sequence[str]) -> Self:
        """`warehouse` is the catalog for names that have none."""
        whole = (*[settings.get("warehouse"), "default"][: max(0, 3 - len(name))], *name)
        if len(whole) != 3 or not all(whole) or not settings.get("uri"):
            raise InputError(
                "Unity Catalog needs its `uri`, and names a table as catalog.schema.table. Give all three "
                "parts, or give the catalog as its setting `warehouse`.",
                ".".join(name),
            )
        return cls(settings, tuple(map(str, whole)))

    def find(self) -> Registration | None:
        found = self._ask(
            "load it",
            lambda api: unity.TablesApi(api).get_table_without_preload_content(self.label),
            unless="NOT_FOUND",
        )
        if found is None:
            return None
        return Registration(
            found.get("data_source_format", found["table_type"]).lower(),
            found.get("storage_location", ""),
            found["table_id"],
            is_managed=found["table_type"] != "EXTERNAL",
        )

    def register(
        self, location: str, fields: Sequence[Mapping[str, Any]], partition_by: Sequence[str]
    ) -> bool:
        catalog, schema, name = self.name
        columns = [
            unity.ColumnInfo(
                name=each["name"],
                type_text=sql_type(each["type"]),
                type_json=json.dumps(each),
                type_name=_type_name(each["type"]),
                position=at,
                nullable=each["nullable"],
                partition_index=partition_by.index(each["name"]) if each["name"] in partition_by else None,
            )
            for at, each in enumerate(fields)
        ]
        table = unity.CreateTable(
            name=name,
            catalog_name=catalog,
            schema_name=schema,
            table_type=unity.TableType.EXTERNAL,
            data_source_format=unity.DataSourceFormat.DELTA,
            columns=columns,
            storage_location=location,
        )
        if not self._ask(
            "load its schema",
            lambda api: unity.SchemasApi(api).get_schema_without_preload_content(f"{catalog}.{schema}"),
            unless="NOT_FOUND",
        ):
            new = unity.CreateSchema(name=schema, catalog_name=catalog)
            self._ask(
                "create its schema",
                lambda api: unity.SchemasApi(api).create_schema_without_preload_content(new),
                unless="ALREADY_EXISTS",
            )
        created = self._ask(
            "create it",
            lambda api: unity.TablesApi(api).create_table_without_preload_content(table),
            unless="ALREADY_EXISTS",
        )
        return created is not None

    def credentials(self, location: str, table: Registration | None) -> Settings:
        def for_table(id: str, operation: unity.TableOperation) -> Any:
            wanted = unity.GenerateTemporaryTableCredential(table_id=id, operation=operation)
            return self._ask(
                "give credentials",
                lambda api: unity.TemporaryCredentialsApi(
                    api
                ).generate_temporary_table_credentials_without_preload_content(wanted),
            )

        if table is None:
            operation = unity.PathOperation.PATH_CREATE_TABLE
            place = unity.GenerateTemporaryPathCredential(url=location, operation=operation)
            return _as_settings(
                self._ask(
                    "give credentials",
                    lambda api: unity.TemporaryCredentialsApi(
                        api
                    ).generate_temporary_path_credentials_without_preload_content(place),
                )
            )
        with suppress(RefusedError):
            if not table.is_managed:
                return _as_settings(for_table(table.id, unity.TableOperation.READ_WRITE))
        return _as_settings(for_table(table.id, unity.TableOperation.READ))

    def _ask(self, action: str, request: Callable[[Any], Awaitable[Any]], unless: str | None = None) -> Any:
        """None for the error `unless`. Replies stay JSON: the client's models refuse newer types."""

        async def reply() -> Any:
            host = self.settings["uri"].rstrip("/").removesuffix(_API) + _API
            async with unity.ApiClient(unity.Configuration(host=host)) as api:
                if token := self.settings.get("token"):
                    api.set_default_header("Authorization", f"Bearer {token}")
                response = await request(api)
                text = await response.text()
            if response.ok:
                return json.loads(text)
            # Its servers differ in their codes: Databricks says TABLE_DOES_NOT_EXIST.
            is_missing = unless == "NOT_FOUND" and response.status == 404 and "error_code" in text
            if is_missing or (unless == "ALREADY_EXISTS" and unless in text):
                return None
            raise unity.ApiException(response.status, text)

        with asking(self.settings, self.label, action):
            return sync(get_loop(), reply, timeout=_SECONDS)


def _type_name(dtype: str | Mapping[str, Any]) -> unity.ColumnTypeName:
    name = dtype.partition("(")[0] if isinstance(dtype, str) else dtype["type"]
    return unity.ColumnTypeName({"integer": "int", "void": "null"}.get(name, name).upper())


def _as_settings(given: Mapping[str, Any]) -> Settings:
    if aws := given.get("aws_temp_credentials"):
        return aws_credentials(aws["access_key_id"], aws["secret_access_key"], aws.get("session_token"))
    if azure := given.get("azure_user_delegation_sas"):
        return {"adls.sas-token": azure["sas_token"]}
    if google := given.get("gcp_oauth_token"):
        return {"gcs.oauth2.token": google["oauth_token"]}
    return {}
