from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.bf16_products import emulate


def products(left, right, bias):
    return [left @ right, torch.addmm(bias, left, right, alpha=2), torch.bmm(left[None], right[None])[0]]


def test_emulated_products_are_the_exact_ones_rounded_once():
    """Small integers add up exactly in fp32, to sums that bf16 must round."""
    generator = torch.Generator().manual_seed(0)
    factors = [torch.randint(100, shape, generator=generator) for shape in ((5, 300), (300, 7), (7,))]
    with ProcessPoolExecutor(1, mp_context=get_context("spawn"), initializer=emulate) as pool:
        emulated = pool.submit(products, *(one.bfloat16() for one in factors)).result()
    for product, exact in zip(emulated, products(*factors), strict=True):
        assert product.dtype == torch.bfloat16
        assert product.equal(exact.bfloat16())
