"""Runs the command line as `python -m hgclr_dist`."""

from hgclr_dist.cli import main

main()
