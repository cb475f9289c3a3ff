"""Text as a number that fits a record. Tables store these numbers, so the hash never changes."""

import hashlib


def digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
