"""Non-finite gradients, loss scales and narrow types, through the hook."""

import pytest
import torch

import ranks
from models import (
    Net,
    Probe,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    gather,
    gradients,
    hooked,
    noise,
)


def one_bad_value(rank, bad):
    model, hook = hooked(Probe(*[torch.float32] * 3, size=600), density=0.01)

    def step(seed, spoiled):
        inputs = [noise(10 * seed + 3 * rank + i, 600) for i in range(3)]
        if spoiled and rank == 1:
            inputs[1][77] = bad
        model.zero_grad()
        model(*inputs).backward()

    for seed in range(3):
        step(seed, spoiled=False)
    before = hook.state_dict()
    step(3, spoiled=True)
    assert hook.stats.skipped
    assert all(gradient.isnan().all() for gradient in gradients(model).values())
    after = hook.state_dict()
    assert_same_bits(after.pop("residuals"), before.pop("residuals"))
    assert after == before
    step(4, spoiled=False)
    assert not hook.stats.skipped
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_one_bad_value_skips_the_step_on_every_rank(bad):
    ranks.run(one_bad_value, 2, bad)


def changing_scale(rank):
    weights, scales = [], set()
    for interval in (2, 10**6):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=interval)
        model, _ = hooked(Net(), density=0.02, scaler=scaler, wire="bf16")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(10):
            if step in (5, 6) and interval != 2:
                continue
            overflow = float("inf") if step in (5, 6) and rank == 0 else 1
            optimizer.zero_grad()
            scaler.scale(model(batch(rank, step)) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.add(scaler.get_scale())
        weights.append(model.state_dict())
    assert scales == {1024, 2048, 4096}
    assert_same_bits(*weights)


def test_changing_loss_scale_equals_a_fixed_one():
    ranks.run(changing_scale, 2)


def half_extremes(rank):
    for wire, tolerance in (("fp32", 0), ("bf16", 2**-8)):
        model, _ = hooked(Probe(torch.float16), density=1, wire=wire)
        for value in (1e-7, 60000):
            sent = torch.full((200,), value, dtype=torch.float16)
            model.zero_grad()
            model(sent).backward()
            assert sent.all()
            torch.testing.assert_close(model.module.weights[0].grad, sent, rtol=tolerance, atol=0)


def test_half_precision_means_neither_overflow_nor_vanish():
    ranks.run(half_extremes, 8)


def mixed_types(rank):
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    model, hook = hooked(Probe(*dtypes), density=1, wire="bf16")
    inputs = [noise(3 * rank + i).to(dtype) for i, dtype in enumerate(dtypes)]
    model(*inputs).backward()
    residuals = hook.state_dict()["residuals"]
    for i, dtype in enumerate(dtypes):
        sent = inputs[i].bfloat16().float()
        assert_same_bits(residuals[f"weights.{i}"], inputs[i].float() - sent)
        assert_same_bits(model.module.weights[i].grad, (sum(gather(sent)) / 2).bfloat16().to(dtype))
    assert_same_on_all_ranks(gradients(model))


def test_mixed_types_keep_their_type_and_their_rounding_error():
    ranks.run(mixed_types, 2)
