"""When a basis is recomputed, and how good it is."""

import pytest
import torch

import altopt
from altopt.low_rank import subspace
from tests.training import assert_identical, gradient, parameters, relative_error, through_a_file, train


def with_spectrum(shape, values):
    left, right = (torch.linalg.qr(torch.randn(size, len(values))).Q for size in shape)
    return left * values @ right.T


def bases_for(grad, rank, **keys):
    (weight,) = parameters(grad.shape)
    optimizer = altopt.GaLoreAdamW([{"params": [weight], "rank": rank, **keys}])
    weight.grad = grad
    optimizer.step()
    return optimizer.state[weight]


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(subspace, "reading_is_free", lambda device: request.param == "as on a CPU")


def captured_share(grad, basis):
    return (grad @ basis).square().sum() / torch.linalg.svdvals(grad)[: basis.shape[1]].square().sum()


SPECTRA = {
    "steep": lambda count: 0.8 ** torch.arange(count),
    "power law": lambda count: 1 / torch.arange(1, count + 1) ** 0.5,
    "shallow": lambda count: 1 / torch.arange(1, count + 1) ** 0.15,
    "nearly flat": lambda count: torch.linspace(1, 0.5, count),
    "signal in noise": lambda count: torch.where(torch.arange(count) < 8, 1.0, 0.7),
    "a faint step": lambda count: torch.where(torch.arange(count) < 8, 1.0, 0.95),
    "rank two": lambda count: (torch.arange(count) < 2).float(),
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("shape", "rank"), [((500, 300), 16), ((300, 500), 48), ((90, 60), 20)])
@pytest.mark.parametrize("proj_type", ["left", "right", "full"])
@pytest.mark.usefixtures("either_way")
def test_auto_captures_99_percent_of_the_exact_energy(spectrum, shape, rank, proj_type):
    values = SPECTRA[spectrum](min(shape))
    captured = with_spectrum(shape, values)
    state = bases_for(captured, rank, proj_type=proj_type)
    for key in {"left_basis", "right_basis"} & state.keys():
        torch.testing.assert_close(state[key].T @ state[key], torch.eye(rank), atol=1e-5, rtol=0)
        captured = state[key].T @ captured if key == "left_basis" else captured @ state[key]
    assert captured.square().sum() >= 0.99 * values[:rank].square().sum()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("spectrum", ["steep", "power law", "signal in noise"])
def test_a_previous_basis_that_holds_nothing_of_the_gradient_does_not_mislead(spectrum):
    first, second = torch.zeros(2, 500, 300)
    first[:, :100], second[:, 100:] = (with_spectrum((500, side), SPECTRA[spectrum](side)) for side in (100, 200))
    (weight,) = parameters(first.shape)
    optimizer = altopt.GaLoreAdamW([{"params": [weight], "rank": 16, "update_proj_gap": 1}])
    for weight.grad in (first, second):
        optimizer.step()
    assert captured_share(second, optimizer.state[weight]["right_basis"]) >= 0.99


def test_a_previous_basis_that_still_fits_saves_products(monkeypatch):
    (weight,) = parameters((500, 300))
    optimizer = altopt.GaLoreAdamW([{"params": [weight], "rank": 16, "update_proj_gap": 1}])
    weight.grad, counts, times = with_spectrum((500, 300), SPECTRA["shallow"](300)), [], subspace.Dense.times
    monkeypatch.setattr(subspace.Dense, "times", lambda *args, **named: counts.append(1) or times(*args, **named))
    optimizer.step()
    from_noise = len(counts)
    optimizer.step()
    assert len(counts) - from_noise < from_noise


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_as_on_a_gpu_all_matrices_share_one_wait_for_the_device(monkeypatch):
    monkeypatch.setattr(subspace, "reading_is_free", lambda device: False)
    waits, solved = [], subspace.solved
    monkeypatch.setattr(subspace, "solved", lambda grams: waits.append(1) or solved(grams))
    params = parameters(*[(400, 300)] * 4, (500, 200))
    for at, param in enumerate(params):
        param.grad = with_spectrum(param.shape, SPECTRA["power law"](param.shape[1])) * 1e-6**at
    params[1].grad[0, 0] = float("nan")
    optimizer = altopt.GaLoreAdamW([{"params": params, "rank": 16}])
    optimizer.step()
    assert len(waits) == 1
    assert [optimizer.state[param]["waiting_count"] for param in params] == [0, 1, 0, 0, 0]
    for at in (0, 2, 3, 4):
        assert captured_share(params[at].grad / 1e-6**at, optimizer.state[params[at]]["right_basis"]) >= 0.99


