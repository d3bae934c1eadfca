"""Every constant that shapes the order. Changing one changes users' runs, so it needs a new ORDER_VERSION."""

ORDER_VERSION = 1

# Hashing: the increment and multipliers of SplitMix64.
GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

# Permutations.
SORT_LIMIT = 1 << 20  # a perfect shuffle of more samples than this uses the Feistel network
FEISTEL_ROUNDS = 6

# The mixture.
PERIOD = 256  # positions whose sources are permuted together
CYCLE = 1 << 40  # stated weights are shares of this
SOURCE_BITS = 20  # low bits of a sort key that hold the source
RAMP_STEPS = 64  # in which a schedule entry with `over` moves to its weights
DECIMAL_DIGITS = 50  # precision of the powers that a temperature needs

# Blocks and windows.
BLOCK_BYTES = 1 << 20  # formats cut pieces, and the catalog joins them, at about this size
MIN_ROW_BYTES = 32  # a row counts as at least this, which bounds the samples in a window
# Token files and tokenized text are cut by tokens, so their width changes no order. Their blocks are larger than
# others, since packing one takes about a millisecond whatever its size.
PIECE_TOKENS = 1 << 20
TOKEN_BYTES = 2
MIN_BLOCK_SEQUENCES = 256  # a block pads only its last sequence, so this bounds the padding
WINDOW_BYTES = 256 << 20  # the default window of one source
ALL_WINDOWS_BYTES = 32 << 30  # the default windows of all sources together
MIN_DEFAULT_WINDOW = 8  # blocks
MAX_STRIPES = 16  # a wider window deals its blocks in cohorts
MAX_READ_RATIO = 8  # a block joins at most this many blocks' worth of pieces, however few rows a filter keeps

# Partitions and buckets.
MEMBER_SEQUENCES = 16  # in a block for each member of a partition, on average, since each pads its last sequence
MOST_PARTITION_TOKENS = 1 << 25  # but a block is made no larger than this for that
EDGE_BITS = 6  # the significant bits of an edge that Riffle chooses, so two of them differ by 1.6% or more
EDGE_RANGE_BITS = 16  # no such edge is this many halvings below the longest sample
MOST_DEFAULT_BUCKETS = 32
BUCKET_TOLERANCE = 0.02  # by default there are the fewest buckets that cost at most this much more than the best

# Lazy sources.
UNCOUNTED = (1 << 32) - 5  # stands for the size of one. It is no round number, which a recipe's `epoch` might equal
TEXT_BYTES_IN_TOKEN = 4  # assumed, so that a block of text has about PIECE_TOKENS
MIN_LAZY_BLOCK_BYTES = 4 << 10  # blocks are smaller than usual where a stated window would hold too few
ASSUMED_EXPANSION = 4  # of small compressed files, when they are joined into a block
MAX_BLOCK_EXPANSION = 32  # a file that expands more than this gets larger blocks, not more
TABLE_EXTENT_BLOCKS = 16  # an extent of a Parquet file has the stored bytes of so many blocks
MIN_OPEN_EXTENTS = 2  # twice that with the default window
MAX_OPEN_EXTENTS = 8

# Fingerprints. They change no order, but stored checkpoints hold them.
DIGEST_WHOLE_BYTES = 1 << 20  # a larger file is sampled at its start, middle and end
DIGEST_SAMPLE_BYTES = 32 << 10


def shard_sort_key(name: str) -> bytes:
    """Shards sort by the bytes of their relative names, whatever the locale or the store."""
    return name.encode("utf-8", "surrogateescape")
