"""The order of samples as a pure function: integers in, arrays out."""
