"""What becomes of a test that needs a GPU, on a machine that has none."""

from unittest import mock

import pytest
import torch

from tests.fake_gpu import build, marks

pytestmark = pytest.mark.skipif(build.obstacle() is not None, reason="the planted obstacle must be the only one")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_without_a_compiler_it_is_skipped_with_the_reason_or_in_ci_fails(ci, outcome, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CI", ci)
    item = mock.Mock(iter_markers=lambda _: [pytest.mark.gpu(needs=1).mark])
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no no-such-compiler") as raised:
        marks.pytest_runtest_setup(item)
    assert raised.type is outcome
