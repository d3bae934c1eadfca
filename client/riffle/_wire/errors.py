"""The errors that Riffle raises. Each message names the file, key or address, the cause and the fix."""


class RiffleError(Exception):
    """The base of every error that Riffle raises."""


class RecipeError(RiffleError):
    """The recipe or an argument is wrong, or asks for more than the server's budgets allow."""


class DataError(RiffleError):
    """A shard is missing, damaged or changed, or disagrees with the others."""


class CheckpointError(RiffleError):
    """A checkpoint is damaged, or does not belong to this recipe and data."""


class Unavailable(RiffleError):
    """A server or the storage behind it did not answer in time. Trying again later may work."""


class AccessDenied(RiffleError):
    """A server or the storage behind it refused the secret, certificate or credentials."""
