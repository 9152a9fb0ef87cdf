#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Adds numbers to a set, on whichever server a sentinel names as the primary."""

import socket
import sys
from typing import Any, BinaryIO

from clients import NODES, TIMEOUT, Unavailable, read_line, retry, run_clients, unique
from history import record

REDIS, SENTINEL = 6379, 26379


def call(host: str, port: int, command: str) -> Any:
    with socket.create_connection((host, port), TIMEOUT) as server, server.makefile("rb") as replies:
        server.sendall(f"{command}\r\n".encode())
        return parse(replies)


def parse(replies: BinaryIO) -> Any:
    line = read_line(replies)
    kind, text = line[0], line[1:]
    if kind == "-":
        raise Unavailable(text)
    if kind == "*":
        return [parse(replies) for _ in range(int(text))]
    return read_line(replies) if kind == "$" else text  # No string here holds a line break.


def fields(reply: list[str]) -> dict[str, str]:
    return dict(zip(reply[::2], reply[1::2]))


def primary_seen_by(node: str) -> dict[str, str]:
    return fields(call(node, SENTINEL, "SENTINEL MASTER main"))


def name(address: str) -> str:
    return next(node for node in NODES if socket.gethostbyname(node) == address)


def agreed_primary() -> str:
    """Any flag but `master` means that a sentinel doubts the primary, or is replacing it."""
    views = {(view["ip"], view["flags"]) for view in map(primary_seen_by, NODES)}
    address, flags = views.pop()
    if views or flags != "master" or call(address, REDIS, "ROLE")[0] != "master":
        raise Unavailable("the sentinels agree on no primary")
    return name(address)


def setup() -> None:
    primary = agreed_primary()
    for node in NODES:
        if node != primary and call(node, REDIS, "ROLE")[3] != "connected":
            raise Unavailable(f"{node} is not in sync")
        for kind, flags in ("REPLICAS", "slave"), ("SENTINELS", "sentinel"):
            peers = [fields(peer)["flags"] for peer in call(node, SENTINEL, f"SENTINEL {kind} main")]
            if peers != [flags] * (len(NODES) - 1):
                raise Unavailable(f"the sentinel of {node} sees {peers}")
    # Not in the configuration: a sentinel takes a second to connect, and would fail over meanwhile.
    for node in NODES:
        call(node, SENTINEL, "SENTINEL SET main down-after-milliseconds 500")


def add(process: str, node: str) -> None:
    primary, number = name(primary_seen_by(node)["ip"]), next(unique)
    with record(process, primary, "add", "numbers", number):
        call(primary, REDIS, f"SADD numbers {number}")


def check() -> None:
    primary = agreed_primary()
    with record("check", primary, "read", "numbers") as read:
        read.value = sorted(map(int, call(primary, REDIS, "SMEMBERS numbers")))


match sys.argv[1:]:
    case ["setup"]:
        retry(setup)
    case ["workload"]:
        run_clients(3, add)
    case ["check"]:
        retry(check)
    case _:
        sys.exit("usage: sentinel.py setup|workload|check")
