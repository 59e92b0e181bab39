"""How a global batch is cut up, and the order and noise that go into it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import train_dcgan
from gan_common import UserError
from gan_common.training import Step, normal
from gan_common.training.layout import Layout
from gan_common.training.streams import Draw
from toy import toy

CPU = torch.device("cpu")


def step_of(layout, number=1, seed=0):
    return Step(number, last=9, horizon=9, seed=seed, layout=layout, device=CPU)


@given(st.integers(1, 24), st.integers(1, 4), st.integers(1, 8), st.integers(1, 9), st.integers(1, 3))
def test_micro_batches_of_any_layout_add_up_to_the_global_batch(groups, group_size, processes, accumulation, per_group):
    size, processes = groups * group_size, min(processes, groups)
    streams = {"z": normal(3), "other": normal(2, batch_size=groups * per_group)}
    (whole,) = step_of(Layout(size, group_size)).batch(**streams).micro_batches
    layouts = [Layout(size, group_size, processes, rank, accumulation) for rank in range(processes)]
    parts = [
        (len(own) / groups, micro)
        for layout in layouts
        for own, micro in zip(layout.micro_batches, step_of(layout).batch(**streams).micro_batches, strict=True)
    ]
    assert torch.equal(torch.cat([micro.z for _, micro in parts]), whole.z)
    assert torch.equal(torch.cat([micro.other for _, micro in parts]), whole.other)
    for weight, micro in parts:
        assert len(micro.z) > 0 and len(micro.z) % group_size == 0
        assert weight == pytest.approx(len(micro.z) / size) == len(micro.other) / len(whole.other)


@given(st.integers(1, 50), st.integers(1, 70), st.integers(0, 2**40))
def test_every_epoch_holds_each_image_once(length, batch_size, seed):
    steps = range(1, 3 * length // batch_size + 2)
    batches = [Draw(seed, "real", step, 0, Layout(batch_size), CPU).indices(length, batch_size) for step in steps]
    assert {len(batch) for batch in batches} == {batch_size}
    for epoch in np.concatenate(batches)[: 3 * length].reshape(3, length):
        assert sorted(epoch) == list(range(length))


def test_order_and_noise_change_with_seed_stream_step_and_draw():
    keys = [(0, "a", 1, 0), (1, "a", 1, 0), (0, "b", 1, 0), (0, "a", 2, 0), (0, "a", 1, 1)]
    draws = [Draw(*key, Layout(30), CPU) for key in keys]
    assert len({tuple(draw.indices(30, 30)) for draw in draws}) == len(keys)
    assert len({tuple(normal()(draw).tolist()) for draw in draws}) == len(keys)


@pytest.mark.parametrize("processes", range(1, 9))
def test_defaults_start_on_one_to_eight_devices(processes):
    defaults = train_dcgan.Settings()
    shares = [Layout(defaults.batch_size, defaults.norm_group, processes, rank).share for rank in range(processes)]
    assert min(map(len, shares)) >= 1


def test_layouts_that_cannot_work_name_ones_that_do():
    with pytest.raises(UserError, match=r"at most 2 processes, or batch_size 64, or group_size 2\."):
        Layout(16, 8, processes=8).require_a_group_for_each_process()
    with pytest.raises(UserError, match="multiple of 8, or --norm-group 1 or 2 or 3 or 4 or 6 or 12"):
        next(toy(nn.BatchNorm1d(3), batch_size=12, norm_group=8).batches())
    with pytest.raises(UserError, match="Use 8 or 12"):
        Layout(16, 4).rows(10)


def test_work_is_due_on_its_interval_and_never_at_zero():
    steps = [step_of(Layout(1), number) for number in range(1, 10)]
    assert [step.number for step in steps if step.every(4)] == [4, 8]
    assert [step.number for step in steps if step.every(4, and_last=True)] == [4, 8, 9]
    assert not any(step.every(0, and_last=True) for step in steps)
