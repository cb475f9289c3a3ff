"""Tell what kind of place a path in a table's metadata names."""

import re

_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_BLOB_ENDPOINT = re.compile(r"^wasb(s?)://([^/@]+@[^/.]+)\.blob\.", re.IGNORECASE)
_AZURE_ACCOUNT = re.compile(r"\w+://[^/@]+@([^/.]+)\.")


def is_absolute(path: str) -> bool:
    return path.startswith(("/", "file:/")) or "://" in path or has_drive(path)


def has_drive(path: str) -> bool:
    return _DRIVE.match(path) is not None


def scheme_of(path: str) -> str:
    return "file" if path.startswith("/") or has_drive(path) else canonical(path).partition(":")[0].lower()


def account_of(url: str) -> str | None:
    """The storage account that an Azure URL names. adlfs ignores it, since a client serves just one."""
    return found[1].lower() if (found := _AZURE_ACCOUNT.match(url)) else None


def canonical(url: str) -> str:
    """wasbs:// names the same files as abfss://, the spelling that adlfs takes."""
    return _BLOB_ENDPOINT.sub(r"abfs\1://\2.dfs.", url)
