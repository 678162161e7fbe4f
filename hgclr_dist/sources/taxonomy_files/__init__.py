"""Parsers for the layouts of taxonomy files."""
