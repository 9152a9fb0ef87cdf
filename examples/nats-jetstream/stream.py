#!/usr/bin/env -S PYTHONPATH=../lib /usr/bin/python3 -B
"""Publishes numbers to a replicated stream through each server, and reads the stream back."""

import json
import socket
import sys
import uuid
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from clients import NODES, TIMEOUT, Unavailable, read_line, retry, run_clients, unique
from history import record

NO_MESSAGE_FOUND = 10037


@contextmanager
def connect(node: str) -> Iterator[Callable[[str, object], Any]]:
    """Yields a function that publishes JSON to a subject, and returns JetStream's reply."""
    inbox = f"_INBOX.{uuid.uuid4().hex}"
    with socket.create_connection((node, 4222), TIMEOUT) as server, server.makefile("rb") as lines:

        def request(subject: str, message: object) -> Any:
            body, reply_to = json.dumps(message), f"{inbox}.{next(unique)}"
            server.sendall(f"PUB {subject} {reply_to} {len(body)}\r\n{body}\r\n".encode())
            while not (line := read_line(lines)).startswith(f"MSG {reply_to} "):
                if line == "PING":
                    server.sendall(b"PONG\r\n")
            reply = json.loads(read_line(lines))
            if "error" in reply and reply["error"].get("err_code") != NO_MESSAGE_FOUND:
                raise Unavailable(reply["error"])
            return reply

        read_line(lines)  # The server's INFO.
        server.sendall(f'CONNECT {{"verbose": false}}\r\nSUB {inbox}.* 1\r\n'.encode())
        yield request


def create(node: str) -> None:
    with connect(node) as request:
        request("$JS.API.STREAM.CREATE.numbers", {"name": "numbers", "storage": "file", "num_replicas": 3})


def probe(node: str) -> None:
    with connect(node) as request:
        request("numbers", None)


def add(process: str, node: str) -> None:
    number = next(unique)
    with connect(node) as request, record(process, node, "add", "numbers", number):
        request("numbers", number)


def check(node: str) -> None:
    with connect(node) as request:
        # Once a null is acknowledged, there is a leader, and it has applied everything before the null.
        end = request("numbers", None)["seq"]
        with record("check", node, "read", "numbers") as read:
            replies = (request("$JS.API.STREAM.MSG.GET.numbers", {"seq": seq}) for seq in range(1, end))
            found = (json.loads(b64decode(each["message"]["data"])) for each in replies if "message" in each)
            read.value = [number for number in found if number is not None]


match sys.argv[1:]:
    case ["setup"]:
        retry(partial(create, NODES[0]))
        for node in NODES:
            retry(partial(probe, node))
    case ["workload"]:
        run_clients(8, add)  # A follower waits at least four seconds before it calls an election.
    case ["check"]:
        retry(partial(check, NODES[0]))
    case _:
        sys.exit("usage: stream.py setup|workload|check")
