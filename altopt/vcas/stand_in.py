"""The base class of what VCAS puts in the place of a `forward`."""

from typing import Any

from altopt.models.stand_in import StandIn


class VcasStandIn(StandIn):
    __slots__ = ()
    installed_by = "VCAS"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled a model with its stand-ins."""
        StandIn.__init__(self, state.pop("module"))
        for key, value in ({"previous": None} | state).items():
            setattr(self, "path" if key == "name" else key, value)
        self.install()
