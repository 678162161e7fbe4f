"""The HGCLR modules and losses."""
