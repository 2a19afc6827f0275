"""Taking the place of one module's `forward`, in a way that neither outlives the module nor reaches its copies."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, NoReturn, TypeVar

from torch import nn

from altopt import _compat

Kind = TypeVar("Kind", bound="StandIn")
HookKind = TypeVar("HookKind", bound="Hook")


class _Method:
    """A method that one module keeps in its own `__dict__`, where it hides that of the module's class.

    Every subclass lists its fields in `__slots__`. `functools.wraps` copies a `__dict__`, so a library that wraps the
    method would otherwise hand our fields to each copy of the model.
    """

    __slots__ = ("__weakref__", "_module", "previous")
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "__slots__" not in vars(cls):
            raise TypeError(f"{cls.__name__} must list its fields in __slots__")

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a model's memory until the next garbage collection.
        self.previous: Callable[..., Any] | None = None
        """What the module's `__dict__` held before."""

    @property
    def module(self) -> Any:
        return self._module()

    def own(self, *args: Any, **kwargs: Any) -> Any:
        """Call what the module would call without this."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        module = self._module()
        return getattr(type(module), self.name)(module, *args, **kwargs)

    def __reduce__(self) -> Any:
        """Where something else has wrapped this, a copy of the model wraps the module's own method."""
        own = (self.previous,) if self.previous else (getattr(type(self.module), self.name), self.module)
        return functools.partial, own


class StandIn(_Method):
    """A subclass writes `__call__`, and passes the call on to `own` whenever `is_on` is False."""

    __slots__ = ("is_on",)
    name = "forward"
    installed_by: ClassVar[str]
    """The method that it belongs to, as error messages name it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.is_on, self.previous = False, vars(module).get(_home_of_forward(module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def wraps_nothing(self) -> bool:
        """Whether the `forward` that it hides is simply that of the module's class."""
        inner = getattr(self.previous, "func", None) or getattr(self.previous, "__func__", None)
        return self.previous is None or inner is type(self.module).forward

    def install(self, *, is_root: bool = False) -> None:
        """The module gets a bound method, since a compiler guards any other object by its identity, and blocks could
        then not share a graph. A model's root does not: Accelerate would bind that method's function to the model."""
        module = self.module
        vars(module)[_home_of_forward(module)], self.is_on = self if is_root else MethodType(_forward, self), True
        vars(module)[_NoReplica.name] = _NoReplica(module, self.installed_by)
        keep_copies_plain(module)

    def remove(self) -> None:
        """If something has wrapped this since, it stays, and passes calls on. Removing twice is harmless."""
        was_on, self.is_on = self.is_on, False
        if was_on and (module := self.module) is not None:
            _take_out(vars(module), self)
            del vars(module)[_NoReplica.name]
            release_copies(module)


def _forward(stand_in: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stand_in(*args, **kwargs)


_forward.__name__ = "__call__"  # `pickle` finds a bound method again by its name.


def _stand_in_of(forward: Any) -> StandIn | None:
    return found if isinstance(found := getattr(forward, "__self__", forward), StandIn) else None


class Hook:
    """The base class of a module's hooks that its copies should not get. See `keep_copies_plain`."""

    __slots__ = ()


def keep_copies_plain(module: nn.Module) -> None:
    """From now on, copies and pickles of `module` have none of our stand-ins, and no `Hook`."""
    vars(module).setdefault(_PlainState.name, _PlainState(module))


def release_copies(module: nn.Module) -> None:
    """Undo `keep_copies_plain`, unless the module still has something of ours."""
    if _NoReplica.name not in vars(module) and not any(isinstance(hook, Hook) for hook in _hooks_of(module)):
        vars(module).pop(_PlainState.name, None)


def hooks_in(model: nn.Module, kind: type[HookKind]) -> list[HookKind]:
    """The hooks of this class on any of the model's modules."""
    return [hook for module in model.modules() for hook in _hooks_of(module) if isinstance(hook, kind)]


def _hooks_of(module: nn.Module) -> list[Any]:
    return [hook for key in _compat.FORWARD_HOOKS for hook in vars(module)[key].values()]


def stand_ins_in(model: nn.Module, kind: type[Kind]) -> list[Kind]:
    """The stand-ins of this class that are on in any of the model's modules, also below a library's wrapper."""
    found = []
    for module in model.modules():
        forward: Any = vars(module).get(_home_of_forward(module))
        while forward is not None:
            stand_in = _stand_in_of(forward)
            if isinstance(stand_in, kind) and stand_in.is_on:
                found.append(stand_in)
            forward = stand_in.previous if stand_in else getattr(forward, "__wrapped__", None)
    return found


def installed_in(model: nn.Module) -> set[str]:
    """The names of altopt's methods that stand in for the `forward` of any of the model's modules."""
    return {each.installed_by for each in stand_ins_in(model, StandIn)}


def _home_of_forward(module: nn.Module) -> str:
    """Accelerate's hook moves a layer's inputs to its device, so a stand-in belongs inside that hook."""
    return _compat.FORWARD_INSIDE_HOOK if _compat.FORWARD_INSIDE_HOOK in vars(module) else "forward"


def _take_out(attributes: dict[str, Any], stand_in: StandIn) -> None:
    for key in ("forward", _compat.FORWARD_INSIDE_HOOK):
        if _stand_in_of(attributes.get(key)) is stand_in:
            attributes[key] = stand_in.previous or functools.partial(type(stand_in.module).forward, stand_in.module)
            if key == "forward" and stand_in.previous is None:
                del attributes[key]


class _PlainState(_Method):
    """`copy` and `pickle` look `__getstate__` up on the module itself, so this decides what a copy gets."""

    __slots__ = ()
    name = "__getstate__"

    def __call__(self) -> dict[str, Any]:
        state = dict(self.own())
        for key, value in list(state.items()):
            if key in ("forward", _compat.FORWARD_INSIDE_HOOK) and (stand_in := _stand_in_of(value)):
                _take_out(state, stand_in)
            elif isinstance(value, _Method):
                del state[key]
            elif key in _compat.FORWARD_HOOKS:
                state[key] = type(value)((number, hook) for number, hook in value.items() if not isinstance(hook, Hook))
        return state


class _NoReplica(_Method):
    """A replica of `nn.DataParallel` shares its original's `__dict__`, so it would use the first GPU's weights."""

    __slots__ = ("_method",)
    name = _compat.REPLICATE

    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__(module)
        self._method = method

    def __call__(self) -> NoReturn:
        raise ValueError(data_parallel_refusal(self._method))


def data_parallel_refusal(method: str, gpus: int | str = "gpu") -> str:
    return (
        f"{method} cannot run under nn.DataParallel, which copies the model to every visible GPU in each step. "
        f"To use them all, start the program with `torchrun --nproc-per-node {gpus} ...`; "
        "to use one, set CUDA_VISIBLE_DEVICES=0"
    )
