"""What a landed file may ask of us. They are far above what people bring, and checked before the work."""

LINE_BYTES = 16 * 2**20
"""Of a CSV row or a JSON record, and so of a cell."""
COLUMNS = 2_000
"""Of a CSV file, and the distinct keys of JSON at all depths."""
DEPTH = 32
UNPACKED_RATIO, ALWAYS_UNPACKED_BYTES = 500, 256 * 2**20


def most_unpacked(packed_bytes: int) -> int:
    return max(ALWAYS_UNPACKED_BYTES, UNPACKED_RATIO * packed_bytes)
