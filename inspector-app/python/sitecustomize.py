"""Starts nmz's agent, and then gives way to the sitecustomize that it hides. Any Python must parse this."""

import os
import sys

if sys.version_info >= (3, 11):
    import nmz_agent

    nmz_agent.start()

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, this)
