"""Runs clients against a cluster that may be down.

An OSError means that the cluster did not serve a request, which is normal. Any other exception is a bug
of the client, and fails the step.
"""

import itertools
import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

NODES = os.environ["NMZ_NODES"].split()
TIMEOUT = 0.5  # Seconds to wait for an answer.
PAUSE = 0.05  # Seconds between a client's requests.
PATIENCE = 60  # Seconds that a healthy cluster may take to settle.

unique = itertools.count(1)


class Unavailable(OSError):
    """The cluster answered with an error, or is not yet in the state that was asked for."""


def read_line(stream: BinaryIO) -> str:
    """Reads one line of a text protocol, without its CRLF."""
    line = stream.readline()
    if not line.endswith(b"\r\n"):
        raise Unavailable("connection closed")
    return line[:-2].decode()


def run_clients(seconds: float, *requests: Callable[[str, str], None], enough: float = math.inf) -> None:
    """Calls each `request(process, node)` over and over, in one thread for each node. A thread stops early
    once `enough` of its requests have been served."""
    end = time.monotonic() + seconds

    def client(request: Callable[[str, str], None], node: str) -> None:
        process = f"{request.__name__}@{node}"
        served = 0
        while served < enough and time.monotonic() < end:
            try:
                request(process, node)
                served += 1
            except OSError as error:
                sys.stderr.write(f"{process}: {error!r}\n")
            time.sleep(PAUSE)

    with ThreadPoolExecutor(len(requests) * len(NODES)) as pool:
        for thread in [pool.submit(client, request, node) for request in requests for node in NODES]:
            thread.result()


def retry(attempt: Callable[[], object]) -> None:
    """Repeats `attempt` until the cluster serves it. For `setup` and `check`."""
    end = time.monotonic() + PATIENCE
    while True:
        try:
            attempt()
            return
        except OSError as error:
            if time.monotonic() > end:
                sys.exit(f"the cluster did not settle in {PATIENCE} s: {error!r}")
        time.sleep(PAUSE)
