"""Importers for the three corpora of the HGCLR paper, from the files in which they are distributed."""
