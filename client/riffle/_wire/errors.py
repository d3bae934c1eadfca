"""The errors that Riffle raises. Each message names the file, key or address, the cause and the fix."""


class RiffleError(Exception):
    """The base of every error that Riffle raises."""

    __module__ = "riffle"


class RecipeError(RiffleError):
    """The recipe or an argument is wrong, or asks for more than the server's budgets allow."""

    __module__ = "riffle"


class DataError(RiffleError):
    """A shard is missing, damaged or changed, or disagrees with the others."""

    __module__ = "riffle"


class CheckpointError(RiffleError):
    """A checkpoint is damaged, or does not belong to this recipe and data."""

    __module__ = "riffle"


class Unavailable(RiffleError):
    """A server or the storage behind it did not answer in time. Trying again later may work."""

    __module__ = "riffle"


class AccessDenied(RiffleError):
    """A server or the storage behind it refused the secret, certificate or credentials."""

    __module__ = "riffle"
