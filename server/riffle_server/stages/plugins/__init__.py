"""Stages that other packages add, which a recipe names under `filter`, `map` and `transform`."""
