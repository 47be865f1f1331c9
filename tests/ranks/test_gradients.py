"""Real ranks, in each layout, against a plain loop over one response at a time."""

import copy
import json
import math
import sys
from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpo.models.hardware import DTYPES
from grpo.models.rounding import rounded
from grpo.runtime.config import merge
from tests import tiny
from tests.algorithms.test_grpo import REWARDS, make_groups, plain_loss, with_advantages_times
from tests.learner import examples, mishaps
from tests.ranks.launching import ACCELERATE, launcher, run
from tests.runs import ROOT

FLAT = [[1, 1, 1]] * 4
# A large epsilon keeps Adam from magnifying rounding.
ADAM = {"learning_rate": 0.3, "adam_epsilon": 1.0, "weight_decay": 0.01, "max_grad_norm": 0.5}
SETTINGS = {
    "precision": "fp32",
    "optim": {**ADAM, "tokens_per_micro_batch": 40},
    "rollout": {"engine": "local", "max_completion_length": 64},
}
SEVERAL_UPDATES = {"optim": {"num_mini_batches": 2, "num_iterations": 2}, "loss": {"type": "grpo", "beta": 0.5}}
CASES = {
    "uneven lengths": {},
    "three groups": {"groups": slice(3)},
    "one group": {"groups": slice(1)},
    "no clipping": {"optim": {"max_grad_norm": 0, "learning_rate": 0.05}},
    "several updates, with KL": SEVERAL_UPDATES,
    "an adapter, with KL": {"adapter": True, **SEVERAL_UPDATES},
    "activation checkpointing": {"optim": {"activation_checkpointing": True}},
    "the plain path": {"kind": "mamba"},
    "a head with a soft-cap": {"kind": "gemma2"},
    "a hybrid": {"kind": "qwen3_5_text", "optim": {"activation_checkpointing": True}},
    "an adapter on a hybrid": {"kind": "lfm2", "adapter": True},
    "a NaN on one rank": {"spoil": 1},
    "bf16": {"precision": "bf16"},
    "an adapter in bf16": {"adapter": True, "precision": "bf16", "loss": {"beta": 0.1}},
    "fp16": {"precision": "fp16"},
    "fp16 that overflows": {"precision": "fp16", "loss": {"beta": 0.1}, "gain": 100},
    "a NaN on one rank in fp16": {"precision": "fp16", "spoil": 1},
}
LAYOUTS = {
    "one": (1, "DDP"),
    "ddp": (2, "DDP"),
    "zero1": (2, "ZeRO-1"),
    "zero2": (2, "ZeRO-2"),
    "zero3": (2, "ZeRO-3"),
    "zero3_offload": (3, "ZeRO-3"),
    "fsdp": (2, "FSDP2"),
}
SLOW = ("one", "zero1", "zero2", "zero3_offload")
# With DeepSpeed's own limits a tiny model is never released or prefetched, as a real one is.
TIGHT = {"param_persistence_threshold": 100, "max_reuse_distance": 4000, "prefetch_bucket_size": 1000}


def trained(model):
    return {f"model.{name}": weight for name, weight in model.named_parameters() if weight.requires_grad}


def vector(named, names):
    return torch.cat([named[name].detach().flatten() for name in names])


