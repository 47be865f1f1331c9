"""The unbiased cast, against arithmetic."""

import hashlib
import math
import zlib

import pytest
import torch

from grpo.models.rounding import round_into, rounded

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def bits(tensor):
    return tensor.cpu().view(torch.int16)


@halves
def test_every_value_on_the_grid_stays(dtype, device):
    grid = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).repeat(40).to(device)
    found = rounded(grid.float(), dtype, "weight")
    torch.testing.assert_close(found, grid, rtol=0, atol=0, equal_nan=True)


@halves
def test_a_nan_stays_one(dtype, device):
    nans = torch.tensor([0x7FFF_FFFF, 0x7FC0_0000, -0x40_0000], dtype=torch.int32, device=device).view(torch.float32)
    assert rounded(nans.repeat(100), dtype, "weight").isnan().all()


@pytest.mark.parametrize(
    ("dtype", "below", "step"),
    [
        (torch.bfloat16, 2**-6, 2**-13),
        (torch.bfloat16, 2 - 2**-7, 2**-7),
        (torch.float16, 2**-6, 2**-16),
        (torch.float16, 2 - 2**-10, 2**-10),
        (torch.float16, 5 * 2**-24, 2**-24),  # a subnormal
        (torch.float16, 0, 2**-24),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [1 / 128, 0.25, 0.875])
def test_the_share_that_rounds_up_is_the_share_of_a_step(dtype, below, step, sign, share, device):
    count = 400_000
    found = sign * rounded(torch.full((count,), sign * (below + share * step), device=device), dtype, "weight").double()
    assert set(found.unique().tolist()) == {below, below + step}
    deviation = math.sqrt(share * (1 - share) / count)
    assert (found > below).double().mean().item() == pytest.approx(share, abs=4 * deviation)


@halves
def test_any_shard_on_any_device_gets_the_bits_of_the_whole(dtype, device):
    values = torch.randn(1500, 1001, generator=torch.Generator().manual_seed(0)) * 0.02
    whole = rounded(values, dtype, "weight")
    for start, end in [(0, values.numel()), (7, 8), (131_071, 1_300_000)]:
        shard = torch.empty(end - start, dtype=dtype, device=device)
        round_into(shard, values.flatten()[start:end], "weight", start)
        assert bits(shard).equal(bits(whole).flatten()[start:end])
    transposed = torch.empty(1001, 1500, dtype=dtype, device=device).T
    round_into(transposed, values.T.contiguous().T, "weight")
    assert transposed.cpu().equal(whole)
    assert not rounded(values, dtype, "another").equal(whole)


def test_the_thresholds_are_those_that_checkpoints_rely_on():
    stream = hashlib.shake_128(b"thresholds").digest(2 * 1_048_573)
    places = [(zlib.crc32(b"model.norm.weight") + index) % 1_048_573 for index in range(200)]
    thresholds = [int.from_bytes(stream[2 * place : 2 * place + 2], "little") for place in places]
    found = rounded(torch.full((200,), 1 + 2**-8), torch.bfloat16, "model.norm.weight")
    assert found.tolist() == [1 + 2**-7 * (threshold >= 2**15) for threshold in thresholds]
