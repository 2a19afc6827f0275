"""A Triton that cannot launch is found out before a step begins."""

import subprocess
from unittest import mock

import pytest
import triton

from altopt.kernels.backends import require_driver
from altopt.kernels.native.libraries import BackendUnavailableError


@pytest.mark.parametrize(
    "failure", [RuntimeError("Failed to find C compiler"), subprocess.CalledProcessError(1, "C compiler")]
)
def test_a_launcher_that_does_not_build_is_the_reason(failure):
    with (
        mock.patch.object(type(triton.runtime.driver), "active", mock.PropertyMock(side_effect=failure)),
        pytest.raises(BackendUnavailableError, match=r"cannot launch kernels.*C compiler"),
    ):
        require_driver()
