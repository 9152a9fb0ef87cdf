#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Creates a znode for each number, through a session with each server."""

import sys
from functools import cache, partial
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import ConnectionLoss, SessionExpiredError, SessionMovedError
from kazoo.handlers.threading import KazooTimeoutError

from clients import NODES, PAUSE, TIMEOUT, Unavailable, retry, run_clients, unique
from history import record


@cache
def session(node: str) -> Any:
    """Connects in the background, and again whenever the connection or the session is lost."""
    client = KazooClient(node, timeout=2, connection_retry={"max_tries": -1, "max_delay": 2 * PAUSE})
    client.start_async()
    return client


def connected(node: str) -> Any:
    if not session(node).connected:
        raise Unavailable(f"no session with {node}")
    return session(node)


def answer(request: Any) -> Any:
    try:
        return request.get(timeout=TIMEOUT)
    except (ConnectionLoss, KazooTimeoutError, SessionExpiredError, SessionMovedError) as error:
        raise Unavailable(repr(error)) from error


def setup(node: str) -> None:
    answer(connected(node).ensure_path_async("/numbers"))


def add(process: str, node: str) -> None:
    server, number = connected(node), next(unique)
    with record(process, node, "add", "numbers", number):
        answer(server.create_async(f"/numbers/{number}"))


def check(node: str) -> None:
    server = connected(node)
    with record("check", node, "read", "numbers") as read:
        # A server reads from its own copy, which `sync` brings up to the leader's.
        answer(server.sync_async("/numbers"))
        read.value = sorted(map(int, answer(server.get_children_async("/numbers"))))


match sys.argv[1:]:
    case ["setup"]:
        for node in NODES:
            retry(partial(setup, node))
    case ["workload"]:
        run_clients(4, add)
    case ["check"]:
        for node in NODES:
            retry(partial(check, node))
    case _:
        sys.exit("usage: znodes.py setup|workload|check")
