"""Parsers from users' files to documents and taxonomies."""
