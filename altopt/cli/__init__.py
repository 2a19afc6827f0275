"""The `altopt` command."""

from altopt.cli.commands import main

__all__ = ["main"]
