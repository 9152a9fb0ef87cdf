"""Calls a vector's function, and writes down what came of it and how that differs from `lib_state_out`."""

from __future__ import annotations

import asyncio
import dataclasses
import dis
import enum
import importlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from types import CodeType
from typing import Any

if sys.version_info < (3, 11):
    sys.exit("a vector's function needs Python 3.11 or later")

import nmz_agent

MOST_DEPTH = 50


def plain(value: Any, within: tuple[int, ...] = ()) -> Any:
    """As JSON has it."""
    if id(value) in within or len(within) > MOST_DEPTH:
        return "..."
    within += (id(value),)
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {name_of(key): plain(item, within) for key, item in list(value.items())}
    if isinstance(value, Set):
        return sorted([plain(item, within) for item in list(value)], key=order)
    if isinstance(value, Sequence):
        return [plain(item, within) for item in value]
    if dataclasses.is_dataclass(type(value)):
        return {field.name: plain(getattr(value, field.name), within) for field in dataclasses.fields(value)}
    if getattr(type(value), "__repr__") is object.__repr__:
        # It is a dict, or where there are slots a pair of them.
        state = getattr(object, "__getstate__")(value)
        parts = state if isinstance(state, tuple) else [state]
        return plain({key: item for part in parts for key, item in (part or {}).items()}, within)
    return str(value)


def name_of(key: Any) -> str:
    return json.dumps(key) if key is None or isinstance(key, bool) else str(key)


async def listed(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


def order(item: Any) -> tuple[bool, Any]:
    return (False, item) if isinstance(item, int | float) else (True, json.dumps(item))


def differences(place: str, expected: Any, actual: Any) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        for key in expected:
            yield from differences(f"{place}.{key}", expected[key], actual[key])
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual)):
            yield from differences(f"{place}[{index}]", *pair)
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{place} is {json.dumps(actual):.200} where {json.dumps(expected):.200} is expected"


def flaws(expected: dict[str, Any], state: dict[str, Any]) -> Iterator[str]:
    raised, wanted = state["exception"], expected.get("exception")
    if raised and not wanted:
        yield f"it raised {raised['type']}: {raised['message']:.200}"
        return
    # An exception's message need not be given.
    if raised and isinstance(wanted, dict) and wanted.keys() == {"type"}:
        state = {**state, "exception": {"type": raised["type"]}}
    for key in expected:
        yield from differences(key, expected[key], state[key])


def lines_of(code: CodeType) -> set[int]:
    """Those that Python can report, with those of the functions within."""
    steps = list(dis.get_instructions(code))
    start = next((step.offset for step in steps if step.opname == "RESUME"), -1)
    lines = {line for offset, _, line in code.co_lines() if line and offset > start}
    return lines.union(*[lines_of(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def observe(function: Callable[..., Any], arguments: list[Any] | dict[str, Any]) -> dict[str, Any]:
    state = {"result": None, "exception": None, "before": plain(arguments)}
    nmz_agent.start()
    try:
        result = function(**arguments) if isinstance(arguments, dict) else function(*arguments)
        result = listed(result) if inspect.isasyncgen(result) else result
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        state["result"] = list(result) if inspect.isgenerator(result) else result
    except BaseException as error:
        state["exception"] = {"type": type(error).__name__, "message": str(error)}
        state["traceback"] = traceback.format_exception(error)
    covered, missed = set[int](), set[int]()
    if code := getattr(inspect.unwrap(function), "__code__", None):
        covered = lines_of(code) & nmz_agent.covered_in(code.co_filename)
        missed = lines_of(code) - covered
    after = {"result": state["result"], "after": arguments, "covered": covered, "missed": missed}
    return {**state, **plain(after)}


def judge(vector: dict[str, Any]) -> dict[str, Any]:
    sys.path[:1] = map(os.path.abspath, vector["import_paths"])
    module, name = vector["module"], vector["function"]
    # The module may have the name of one that this program has loaded.
    sys.modules.pop(module, None)
    try:
        function: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        return {"error": f"cannot import {module}: {error}; see `import_paths`"}
    except Exception as error:
        traceback.print_exc()
        return {"flaws": [f"importing {module} raised {type(error).__name__}: {error}"]}
    for part in name.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        return {"error": f"{module} has no function `{name}`"}
    state = observe(function, vector["lib_state_in"])
    return {"flaws": list(flaws(vector["lib_state_out"], state)), "state": json.dumps(state, indent=1)}


if __name__ == "__main__":
    file = Path(os.environ.pop("NMZ_CALL"))
    request = json.loads(file.read_bytes())
    file.write_text("")
    file.write_text(json.dumps(judge(request)))
