"""Which code is chosen, and what nmz is told of it."""

import os
import re
from _thread import _count as count_other_threads
from types import CodeType, FrameType

from nmz_channel import Buffer, ask, libc, unwanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOME = os.path.dirname(__file__)
BASE = os.environ.get("NMZ_MATERIALS_DIR", "/")
STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__)) + "/"
LONGEST_VALUE = 60
MOST_ITEMS = 6
# Of a code object's flags.
IS_FUNCTION, HAS_ARGS, HAS_KWARGS = 1, 4, 8


def describe(value: "Any", depth: int = 2) -> str:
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
        whole = os.path.realpath(os.path.join(BASE, text)).rstrip("/") if "/" in text else text
        return re.compile(re.escape(whole).replace(r"\*", ".*") + ("(/.*)?" if "/" in text else r"(\..*)?"))

    def choose(self, name: str, path: str = "") -> bool:
        regexes = self.regexes.items()
        chosen = [text for text, regex in regexes if regex.fullmatch(path if "/" in text else name)]
        for text in chosen:
            if ("matched", text) not in unwanted:
                ask("matched", text)
        return bool(chosen)


functions, modules = Patterns("functions"), Patterns("lines")


def real_path(filename: str) -> str:
    """`os.path` would call what the program has patched."""
    resolved = Buffer()
    libc.realpath(filename.encode(errors="surrogateescape"), resolved)
    return resolved.value.decode(errors="surrogateescape")


class File:
    def __init__(self, frame: FrameType) -> None:
        name, filename = frame.f_globals.get("__name__"), frame.f_code.co_filename
        self.path = "" if filename.startswith("<") else real_path(filename)
        folder, _, leaf = self.path.rpartition("/")
        self.module = name if type(name) is str and name != "__main__" else leaf.removesuffix(".py")
        is_real = bool(self.path) and folder != HOME
        # A virtual environment is often inside the project.
        is_installed = "-packages/" in self.path or self.path.startswith(STANDARD_LIBRARY)
        self.has_lines = is_real and modules.choose(self.module, "" if is_installed else self.path)
        if self.path.startswith(BASE + "/") and not is_installed:
            self.label = self.path.removeprefix(BASE + "/")
        else:
            depth = 1 + self.module.count(".") + (leaf == "__init__.py")
            self.label = "/".join(self.path.split("/")[-depth:])
        self.is_watched = self.has_lines or (is_real and bool(functions.regexes))
        self.covered: set[int] = set()


class Code:
    """Each method returns whether such events are still wanted."""

    def __init__(self, source: CodeType, file: File) -> None:
        # It is known by its id, which must not be given to another.
        self.source, self.file = source, file
        self.name = f"{file.module}.{source.co_qualname}".replace(".<locals>", "")
        is_function = bool(source.co_flags & IS_FUNCTION) and not source.co_name.startswith("<")
        self.has_calls = is_function and functions.choose(self.name)
        lines = source.co_lines() if file.has_lines else ()
        self.targets = {line: f"{file.label}:{line}" for *_, line in lines if line}

    def enter(self, frame: FrameType) -> bool:
        if is_wanted := self.has_calls and ("call", self.name) not in unwanted:
            ask("call", self.name, describe_arguments(frame))
        return is_wanted

    def leave(self, result: object, raised: str = "") -> bool:
        if is_wanted := self.has_calls and ("return", self.name) not in unwanted:
            ask("return", self.name, f"raised {raised}" if raised else describe(result))
        return is_wanted

    def arrive(self, line: int) -> bool:
        word, target = "line" if count_other_threads() else "alone", self.targets.get(line, "")
        if is_wanted := bool(target) and (word, target) not in unwanted:
            self.file.covered.add(line)
            ask(word, target, self.name)
        return is_wanted


files: dict[str, File] = {}
codes: dict[int, Code] = {}


def chosen_code(frame: FrameType) -> Code | None:
    source = frame.f_code
    file = files.get(source.co_filename) or files.setdefault(source.co_filename, File(frame))
    if not file.is_watched:
        return None
    code = codes.get(id(source)) or codes.setdefault(id(source), Code(source, file))
    return code if code.has_calls or code.targets else None
