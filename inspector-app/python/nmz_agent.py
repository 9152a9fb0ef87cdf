"""Reports chosen calls, returns and lines to nmz, and waits for its answers.

conversation.rs describes what is said. What tracing uses is imported by name, since tests patch modules.
"""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import re
import sys
import threading
from _socket import AF_UNIX, MSG_NOSIGNAL, socket
from _thread import _count as count_other_threads, get_ident
from opcode import opname
from os import close, read
from os.path import realpath
from types import CodeType, FrameType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Tracer = Callable[[FrameType, str, Any], Any]

HOME = os.path.dirname(__file__)
BASE = os.environ.get("NMZ_MATERIALS_DIR", "/")
SOCKET = os.environ.get("NMZ_AGENT_SOCKET", "")
STANDARD_LIBRARY = os.path.dirname(realpath(os.__file__)) + "/"
LONGEST_FIELD = 1000
LONGEST_VALUE = 60
MOST_ITEMS = 6
# Of a code object's flags.
IS_FUNCTION, HAS_ARGS, HAS_KWARGS = 1, 4, 8

# PyDLL keeps the interpreter's lock. To give that up at each event would reorder threads off the record.
libc = ctypes.PyDLL(None)
libc.send.argtypes = libc.recv.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int]
Buffer = ctypes.c_char * 4096

idle_connections: list[int] = []
unwanted: set[tuple[str, str]] = set()
# The lines that have run, by file.
covered: dict[str, set[int]] = {}


def connect() -> int:
    try:
        return idle_connections.pop()
    except IndexError:
        connection = socket(AF_UNIX)
    try:
        connection.setblocking(True)
        connection.connect(SOCKET)
        return connection.detach()
    finally:
        connection.close()


def exchange(request: bytes) -> str:
    connection, buffer = connect(), Buffer()
    try:
        if libc.send(connection, request, len(request), MSG_NOSIGNAL) < 0:
            raise ConnectionError
        # After a signal, `read` tries again.
        length = libc.recv(connection, buffer, len(buffer), 0)
        answer = buffer.raw[:max(length, 0)]
        while not (answer := answer.removeprefix(b"wait\n")):
            answer = read(connection, len(buffer)) or b"enough"
    except BaseException:
        close(connection)
        raise
    idle_connections.append(connection)
    return str(answer, "utf-8", "replace").strip()


def ask(word: str, subject: str, text: str = "") -> None:
    """Without nmz, the program just runs."""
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
        kind = getattr(importlib.import_module(module or "builtins"), member)
        exception = kind("raised by nmz")
        if not isinstance(exception, BaseException):
            raise TypeError("it is no exception")
    except Exception as error:
        return ask("error", f"a rule cannot raise {name}: {error}")
    # Python takes away a trace function that raises, and tells the profile function as the frame unwinds.
    profiler = sys.getprofile()

    def trace_again(*_: object) -> None:
        sys.setprofile(profiler)
        sys.settrace(enter)

    sys.setprofile(trace_again)
    raise exception


def describe(value: Any, depth: int = 2) -> str:
    """The program's own `repr` could take locks or change things, so it is never called."""
    kind = type(value)
    if kind is str or kind is bytes:
        return repr(value[:LONGEST_VALUE]) + "..." * (len(value) > LONGEST_VALUE)
    if value is None or kind is bool or kind is float or (kind is int and value.bit_length() < 200):
        return repr(value)
    if not (kind is list or kind is tuple or kind is set or kind is dict) or len(value) > 1000 or not depth:
        return f"<{kind.__name__}>"
    items = [describe(item, depth - 1) for item in list(value)[:MOST_ITEMS]]
    if kind is dict:
        items = [f"{key}: {describe(item, depth - 1)}" for key, item in zip(items, list(value.values()))]
    inside = ", ".join(items + ["..."] * (len(value) > MOST_ITEMS))
    return f"[{inside}]" if kind is list else f"({inside})" if kind is tuple else f"{{{inside}}}"


def describe_arguments(frame: FrameType) -> str:
    code, values = frame.f_code, frame.f_locals
    starred = bool(code.co_flags & HAS_ARGS) + bool(code.co_flags & HAS_KWARGS)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    return ", ".join([f"{name}={describe(values.get(name))}" for name in names])


