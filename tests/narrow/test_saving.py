"""What comes out of a narrow model is an ordinary one, and nothing that it has learned is lost on the way."""

import copy
import errno
import gc
import io
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import altopt
from altopt.narrow.masters import Home
from altopt.narrow.model import narrow_weights_of
from tests.low_rank.models import language_model, tokens
from tests.narrow.models import OPTIONS, prepared, saved, train


@pytest.fixture(params=["in a file", "in memory"])
def _either_home(request, monkeypatch):
    monkeypatch.setattr(Home, "uses_a_file", lambda *_: request.param == "in a file")


def trained(steps=5, **options):
    model, optimizer = prepared(tied=True, lr=1e-2, **options)
    train(model, optimizer, steps)
    return model, optimizer


def is_plain(model):
    return {type(param) for param in model.parameters()} == {nn.Parameter}


@pytest.mark.usefixtures("_either_home")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_way_out_gives_the_same_float_weights(tmp_path, dtype):
    model, _ = trained(dtype=dtype)
    state, learned = model.state_dict(), saved(model)
    assert state.keys() == (fresh := language_model(tied=True).to(dtype)).state_dict().keys()
    assert {(type(value), value.dtype) for value in state.values()} == {(torch.Tensor, dtype)}
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    assert (learned != saved(fresh)).float().mean() > 0.5
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    torch.save(model, pickled := io.BytesIO())
    unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    for plain in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), unpickled, altopt.restore(model)):
        assert is_plain(plain)
        assert plain.lm_head.weight is plain.model.embed_tokens.weight
        assert torch.equal(saved(plain), learned)
    assert vars(model).keys() == vars(fresh).keys()
    train(model, torch.optim.SGD(model.parameters(), 0.1), 1)


@pytest.mark.usefixtures("_either_home")
def test_a_save_changes_nothing_and_a_merge_changes_no_copy(tmp_path):
    language_model(tied=True).bfloat16().save_pretrained(tmp_path)
    original = (tmp_path / "model.safetensors").read_bytes()

    def matrices(state):
        return torch.cat([value.flatten() for value in state.values() if value.ndim == 2])

    def run(saves):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
        states.append((state := model.state_dict(), matrices(state)))
        optimizer = altopt.prepare(model, 1e-2, weight_bits=4, **OPTIONS)
        for step in range(7):
            train(model, optimizer, [step])
            if saves and step % 3 == 1:
                states.append((state := model.state_dict(), matrices(state)))
                twins.append((copy.deepcopy(model), saved(model), model(tokens(9)).logits))
        return saved(model)

    states, twins = [], []
    assert torch.equal(run(saves=True), run(saves=False))
    assert (tmp_path / "model.safetensors").read_bytes() == original
    assert all(torch.equal(matrices(state), then) for state, then in states)
    for twin, then, logits in twins:
        assert torch.equal(saved(twin), then)
        assert torch.equal(twin(tokens(9)).logits, logits)


@pytest.mark.parametrize(("first", "second"), [(8, 8), (8, None), (None, 8)])
def test_a_run_resumes_with_or_without_narrow_weights(first, second):
    def start(bits):
        model = language_model(tied=True)
        return model, altopt.prepare(model, 1e-3, weight_bits=bits, rank=4, update_proj_gap=5)

    (model, optimizer), (resumed, its_optimizer) = start(first), start(second)
    train(model, optimizer, 2), train(resumed, its_optimizer, [7, 8])
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights), its_optimizer.load_state_dict(state)
    assert torch.equal(saved(resumed), then := saved(model))
    train(model, optimizer, [2, 3]), train(resumed, its_optimizer, [2, 3])
    assert (saved(resumed) - saved(model)).norm() < 0.05 * (saved(model) - then).norm()


def test_reads_and_writes_reach_the_true_values():
    model, _ = trained()
    weight, true = model.lm_head.weight, model.state_dict()["lm_head.weight"].clone()
    assert torch.equal(weight.detach().clone(), true)
    assert torch.equal(weight.T[3:5].double(), true.T[3:5].double())
    assert weight.detach().bfloat16().tolist() != true.tolist() == weight.detach().numpy().tolist()
    for each in (weight.data, true):
        each[5:7] = 0.25
        each.view(-1)[::9].mul_(2)
    weight.data = weight.data + 1
    model.resize_token_embeddings(70, mean_resizing=False)
    assert model.lm_head.weight.store.shape == (70, 24)
    assert torch.equal(model.state_dict()["lm_head.weight"][:61], true + 1)
    assert model(tokens(0) + 9).logits.shape[-1] == 70


