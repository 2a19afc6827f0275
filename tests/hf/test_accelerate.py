import pytest
import torch
from accelerate import Accelerator

import altopt.hf
from tests.hf.trainers import OPTIONS, ROWS, arguments, distance, llama, weights


def prepared(name, folder, scaler=None):
    factory, options = altopt.hf.optimizer(name, arguments(folder), **OPTIONS[name])
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama(name)
    accelerator.scaler = scaler
    optimizer = factory()(model, **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, *accelerator.prepare(model, optimizer, schedule)


def train(accelerator, model, optimizer, schedule, batches, factor=1.0):
    for ids in batches:
        with accelerator.accumulate(model):
            accelerator.backward(factor * model(ids, labels=ids).loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_plain_loop_resumes_bit_for_bit(name, tmp_path):
    batches, whole = ROWS.split(2), prepared(name, tmp_path)
    halfway = train(*whole, batches[:4])
    whole[0].save_state(tmp_path)
    expected = train(*whole, batches[4:])
    resumed = prepared(name, tmp_path)
    resumed[0].load_state(tmp_path)
    assert torch.equal(train(*resumed, batches[4:]), expected)
    assert not torch.equal(expected, halfway)


def test_a_plain_loop_steps_during_backward(tmp_path):
    expected = train(*prepared("galore_adamw", tmp_path), ROWS.split(2)[:8])
    parts = prepared("galore_adamw", tmp_path)
    with altopt.step_in_backward(parts[2], accumulation_steps=2):
        assert distance(train(*parts, ROWS.split(2)[:8]), expected, weights(llama())) < 1e-3


def test_a_grad_scaler_skips_the_step_that_overflows(tmp_path):
    parts = prepared("galore_adamw_8bit", tmp_path, torch.amp.GradScaler("cpu"))
    assert torch.equal(train(*parts, ROWS.split(10), factor=torch.inf), weights(llama()))
    assert parts[0].optimizer_step_was_skipped
    expected = train(*prepared("galore_adamw_8bit", tmp_path), ROWS.split(10))
    assert torch.equal(train(*parts, ROWS.split(10)), expected)
