"""Talks to nmz, as conversation.rs describes. Functions are imported by name, since tests patch modules."""

import ctypes
import os
import threading
from _socket import AF_UNIX, MSG_NOSIGNAL, socket
from _thread import get_ident
from importlib import import_module
from os import close, fstat, read

SOCKET = os.environ.get("NMZ_AGENT_SOCKET", "")
LONGEST_FIELD = 1000

# PyDLL keeps the interpreter's lock. To give that up at each event would reorder threads off the record.
libc = ctypes.PyDLL(None)
libc.send.argtypes = libc.recv.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int]
Buffer = ctypes.c_char * 4096

# Each descriptor with its inode.
idle_connections: list[tuple[int, int]] = []
# The words and subjects of which nmz has had enough.
unwanted: set[tuple[str, str]] = set()


def take_idle_connection() -> tuple[int, int] | None:
    while idle_connections:
        try:
            # The program may have closed it, and have got its number again for something else.
            descriptor, inode = idle_connections.pop()
            if fstat(descriptor).st_ino == inode:
                return descriptor, inode
        except (IndexError, OSError):
            pass
    return None


def forget_connections() -> None:
    while connection := take_idle_connection():
        close(connection[0])


def connect() -> tuple[int, int]:
    connection = socket(AF_UNIX)
    try:
        connection.setblocking(True)
        connection.connect(SOCKET)
        inode = fstat(connection.fileno()).st_ino
        return connection.detach(), inode
    finally:
        connection.close()


def exchange(request: bytes) -> str:
    (descriptor, inode), buffer = take_idle_connection() or connect(), Buffer()
    try:
        if libc.send(descriptor, request, len(request), MSG_NOSIGNAL) < 0:
            raise ConnectionError
        # After a signal, `read` tries again.
        length = libc.recv(descriptor, buffer, len(buffer), 0)
        answer = buffer.raw[:max(length, 0)]
        while not (answer := answer.removeprefix(b"wait\n")):
            answer = read(descriptor, len(buffer)) or b"enough"
    except BaseException:
        close(descriptor)
        raise
    idle_connections.append((descriptor, inode))
    return str(answer, "utf-8", "replace").strip()


def ask(word: str, subject: str, text: str = "") -> None:
    """Returns when nmz says so, or raises what it says. Without nmz, the program just runs."""
    # `current_thread` would make a record for a thread that has none, and tests count those.
    thread = getattr(vars(threading)["_active"].get(get_ident()), "name", "")
    fields = [field[:LONGEST_FIELD].replace("\t", " ") for field in (word, thread, subject, text)]
    try:
        answer = exchange("\t".join(fields).replace("\n", " ").encode(errors="replace") + b"\n")
    except OSError as error:
        # A signal's handler may have raised it, as for a timeout.
        if error.errno is None and not isinstance(error, ConnectionError):
            raise
        answer = "enough"
    if answer == "enough":
        unwanted.add((word, subject))
    elif answer.startswith("raise "):
        throw(answer.removeprefix("raise "))


def throw(name: str) -> None:
    module, _, member = name.rpartition(".")
    try:
        exception = getattr(import_module(module or "builtins"), member)("raised by nmz")
        if not isinstance(exception, BaseException):
            raise TypeError("it is no exception")
    except Exception as error:
        return ask("error", f"a rule cannot raise {name}: {error}")
    raise exception


os.register_at_fork(after_in_child=forget_connections)
