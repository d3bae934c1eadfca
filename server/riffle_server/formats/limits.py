"""Limits that turn a damaged or hostile file into a quick refusal. All lie far above real use."""

MAX_ROW_BYTES = 1 << 30  # one row, line, record or tar member, once decoded
MAX_NESTING = 64  # levels of lists and objects in one value
MAX_COLUMNS = 100_000
MAX_EXPANSION = 1000  # decoded bytes for each stored byte, once past MAX_ROW_BYTES; gzip itself stops at 1,032
READ_BATCH_BYTES = 32 << 20  # a huge piece is decoded in batches of about this size
