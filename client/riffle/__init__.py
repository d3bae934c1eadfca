"""Riffle streams mixed and shuffled training data, and resumes it exactly."""

from riffle._errors import AccessDenied, CheckpointError, DataError, RecipeError, RiffleError, Unavailable

__all__ = ["AccessDenied", "CheckpointError", "DataError", "RecipeError", "RiffleError", "Unavailable"]
