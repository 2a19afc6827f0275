"""Triton's interpreter without two costs that change no result. Import this after setting TRITON_INTERPRET."""

import dataclasses

from triton.runtime import interpreter

_Function = interpreter.InterpretedFunction
_launch, _call = _Function.run, _Function.__call__
_patched_modules = set()


def _launch_afresh(kernel, *args, **kwargs):
    _patched_modules.clear()
    return _launch(kernel, *args, **kwargs)


def _call_patching_once(function, *args, **kwargs):
    """Triton would patch its whole language again at every call of a helper."""
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*args, **kwargs)
    _patched_modules.add(function.fn.__module__)
    return _call(function, *args, **kwargs)


_Function.run, _Function.__call__ = _launch_afresh, _call_patching_once

# It repeats integer arithmetic in 64 bits, for assertions that only its debug mode makes.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
