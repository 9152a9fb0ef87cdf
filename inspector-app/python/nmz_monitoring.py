"""The agent's hooks in Python 3.12 and later, where code that nmz has no use for runs at full speed."""

import sys
import threading
from types import CodeType

from nmz_channel import unwanted
from nmz_events import chosen_code, codes, functions

# The type checker may be of an older Python.
monitoring = getattr(sys, "monitoring")
events, DISABLE = monitoring.events, monitoring.DISABLE
# Python gives the others to debuggers, coverage tools and profilers.
TOOL = 3 if monitoring.get_tool(4) else 4
THREAD_START = getattr(threading.Thread, "_bootstrap_inner").__code__

# Whether a line was switched off only because its thread was alone.
has_lonely_lines = False


def on_start(source: CodeType, _: int) -> object:
    global has_lonely_lines
    if source is THREAD_START:
        if has_lonely_lines:
            has_lonely_lines = False
            monitoring.restart_events()
        return None
    frame = sys._getframe(1)
    if code := chosen_code(frame):
        wanted = events.LINE * bool(code.targets) | events.PY_RETURN * code.has_calls
        monitoring.set_local_events(TOOL, source, wanted)
    return None if code and code.enter(frame) else DISABLE


def on_line(source: CodeType, line: int) -> object:
    global has_lonely_lines
    code = codes[id(source)]
    if code.arrive(line):
        return None
    has_lonely_lines |= ("line", code.targets.get(line)) not in unwanted
    return DISABLE


def on_return(source: CodeType, _: int, result: object) -> object:
    return None if codes[id(source)].leave(result) else DISABLE


def on_unwind(source: CodeType, _: int, exception: BaseException) -> None:
    if code := codes.get(id(source)):
        code.leave(None, type(exception).__name__)


def start() -> None:
    if not monitoring.get_tool(TOOL):
        monitoring.use_tool_id(TOOL, "nmz")
    monitoring.register_callback(TOOL, events.PY_START, on_start)
    monitoring.register_callback(TOOL, events.LINE, on_line)
    monitoring.register_callback(TOOL, events.PY_RETURN, on_return)
    monitoring.register_callback(TOOL, events.PY_UNWIND, on_unwind)
    monitoring.set_events(TOOL, events.PY_START | events.PY_UNWIND * bool(functions.regexes))
    monitoring.restart_events()
