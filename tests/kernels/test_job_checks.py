"""No kernel sees a tensor that it could not safely read by pointer, and a refused call changes nothing."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from altopt.kernels.adam.spec import adam_update
from altopt.kernels.moments.spec import decode_moments, encode_moments
from altopt.kernels.projection.spec import project, project_adam, project_back
from altopt.kernels.residual.spec import fold_residual, measure_residual
from altopt.kernels.sgd.spec import sgd_update
from tests.kernels import cases
from tests.kernels.arena import CPU, Arena

STRIDED = (torch.float32, "padded")
JOBS = {
    "adam8": (adam_update, lambda arena: cases.adam_job(arena, 600, 8, grad_scale=0.5)),
    "adam32": (adam_update, lambda arena: cases.adam_job(arena, 600, 32, move=None)),
    "sgd": (sgd_update, lambda arena: cases.sgd_job(arena, 600)),
    "decode": (decode_moments, lambda arena: cases.convert_job(arena, 600, decodes=True)),
    "encode": (encode_moments, lambda arena: cases.convert_job(arena, 600, decodes=False)),
    "project": (project, lambda arena: cases.project_job(arena, (2, 6, 8), 3, True, *STRIDED, squares=True)),
    "project_adam": (project_adam, lambda arena: cases.project_adam_job(arena, (60, 8), 5, False, *STRIDED)),
    "project_back": (project_back, lambda arena: cases.back_job(arena, (6, 8), 3, False, *STRIDED, residual=STRIDED)),
    "measure_residual": (measure_residual, lambda arena: cases.residual_job(arena, (2, 6, 3))),
    "fold_residual": (fold_residual, lambda arena: cases.residual_job(arena, (2, 6, 3))),
}


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def with_gaps(tensor):
    """None where any strides will do."""
    return torch.stack([tensor, tensor], dim=-1)[..., 0] if tensor.is_contiguous() and tensor.numel() > 1 else None


FAULTS = {
    "dtype": (lambda tensor: tensor.to(torch.int16), "int16"),
    "device": (lambda tensor: tensor.to("meta"), "meta"),
    "shape": (lambda tensor: tensor[..., :-1].contiguous() if tensor.ndim else tensor[None], "shape"),
    "strides": (with_gaps, "not contiguous"),
    "sparse": (lambda tensor: tensor.to_sparse(), "not a plain dense"),
    "negated": (torch._neg_view, "not a plain dense"),
    "subclass": (lambda tensor: TwoTensor(tensor.clone(), tensor.clone()), "not a plain dense"),
    "freed": (freed, "no memory"),
}


class Unreachable:
    def implementation(self, family, name):
        pytest.fail(f"{name} was reached")


@pytest.mark.parametrize(("operation", "build"), JOBS.values(), ids=JOBS)
@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_each_tensor_is_checked_before_any_job_runs(operation, build, spoil, message):
    good = build(Arena(CPU))
    leaves, structure = tree_flatten(good)
    spoilt = [(leaf, spoil(leaf)) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    spoilt = [pair for pair in spoilt if pair[1] is not None]
    assert spoilt
    for tensor, bad in spoilt:
        job = tree_unflatten([bad if leaf is tensor else leaf for leaf in leaves], structure)
        with pytest.raises((TypeError, ValueError), match=message):
            operation(Unreachable(), [good, job])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("adam8", lambda job: {"moments": job.moments._replace(v_absmax=None)}, "one moment is 8-bit"),
        ("adam32", lambda job: {"target": job.target.bfloat16()}, "not torch.float32"),
        ("project", lambda job: {"basis": job.basis[..., :0]}, "cannot project"),
        ("project", lambda job: {"grad": job.grad[None]}, "cannot project"),
        ("project_adam", lambda job: {"adam": job.adam._replace(target=job.adam.target.clone())}, "in place"),
        ("project_adam", lambda job: {"adam": job.adam._replace(grad_scale=torch.tensor(1.0))}, "neither"),
        ("project_back", lambda job: {"weight": job.weight[:1].expand(6, 8)}, "share memory"),
        ("project_back", lambda job: {"row_scale": None}, "come together"),
        ("fold_residual", lambda job: {"low_rank": job.low_rank.flatten()}, "not that of a matrix"),
    ],
)
def test_parts_that_do_not_fit_together(kind, change, message):
    operation, build = JOBS[kind]
    job = build(Arena(CPU))
    with pytest.raises((TypeError, ValueError), match=message):
        operation(Unreachable(), [job._replace(**change(job))])
