"""Records operations in $NMZ_HISTORY, which nmz judges after `check`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Outcome:
    value: object = None  # What a read returned.
    failed: bool = False  # Only for an operation that certainly did not happen.


@contextmanager
def record(process: str, node: str, f: str, key: str, value: object = None) -> Iterator[Outcome]:
    """Goes around one request. After an exception, which passes through, its effect counts as unknown."""
    outcome = Outcome()
    _append(process=process, type="invoke", node=node, f=f, key=key, value=value)
    try:
        yield outcome
    except BaseException:
        _append(process=process, type="info")
        raise
    if outcome.failed:
        _append(process=process, type="fail")
    else:
        _append(process=process, type="ok", value=outcome.value if f == "read" else value)


def _append(**fields: object) -> None:
    # One unbuffered write for each line keeps the lines of all threads whole, and in real-time order.
    with open(os.environ["NMZ_HISTORY"], "ab", buffering=0) as history:
        history.write(json.dumps(fields).encode() + b"\n")
