#!/usr/bin/python3 -Bu
"""Serves a replicated list of numbers. A connection carries one request, `append NUMBER` or `read`."""

import json
import os
from socketserver import StreamRequestHandler, ThreadingTCPServer

from pysyncobj import SyncObj, SyncObjConf, SyncObjException
from pysyncobj.batteries import ReplList

RAFT, CLIENTS = 4321, 7000
NODE = os.environ["NMZ_NODE"]
PEERS = [node for node in os.environ["NMZ_NODES"].split() if node != NODE]

numbers = ReplList()


class Handler(StreamRequestHandler):
    def handle(self) -> None:
        match self.rfile.readline().split():
            case [b"append", number]:
                try:
                    numbers.append(int(number), sync=True, timeout=1)
                    self.reply(result=None)
                except SyncObjException as error:
                    self.reply(error=error.errorCode)
            case [b"read"]:
                self.reply(result=list(numbers.rawData()))

    def reply(self, **fields: object) -> None:
        self.wfile.write(json.dumps(fields).encode() + b"\r\n")


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 128


def log_role(_old: int, new: int) -> None:
    print("became", ("follower", "candidate", "leader")[new])


# All times are a fraction of their defaults, so that a short run sees several elections.
conf = SyncObjConf(
    journalFile=os.path.join(os.environ["NMZ_DATA"], "journal"),
    autoTickPeriod=0.01,
    appendEntriesPeriod=0.03,
    raftMinTimeout=0.15,
    raftMaxTimeout=0.4,
    connectionRetryTime=0.2,
    onStateChanged=log_role,
)
raft = SyncObj(f"{NODE}:{RAFT}", [f"{peer}:{RAFT}" for peer in PEERS], conf, consumers=[numbers])
Server(("", CLIENTS), Handler).serve_forever()