class Patterns:
    def __init__(self, file: str) -> None:
        with open(os.path.join(HOME, file), encoding="utf-8") as lines:
            self.regexes = {text: self.compile(text) for text in lines.read().split("\n") if text}

    @staticmethod
    def compile(text: str) -> re.Pattern[str]:
        """A folder, a module or a class stands for all that is in it."""
        whole = realpath(os.path.join(BASE, text)).rstrip("/") if "/" in text else text
        return re.compile(re.escape(whole).replace(r"\*", ".*") + ("(/.*)?" if "/" in text else r"(\..*)?"))

    def choose(self, name: str, path: str = "") -> bool:
        regexes = self.regexes.items()
        chosen = [text for text, regex in regexes if regex.fullmatch(path if "/" in text else name)]
        for text in chosen:
            if ("matched", text) not in unwanted:
                ask("matched", text)
        return bool(chosen)


functions, modules = Patterns("functions"), Patterns("lines")


class File:
    def __init__(self, frame: FrameType) -> None:
        name, filename = frame.f_globals.get("__name__"), frame.f_code.co_filename
        self.path = realpath(filename)
        folder, _, leaf = self.path.rpartition("/")
        self.module = name if type(name) is str and name != "__main__" else leaf.removesuffix(".py")
        self.is_real = not filename.startswith("<") and folder != HOME
        # A virtual environment is often inside the project.
        is_installed = "-packages/" in self.path or self.path.startswith(STANDARD_LIBRARY)
        self.has_lines = self.is_real and modules.choose(self.module, "" if is_installed else self.path)
        if self.path.startswith(BASE + "/") and not is_installed:
            self.label = self.path.removeprefix(BASE + "/")
        else:
            depth = 1 + self.module.count(".") + (leaf == "__init__.py")
            self.label = "/".join(self.path.split("/")[-depth:])
        self.is_watched = self.has_lines or (self.is_real and bool(functions.regexes))


class Code:
    def __init__(self, code: CodeType, file: File) -> None:
        # It is known by its id, which must not be given to another.
        self.code, self.file = code, file
        self.name = f"{file.module}.{code.co_qualname}".replace(".<locals>", "")
        is_function = bool(code.co_flags & IS_FUNCTION)
        self.has_calls = is_function and not code.co_name.startswith("<") and functions.choose(self.name)
        lines = code.co_lines() if file.has_lines else ()
        self.targets = {line: f"{file.label}:{line}" for *_, line in lines if line}
        self.covered = covered.setdefault(file.path, set())
        self.has_snapshot = is_function and (self.has_calls or bool(code.co_cellvars or code.co_freevars))

    def tracer(self) -> Tracer:
        raised = ""

        def trace(frame: FrameType, event: str, value: Any) -> None:
            nonlocal raised
            try:
                if event == "line":
                    self.arrive(frame.f_lineno)
                elif not self.has_calls:
                    pass
                elif event == "exception":
                    raised = value[0].__name__
                elif event == "call":
                    if ("call", self.name) not in unwanted:
                        ask("call", self.name, describe_arguments(frame))
                elif ("return", self.name) not in unwanted:
                    self.leave(frame, value, raised)
            finally:
                # Before 3.13, Python now writes a snapshot of the variables back. A stale one would undo what
                # other threads have done to shared ones meanwhile.
                if self.has_snapshot:
                    frame.f_locals

        return trace

    def arrive(self, line: int) -> None:
        word, target = "line" if count_other_threads() else "alone", self.targets.get(line)
        if target and (word, target) not in unwanted:
            self.covered.add(line)
            ask(word, target, self.name)

    def leave(self, frame: FrameType, result: object, raised: str) -> None:
        """Python reports a return, a yield and an exception alike."""
        instruction = opname[self.code.co_code[frame.f_lasti]]
        if instruction.startswith("RETURN"):
            ask("return", self.name, describe(result))
        elif not instruction.startswith(("YIELD", "RESUME")) and raised:
            ask("return", self.name, f"raised {raised}")


files: dict[str, File] = {}
codes: dict[int, Code] = {}


def enter(frame: FrameType, event: str, value: Any) -> Tracer | None:
    source = frame.f_code
    try:
        file = files[source.co_filename]
    except KeyError:
        file = files[source.co_filename] = File(frame)
    if not file.is_watched:
        return None
    code = codes.get(id(source)) or codes.setdefault(id(source), Code(source, file))
    # A generator that is resumed has its tracer still.
    if frame.f_trace or not (code.has_calls or code.targets):
        return None
    tracer = code.tracer()
    tracer(frame, event, value)
    return tracer


def forget_connections() -> None:
    while idle_connections:
        close(idle_connections.pop())


def check_tracer() -> None:
    if sys.gettrace() is not enter:
        ask("warning", "a debugger or a coverage tool has taken the place of Python's agent; leave that off")


def start() -> None:
    os.register_at_fork(after_in_child=forget_connections)
    atexit.register(check_tracer)
    threading.settrace(enter)
    sys.settrace(enter)