@cache
def plain_run(case):
    """Returns what the ranks are given, and each step's gradient norms, momentum and weights.

    Two ranks do not divide the sizes of some tensors. In the second batch one of them has nothing to compute.
    """
    own = dict(CASES[case])
    kind, chosen, spoil = own.pop("kind", "llama"), own.pop("groups", slice(None)), own.pop("spoil", None)
    gain = own.pop("gain", 1)
    model = tiny.make_model(kind, tie_word_embeddings=True, intermediate_size=47, mlp_bias=True)
    if own.pop("adapter", False):
        model = tiny.shake(get_peft_model(model, LoraConfig(r=3, target_modules="all-linear")), 0.1)
    settings, start = merge(SETTINGS, own), copy.deepcopy(model)
    optim, loss, weights = settings["optim"], settings.get("loss", {}), trained(model)
    decays = [{"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} for weight in weights.values()]
    optimizer, count = torch.optim.AdamW(decays, lr=optim["learning_rate"], eps=1.0), optim.get("num_mini_batches", 1)
    batches, steps = [], []
    for step, rewards in enumerate([REWARDS, REWARDS if spoil else FLAT, REWARDS]):
        groups = with_advantages_times(make_groups(model, rewards)[chosen], gain)
        batches.append(groups)
        norms = []
        if step == spoil:
            groups[0].trajectories[1].sequences[0].logprobs[7] = math.nan
        for index in [*range(count)] * optim.get("num_iterations", 1) * (step != spoil):
            plain_loss(model, groups[index::count], loss.get("type"), start, loss.get("beta")).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), optim["max_grad_norm"] or math.inf).item())
            optimizer.step()
            optimizer.zero_grad()
        momentum = {name: optimizer.state[weight]["exp_avg"] for name, weight in weights.items()}
        steps.append({"norms": norms, "momentum": vector(momentum, weights), "weights": vector(weights, weights)})
    return (start, settings, batches), steps


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in LAYOUTS]
)
def learned(request, tmp_path_factory, tiny_model):
    folder, (ranks, strategy) = tmp_path_factory.mktemp(request.param), LAYOUTS[request.param]
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none")
    torch.save({case: plain_run(case)[0] for case in CASES}, folder / "cases.pt")
    start = launcher(request.param, ranks) if ranks > 1 else [sys.executable]
    if request.param == "zero3":
        zero = {"stage": 3, "reduce_bucket_size": 2000, **{f"stage3_{key}": value for key, value in TIGHT.items()}}
        (file := folder / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
        start = [ACCELERATE, "launch", "--use_deepspeed", f"--deepspeed_config_file={file}", "--num_processes=2"]
        start += ["--main_process_port=0"]
    run([*start, "-m", "tests.ranks.learn", folder / "cases.pt", folder / "results.pt", tiny_model], ROOT)
    *layout, results = torch.load(folder / "results.pt")
    assert layout == [ranks, strategy]
    return results


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_and_the_updates_are_those_of_a_plain_loop(learned, case):
    """After one update, Adam's momentum is a tenth of the clipped gradient."""
    (start, settings, _), expected = plain_run(case)
    names, tolerance = list(trained(start)), {"fp32": 1e-5, "bf16": 0.1, "fp16": 0.02}[settings["precision"]]
    origin = vector(trained(start), names)
    assert tiny.relative_error(vector(learned[case][0]["momentum"], names), expected[0]["momentum"]) < tolerance
    for ours, plain in zip(learned[case], expected, strict=True):
        assert tiny.relative_error(vector(ours["weights"], names) - origin, plain["weights"] - origin) < tolerance
        policy = {name: rounded(ours["weights"][name], DTYPES[settings["precision"]], name) for name in names}
        torch.testing.assert_close(ours["sent"], policy, rtol=0, atol=0)
        if norms := plain["norms"]:
            assert ours["figures"]["grad_norm"] == pytest.approx(sum(norms) / len(norms), rel=max(tolerance, 1e-4))
    assert ours["figures"]["skipped_updates"] == sum(not plain["norms"] for plain in expected)


def test_an_overflow_lowers_the_loss_scale_and_a_nan_does_not(learned):
    assert learned["fp16 that overflows"][0]["figures"]["loss_scale"] < learned["fp16"][0]["figures"]["loss_scale"]
    before, spoiled, _ = (step["figures"]["loss_scale"] for step in learned["a NaN on one rank in fp16"])
    assert spoiled == before


def test_the_figures_are_of_the_whole_batch(learned):
    (start, _, (groups, *_)), _ = plain_run("uneven lengths")
    responses = [one.sequences[0] for group in groups for one in group.trajectories if one.advantage]
    exact = torch.cat([tiny.plain_distributions(start, one.prompt_ids, one.ids) for one in responses])
    flat = groups[1]
    surprise = [-value for one in flat.trajectories for value in one.sequences[0].logprobs.tolist()]
    entropies = [*(-(exact.exp() * exact).sum(-1)).tolist(), *surprise]
    figures = learned["uneven lengths"][0]["figures"]
    assert figures["loss"] == pytest.approx(plain_loss(start, groups).item(), abs=1e-5)
    assert figures["entropy"] == pytest.approx(sum(entropies) / len(entropies), rel=1e-4)


@pytest.mark.parametrize("name", examples.PLAIN_LOSSES)
def test_the_manuals_algorithms_equal_plain_transformers(learned, tiny_model, name):
    examples.assert_equals_plain_transformers(name, tiny_model, learned[name])


def test_calls_add_up_and_those_that_fail_add_nothing(learned, tiny_model):
    mishaps.assert_only_the_good_calls_counted(tiny_model, learned["mishaps"])