@pytest.mark.parametrize("refresh", ["auto", "svd"])
@pytest.mark.parametrize("exponent", [-120, -70, 60])
def test_the_basis_does_not_depend_on_the_gradients_size(refresh, exponent):
    grad = gradient((200, 150), 0)
    scaled = bases_for(grad * 2.0**exponent, 4, refresh=refresh)["right_basis"]
    torch.testing.assert_close(scaled, bases_for(grad, 4, refresh=refresh)["right_basis"], atol=1e-3, rtol=0)


def test_new_vectors_keep_the_sign_of_their_predecessors():
    (weight,) = parameters((200, 150))
    optimizer = altopt.GaLoreAdamW([{"params": [weight], "rank": 16, "update_proj_gap": 1, "proj_type": "full"}])
    train(optimizer, 1)
    for step in range(1, 4):
        old = {key: optimizer.state[weight][key].clone() for key in ("left_basis", "right_basis")}
        train(optimizer, range(step, step + 1))
        assert all(((optimizer.state[weight][key] * basis).sum(0) >= 0).all() for key, basis in old.items())


def test_rounding_in_the_gradient_does_not_change_the_run():
    def run(size):
        return train(
            altopt.GaLoreAdamW([{"params": parameters((200, 150)), "rank": 8, "update_proj_gap": 4}]), 12, size
        )

    assert relative_error(run(1 + 3e-7), run(1.0)) < 1e-3


def test_the_basis_changes_on_schedule_only():
    (weight,) = parameters((20, 10))
    optimizer = altopt.AdamW8bit([{"params": [weight], "rank": 3, "update_proj_gap": 3}])
    basis, changed_at = torch.zeros(10, 3), []
    for step in range(8):
        train(optimizer, range(step, step + 1))
        if not torch.equal(basis, basis := optimizer.state[weight]["right_basis"].clone()):
            changed_at.append(step + 1)
    assert changed_at == [1, 4, 7]


@pytest.mark.filterwarnings("ignore:.*not finite")
@pytest.mark.parametrize("refresh", ["auto", "svd"])
@pytest.mark.parametrize("useless", [0.0, float("nan"), float("inf")])
@pytest.mark.parametrize("earlier_steps", [0, 4])
def test_a_refresh_waits_for_a_usable_gradient_even_across_a_resume(refresh, useless, earlier_steps):
    (weight,) = parameters((128, 128))
    optimizer = altopt.AdamW8bit([{"params": [weight], "rank": 32, "update_proj_gap": 4, "refresh": refresh}])
    train(optimizer, earlier_steps)
    old = optimizer.state[weight].get("right_basis", torch.zeros(128, 32)).clone()
    weight.grad = torch.zeros(128, 128)
    weight.grad[3, 4] = useless
    optimizer.step()
    assert_identical(optimizer.state[weight]["right_basis"], old)

    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert train(optimizer, range(9, 10))[0].any(dim=0).all()
    best = torch.linalg.svdvals(weight.grad)[:32].square().sum()
    assert (weight.grad @ optimizer.state[weight]["right_basis"]).square().sum() > 0.99 * best
    assert optimizer.state[weight]["waiting_count"] == 0
