"""Reports chosen calls, returns and lines to nmz, and waits for its answers."""

import sys
from importlib import import_module

from nmz_channel import unwanted
from nmz_events import files

hooks = import_module("nmz_monitoring" if hasattr(sys, "monitoring") else "nmz_tracing")


def start() -> None:
    """To start again forgets what has run so far."""
    unwanted.clear()
    for file in list(files.values()):
        file.covered.clear()
    hooks.start()


def covered_in(filename: str) -> set[int]:
    return files[filename].covered if filename in files else set()
