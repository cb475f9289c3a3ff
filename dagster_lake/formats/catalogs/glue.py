"""The Delta tables of AWS Glue. PyIceberg sets up its client, and has its Iceberg tables."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from dagster_lake.formats.catalogs.access import Settings, asking, pyiceberg_catalog
from dagster_lake.formats.catalogs.directory import Directory, Registration, aws_credentials, sql_type
from dagster_lake.model.errors import InputError, RefusedError

_PROVIDER = "spark.sql.sources.provider"
_SESSION_SETTINGS = {
    "profile_name": "profile-name",
    "aws_access_key_id": "access-key-id",
    "aws_secret_access_key": "secret-access-key",
    "aws_session_token": "session-token",
}


class GlueDirectory(Directory):
    @classmethod
    def of(cls, settings: Settings, name: Sequence[str]) -> Self:
        if len(name) > 2:
            raise InputError(
                "Glue names a table as database.table. Give it a `catalog_table`.", ".".join(name)
            )
        return cls(settings, tuple(name) if name[1:] else ("default", *name))

    @property
    def _glue(self) -> Any:
        return pyiceberg_catalog(self.settings).glue  # type: ignore[attr-defined]

    def find(self) -> Registration | None:
        database, name = self.name
        with asking(self.settings, self.label, "load it"):
            try:
                table = self._glue.get_table(DatabaseName=database, Name=name)["Table"]
            except self._glue.exceptions.EntityNotFoundException:
                return None
        told, storage = table.get("Parameters", {}), table.get("StorageDescriptor", {})
        kind = told.get("table_type") or told.get(_PROVIDER) or told.get("classification") or "hive"
        # Spark leaves a placeholder as the location.
        location = storage.get("SerdeInfo", {}).get("Parameters", {}).get("path") or storage.get(
            "Location", ""
        )
        meta = self._glue.meta
        arn = f"arn:{meta.partition}:glue:{meta.region_name}:{table.get('CatalogId')}:table/{database}/{name}"
        return Registration(kind.lower(), location, arn if table.get("IsRegisteredWithLakeFormation") else "")

    def register(
        self, location: str, fields: Sequence[Mapping[str, Any]], partition_by: Sequence[str]
    ) -> bool:
        """As Athena, Spark and Trino each know a Delta table. They take its partitions from its log."""
        database, name = self.name
        storage = {
            "Columns": [
                {"Name": each["name"], "Type": sql_type(each["type"]).replace("timestamp_ntz", "timestamp")}
                for each in fields
            ],
            "Location": location,
            "NumberOfBuckets": -1,
            "Compressed": False,
            "InputFormat": "org.apache.hadoop.mapred.SequenceFileInputFormat",
            "OutputFormat": "org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
            "SerdeInfo": {
                "SerializationLibrary": "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
                "Parameters": {"path": location},
            },
        }
        table = {
            "Name": name,
            "TableType": "EXTERNAL_TABLE",
            "Parameters": {"EXTERNAL": "TRUE", "table_type": "delta", _PROVIDER: "delta"},
            "StorageDescriptor": storage,
        }
        with asking(self.settings, self.label, "create it"):
            errors = self._glue.exceptions
            try:
                self._glue.get_database(Name=database)
            except errors.EntityNotFoundException:
                with suppress(errors.AlreadyExistsException):
                    self._glue.create_database(DatabaseInput={"Name": database})
            with suppress(errors.AlreadyExistsException):
                self._glue.create_table(DatabaseName=database, TableInput=table)
                return True
        return False

    def credentials(self, location: str, table: Registration | None) -> Settings:
        """Lake Formation gives them only for whole tables, since we name no filter that we could apply."""
        if table is None or not table.id:
            return {}
        import boto3

        given = {
            option: self.settings.get(f"glue.{name}") or self.settings.get(f"client.{name}")
            for option, name in _SESSION_SETTINGS.items()
        }

        def allowing(permission: str) -> Settings:
            with asking(self.settings, self.label, "give credentials"):
                client = boto3.Session(**given, region_name=self._glue.meta.region_name).client(
                    "lakeformation", endpoint_url=self.settings.get("lakeformation.endpoint")
                )
                keys = client.get_temporary_glue_table_credentials(
                    TableArn=table.id, Permissions=[permission]
                )
            return aws_credentials(keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])

        with suppress(RefusedError):
            return allowing("ALL")
        return allowing("SELECT")
