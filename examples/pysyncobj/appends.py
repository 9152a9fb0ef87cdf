#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Appends numbers to a replicated list through every node, and compares the replicas."""

import json
import random
import socket
import sys
from itertools import takewhile
from typing import Any

from clients import NODES, TIMEOUT, Unavailable, read_line, retry, run_clients, unique
from history import record

PORT = 7000


def call(node: str, request: str) -> Any:
    with socket.create_connection((node, PORT), TIMEOUT) as server, server.makefile("rb") as replies:
        server.sendall(f"{request}\r\n".encode())
        reply = json.loads(read_line(replies))
    if "error" in reply:
        raise Unavailable(reply["error"])
    return reply["result"]


def append(process: str, node: str) -> None:
    number = next(unique)
    with record(process, node, "add", "numbers", number):
        call(node, f"append {number}")


def settle() -> int:
    """Appends a marker, a negative number, through each node in turn. A node answers once it has applied
    its own, so all have then applied the first, which is returned."""
    markers = [-random.randrange(1, 10**9) for _ in NODES]
    for node, marker in zip(NODES, markers):
        call(node, f"append {marker}")
    return markers[0]


def numbers_before(marker: int, node: str) -> list[int]:
    """Stops at the marker, since an append that timed out may still arrive after it."""
    return [number for number in takewhile(lambda n: n != marker, call(node, "read")) if number > 0]


def check() -> None:
    marker = settle()
    replicas = {node: numbers_before(marker, node) for node in NODES}
    first = replicas[NODES[0]]
    if any(replica != first for replica in replicas.values()):
        for node, replica in replicas.items():
            print(f"{node}:", *replica, flush=True)
        sys.exit("the replicas differ")
    with record("check", NODES[0], "read", "numbers") as read:
        read.value = first


match sys.argv[1:]:
    case ["setup"]:
        retry(settle)
    case ["workload"]:
        run_clients(15, append, enough=15)
    case ["check"]:
        retry(check)
    case _:
        sys.exit("usage: appends.py setup|workload|check")
