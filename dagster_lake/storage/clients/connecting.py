"""The client for a location."""

import json
from collections.abc import Mapping
from typing import Any

import fsspec

from dagster_lake.model.errors import InputError, StorageError
from dagster_lake.storage.clients.generic import Client
from dagster_lake.storage.clients.local import LocalClient
from dagster_lake.storage.clients.s3 import S3Client

EXTRAS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}


def connect(uri: str, options: Mapping[str, Any]) -> Client:
    protocol = uri.partition("://")[0] if "://" in uri else "file"
    # Not `url_to_fs`, which takes `::` in a path for a chain of file systems.
    try:
        filesystem_class = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        way_out = f"Install dagster-lake[{EXTRAS[protocol]}]" if protocol in EXTRAS else error
        raise StorageError(f"{protocol}:// cannot be used. {way_out}.", uri) from error
    if protocol in ("file", "local"):
        return LocalClient(filesystem_class())
    given = {
        **filesystem_class._get_kwargs_from_urls(uri),
        **{name: _typed(name, each) for name, each in options.items()},
    }
    is_s3 = EXTRAS.get(protocol) == "s3"
    if is_s3:  # By default it has only ten connections.
        configured = fsspec.config.apply_config(filesystem_class, given).get("config_kwargs") or {}
        given["config_kwargs"] = {"max_pool_connections": 2 * Client.io_concurrency, **configured}
    # Another writer's commit must never hide behind a cached listing.
    return client_of(protocol, filesystem_class(**given | {"use_listings_cache": False}))


def client_of(protocol: str, fs: Any) -> Client:
    fs.dircache.use_listings_cache = False  # A catalog's file system is made without that option.
    fs.dircache.clear()
    return S3Client(fs) if EXTRAS.get(protocol) == "s3" else Client(fs)


def endpoint_in(options: Mapping[str, Any]) -> str | None:
    """s3fs takes it in two places."""
    nested = _typed("client_kwargs", options.get("client_kwargs")) or {}
    return options.get("endpoint_url") or nested.get("endpoint_url")


def _typed(name: str, value: Any) -> Any:
    """A resource's options are all text, and to a client "false" would be true."""
    if not isinstance(value, str):
        return value
    if not value.lstrip().startswith("{"):
        return {"true": True, "false": False}.get(value.lower(), value)
    try:
        return json.loads(value)
    except ValueError:
        raise InputError(f"The storage option {name!r} is not valid JSON. Correct it.") from None