def test_a_write_to_a_state_dict_is_not_lost_in_silence():
    model, _ = trained(1)
    model.state_dict()["lm_head.weight"].zero_()
    with pytest.raises(RuntimeError, match=r"embed_tokens\.weight was written to.*load_state_dict"):
        model(tokens(0))
    (state := model.state_dict())["lm_head.weight"].zero_()
    model.load_state_dict(state)
    assert not model(tokens(0)).logits.any()


def test_a_layer_that_is_tied_in_later_and_a_folder_that_was_removed_are_saved(tmp_path):
    model, _ = trained(2, folder=tmp_path / "masters")
    learned, old = saved(model), model.lm_head.weight.data
    model.lm_head.weight.data = torch.zeros(61, 24)
    model.lm_head.weight.data = old
    model.set_output_embeddings(nn.Linear(24, 61, bias=False)), model.tie_weights()
    (tmp_path / "masters").rmdir()
    model.save_pretrained(tmp_path)
    assert torch.equal(saved(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), learned)


def test_a_conversion_keeps_the_weights_narrow_and_their_update():
    model, _ = trained()
    learned, weights = saved(model), narrow_weights_of(model)
    assert narrow_weights_of(model.bfloat16())[0] is weights[0]
    torch.testing.assert_close(saved(model), learned.bfloat16(), atol=2e-3, rtol=2e-2)
    assert model(tokens(0)).logits.dtype is torch.bfloat16
    with pytest.raises(TypeError, match=r"embed_tokens.weight is narrow, and cannot become torch.float64"):
        model.double()


def open_files_in(folder):
    links = (os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.is_symlink())
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads Linux's list of open files")
def test_the_masters_file_has_no_name_does_not_grow_and_goes_with_the_model(tmp_path):
    folder = tmp_path / "new" / "masters"
    (model, optimizer), (other, _) = trained(4, folder=folder), prepared(folder=folder)
    assert (len(open_files_in(folder)), list(folder.iterdir())) == (2, [])
    descriptor = model.lm_head.weight.store.master._file.descriptor
    size = os.fstat(descriptor).st_size
    train(model, optimizer, 7)
    assert os.fstat(descriptor).st_size == size
    del model, optimizer, other, _
    gc.collect()
    assert not open_files_in(folder)


def test_a_full_disk_is_known_at_set_up(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(tmp_path)._replace(free=1000))
    with pytest.raises(OSError, match=rf"{tmp_path} is too full: altopt needs [\d,]+ bytes .* 1,000 are free"):
        altopt.prepare(model := language_model(), 1e-3, weight_bits=4, master_folder=tmp_path)
    assert is_plain(model)


def test_a_save_leaves_the_temporary_folders_disk_room_for_the_checkpoint(monkeypatch):
    monkeypatch.setattr(Home, "uses_a_file", lambda *_: False)
    model, _ = trained(2)
    learned = saved(model)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=learned.nbytes)
    )
    with pytest.warns(altopt.AltoptWarning, match="take memory of their own"):
        assert torch.equal(saved(model), learned)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_merge_that_fails_half_way_loses_nothing(tmp_path, monkeypatch, failure):
    model, optimizer = trained(3, folder=tmp_path, dtype=torch.bfloat16)
    learned, state, room = saved(model), copy.deepcopy(optimizer.state_dict()["state"]), iter(range(20))

    def write(descriptor, data, offset, real=os.pwrite):
        if next(room, None) is None:
            raise failure
        return real(descriptor, data[:700], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write)
        with pytest.raises(type(failure), match=rf"{tmp_path} is too full.* [\d,]+ more bytes|^$"):
            train(model, optimizer, [3])
    assert torch.equal(saved(model), learned)
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    optimizer.step()
    assert not torch.equal(saved(model), learned)


def test_a_forked_process_cannot_touch_its_parents_masters(tmp_path, monkeypatch):
    model, _ = trained(1, folder=tmp_path)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="forked"):
        model.lm_head.weight.clone()
