"""The stages that edit a run by naming rows, `ban` and `seen`, and the files in which rows are named."""
