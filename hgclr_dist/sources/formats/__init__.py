"""Parsers from each file format to rows of named fields."""
