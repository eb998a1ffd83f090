"""`python -m distgp` is the `distgp` command."""

from distgp.cli import main

main()
