"""Python imports this module as it starts, in the program of `altopt run` and in each process that it starts."""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _folder]
if os.environ.get("ALTOPT_RUN_PREFIX") == sys.prefix:  # A tool from another installation of Python is left alone.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(_folder))))
    from altopt.cli.run import Watcher

    del sys.path[0]
    sys.meta_path.insert(0, Watcher())
# The module that this one hid runs next. If there is none, Python expects the error and ignores it.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
