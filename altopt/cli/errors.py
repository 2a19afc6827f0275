"""What the user can put right, reported in one line without a traceback."""

import importlib.util


class UsageError(Exception):
    """The message names the cause, and the fix where there is one."""


def require_extra(module: str, extra: str, option: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{option} needs {module}: pip install 'altopt[{extra}]'")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
