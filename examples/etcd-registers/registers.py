#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Reads, writes and compare-and-sets a few keys, through the JSON gateway of each member."""

import json
import random
import sys
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Any

from clients import NODES, TIMEOUT, Unavailable, retry, run_clients, unique
from history import record

SERIALIZABLE = sys.argv[1:] == ["serializable"]
KEYS = {key: threading.Lock() for key in "abcde"}
last_written: dict[str, int] = {}


def connect(node: str) -> closing[HTTPConnection]:
    """Called before `record`, since each write of unknown effect makes a history harder to judge."""
    member = HTTPConnection(node, 2379, timeout=TIMEOUT)
    member.connect()
    return closing(member)


def call(member: HTTPConnection, method: str, request: object) -> Any:
    try:
        member.request("POST", f"/v3/kv/{method}", json.dumps(request).encode())
        response = member.getresponse()
        body = response.read()
    except HTTPException as error:
        raise Unavailable(error) from error
    if response.status != 200:
        raise Unavailable(body.decode())
    return json.loads(body)


def encode(**fields: object) -> dict[str, object]:
    return {name: b64encode(str(value).encode()).decode() for name, value in fields.items()}


def read(process: str, node: str, key: str) -> None:
    with connect(node) as member, record(process, node, "read", key) as outcome:
        reply = call(member, "range", encode(key=key) | {"serializable": SERIALIZABLE})
        outcome.value = int(b64decode(reply["kvs"][0]["value"])) if "kvs" in reply else None


def write(process: str, node: str, key: str, value: int) -> None:
    with connect(node) as member, record(process, node, "write", key, value):
        call(member, "put", encode(key=key, value=value))


def cas(process: str, node: str, key: str, expected: int, value: int) -> None:
    compare = encode(key=key, value=expected) | {"target": "VALUE", "result": "EQUAL"}
    put = {"request_put": encode(key=key, value=value)}
    with connect(node) as member, record(process, node, "cas", key, [expected, value]) as outcome:
        outcome.failed = not call(member, "txn", {"compare": [compare], "success": [put]}).get("succeeded")


@contextmanager
def some_key(rest: float) -> Iterator[str]:
    """Serializable reads lag a little even in a healthy cluster. So that only a fault shows, that variant
    gives a key to one client at a time, and leaves it alone for `rest` seconds afterwards."""
    key = random.choice(list(KEYS))
    if not SERIALIZABLE:
        yield key
        return
    while not KEYS[key].acquire(timeout=0.01):
        key = random.choice(list(KEYS))
    try:
        yield key
    finally:
        time.sleep(rest)
        KEYS[key].release()


def reader(process: str, node: str) -> None:
    with some_key(rest=0) as key:
        read(process, node, key)


def writer(process: str, node: str) -> None:
    with some_key(rest=0.15) as key:
        value = next(unique)
        if key in last_written and random.random() < 0.5:
            cas(process, node, key, last_written[key], value)
        else:
            write(process, node, key, value)
        last_written[key] = value


match sys.argv[1:]:
    case ["linearizable" | "serializable"]:
        run_clients(3, reader, writer)
    case ["check"]:
        for node in NODES:
            for key in KEYS:
                retry(partial(read, "check", node, key))
    case _:
        sys.exit("usage: registers.py linearizable|serializable|check")
