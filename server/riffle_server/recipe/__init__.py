"""Parses and checks a recipe once, into frozen values that the layers above trust."""
