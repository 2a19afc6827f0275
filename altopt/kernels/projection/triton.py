"""GaLore's two products, on tensor cores."""

from altopt.kernels.projection.triton_project import project, project_adam
from altopt.kernels.projection.triton_project_back import project_back

__all__ = ["project", "project_adam", "project_back"]
