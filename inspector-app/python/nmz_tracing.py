"""The agent's hooks in Python 3.11: a trace function."""

import atexit
import sys
import threading
from opcode import opname
from types import FrameType

from nmz_channel import ask
from nmz_events import Code, chosen_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Tracer = Callable[[FrameType, str, Any], Any]


def tracer_of(code: Code) -> "Tracer":
    raised = ""

    def trace(frame: FrameType, event: str, value: "Any") -> None:
        nonlocal raised
        try:
            if event == "line":
                code.arrive(frame.f_lineno)
            elif not code.has_calls:
                pass
            elif event == "call":
                code.enter(frame)
            elif event == "exception":
                raised = value[0].__name__
            # Python reports a return, a yield and an exception alike.
            elif (instruction := opname[code.source.co_code[frame.f_lasti]]) != "YIELD_VALUE":
                code.leave(value, "" if instruction == "RETURN_VALUE" else raised)
        except BaseException:
            trace_again_soon()
            raise
        finally:
            # Once the arguments have been read, Python writes a snapshot of the variables back. A stale one
            # would undo what other threads have done to shared ones meanwhile.
            if code.has_calls:
                frame.f_locals

    return trace


def trace_again_soon() -> None:
    """Python takes away a trace function that raises, and tells the profile function as the frame unwinds."""
    profiler = sys.getprofile()

    def trace_again(*_: object) -> None:
        sys.setprofile(profiler)
        sys.settrace(on_call)

    sys.setprofile(trace_again)


def on_call(frame: FrameType, event: str, value: "Any") -> "Tracer | None":
    code = chosen_code(frame)
    # A generator that is resumed has its tracer still.
    if not code or frame.f_trace:
        return None
    tracer = tracer_of(code)
    tracer(frame, event, value)
    return tracer


@atexit.register
def check_tracer() -> None:
    if sys.gettrace() is not on_call:
        ask("warning", "Python 3.11 let go of the agent, for a debugger, a coverage tool or a RecursionError")


def start() -> None:
    threading.settrace(on_call)
    sys.settrace(on_call)
