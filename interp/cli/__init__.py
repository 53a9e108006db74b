"""The `interp` command: parses arguments, calls the library, prints. Nothing here imports torch until it runs."""

from interp.cli.app import main

__all__ = ["main"]
