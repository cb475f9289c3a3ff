"""What all catalogs share: their errors, and the way to a table's files with the credentials that they give.

Credentials go by the names of Iceberg's settings, such as `s3.access-key-id`, whichever catalog gave them.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from dagster_lake.model.errors import AccessDeniedError, LakeError, RefusedError, StorageError
from dagster_lake.storage.clients.connecting import EXTRAS, client_of, endpoint_in
from dagster_lake.storage.clients.generic import Client
from dagster_lake.storage.clients.paths import canonical, scheme_of
from dagster_lake.storage.clients.vended import VendedClient
from dagster_lake.storage.redaction import redacted
from dagster_lake.storage.store import CACHE_OPTION, READ_ONLY_OPTION, Store

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog

Settings = Mapping[str, Any]

_GIVES_ACCESS = re.compile(
    r"(s3|client)\.(access-key-id|session-token|signer|profile-name|anonymous)|gcs\.oauth2\.token"
    r"|adls\.(account-key|anon|client-secret|connection-string|credential|token|sas-token(\..*)?)"
)
_NEWER_TYPE = re.compile(rb'("(?:type|element|value)"\s*:\s*)"(variant|geo(?:metry|graphy)\([^"\047]*\))"')
_REFUSALS = (400, 401, 403, 422)


def pyiceberg_catalog(settings: Settings) -> "Catalog":
    return _connect(tuple(sorted(settings.items())))


@lru_cache(maxsize=8)
def _connect(settings: tuple[tuple[str, str], ...]) -> "Catalog":
    from pyiceberg.catalog import load_catalog  # It is slow to import.

    properties = dict(settings)
    catalog = load_catalog(properties.pop("name", "default"), **properties)
    if session := getattr(catalog, "_session", None):  # A REST catalog has one.
        session.hooks["response"].append(_with_types_disguised)
        # With fewer, we would take old files for orphans, and a commit of ours for lost.
        catalog.properties["snapshot-loading-mode"] = "all"
    return catalog


def _with_types_disguised(response: Any, **_: object) -> None:
    """PyIceberg refuses a whole table for a variant, or for a geospatial type as others spell it."""
    response._content = _NEWER_TYPE.sub(rb'\1"geometry(\047disguised \2\047)"', response.content)


def undisguised(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """With the types that the catalog gave."""
    schemas = re.sub(r"geometry\('disguised ([^']*)'\)", r"\1", json.dumps(metadata["schemas"]))
    return {**metadata, "schemas": json.loads(schemas)}


@contextmanager
def asking(settings: Settings, table: str, action: str) -> Iterator[None]:
    try:
        yield
    except LakeError:
        raise
    except Exception as error:  # Each catalog has its own family of errors.
        words, cause = redacted(error, settings)
        if _status(error) in _REFUSALS:
            raise RefusedError(
                f"the catalog refused to {action} ({words}). Check its settings and your permissions.", table
            ) from cause
        raise StorageError(
            f"the catalog could not {action} ({words}). Check the catalog's settings.", table
        ) from cause


def _status(error: BaseException) -> int | None:
    """As aiohttp, botocore and requests tell it."""
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if isinstance(response, Mapping):
        told = response.get("ResponseMetadata", {})
        return None if told.get("RetryAttempts") else told.get("HTTPStatusCode")  # An earlier try may land.
    return getattr(error, "status", getattr(response, "status_code", None))


def catalog_store(
    location: str,
    storage_options: Settings,
    *,
    settings: Settings,
    given: Settings,
    vend: Callable[[], Settings],
) -> Store:
    """`given` are the catalog's `settings` with what it vended for this table. `vend` asks for them again."""
    if scheme_of(location) == "file" or "://" not in location:
        return Store(location, storage_options)
    access = {name: value for name, value in given.items() if _GIVES_ACCESS.fullmatch(name)}
    if not access and (
        storage_options.keys() - {CACHE_OPTION, READ_ONLY_OPTION} or not _is_about_storage(given)
    ):
        return Store(location, {**_place(location, storage_options, given), **storage_options})
    connect = partial(_client, location, endpoint := endpoint_in(storage_options))
    if access.items() <= settings.items():
        return Store(location, storage_options, connect(given, is_vended=False))
    table = location, hash(repr([sorted(settings.items()), endpoint]))
    client = VendedClient(table, partial(connect, given), partial(_renewed, connect, vend))
    return Store(location, storage_options, client)


def _is_about_storage(given: Settings) -> bool:
    return any(name.startswith(("s3.", "adls.", "gcs.", "client.")) for name in given)


def _place(location: str, options: Settings, given: Settings) -> Settings:
    """What a catalog with no keys still knows of the storage, as options for its client."""
    region, proxy = given.get("s3.region") or given.get("client.region"), given.get("s3.proxy-uri")
    config = {"proxies": {"http": proxy, "https": proxy}} if proxy else {}
    if str(given.get("s3.force-virtual-addressing")).lower() == "true":
        config["s3"] = {"addressing_style": "virtual"}
    on_s3 = {
        "endpoint_url": not endpoint_in(options) and given.get("s3.endpoint"),
        "client_kwargs": region and {"region_name": region},
        "config_kwargs": config,
    }
    on_azure = {
        "account_name": given.get("adls.account-name"),
        "account_host": given.get("adls.account-host"),
    }
    known = {"s3": on_s3, "azure": on_azure, "gcs": {"endpoint_url": given.get("gcs.service.host")}}
    return {
        name: value for name, value in known.get(EXTRAS.get(scheme_of(location), ""), {}).items() if value
    }


def _renewed(connect: Callable[[Settings], Client], vend: Callable[[], Settings]) -> Client:
    try:
        return connect(vend())
    except RefusedError as error:  # The request that needed them may have had its effect.
        raise AccessDeniedError(error.message, error.table) from error


def _client(location: str, endpoint: str | None, given: Settings, *, is_vended: bool = True) -> Client:
    from pyiceberg.io.fsspec import FsspecFileIO

    url = urlsplit(canonical(location))
    fs = FsspecFileIO({"s3.endpoint": endpoint, **given}).get_fs(url.scheme, url.hostname)
    if is_vended:  # Otherwise fsspec would keep one for each token until the process ends.
        type(fs)._cache.pop(fs._fs_token, None)
    return client_of(url.scheme, fs)
