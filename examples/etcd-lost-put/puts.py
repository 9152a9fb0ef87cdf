#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Puts a few keys one after another, through the JSON gateway of a lone member, and reads them back."""

import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from typing import Any
from urllib.request import ProxyHandler, build_opener

from clients import NODES, TIMEOUT, Unavailable, retry, unique
from history import record

[NODE] = NODES
KEYS = [f"key-{number}" for number in range(1, 11)]
http = build_opener(ProxyHandler({}))


def call(method: str, **fields: object) -> Any:
    request = json.dumps({name: b64encode(str(value).encode()).decode() for name, value in fields.items()})
    try:
        with http.open(f"http://{NODE}:2379/v3/kv/{method}", request.encode(), TIMEOUT) as response:
            return json.load(response)
    except HTTPException as error:
        raise Unavailable(error) from error


def put(key: str) -> None:
    value = next(unique)
    with record("writer", NODE, "write", key, value):
        call("put", key=key, value=value)


def get(key: str) -> None:
    with record("check", NODE, "read", key) as read:
        reply = call("range", key=key)
        read.value = int(b64decode(reply["kvs"][0]["value"])) if "kvs" in reply else None


def for_each_key(request: Callable[[str], None]) -> None:
    for key in KEYS:
        retry(partial(request, key))


match sys.argv[1:]:
    case ["workload"]:
        for_each_key(put)
    case ["check"]:
        for_each_key(get)
    case _:
        sys.exit("usage: puts.py workload|check")
