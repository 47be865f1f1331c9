"""The public learner, as docs/learner.md has it. tests/ranks runs the examples and the mishaps on real ranks."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from grpo import GRPOConfig, Learner, NotFinite, Sample
from tests import tiny
from tests.learner import examples, mishaps
from tests.learner.mishaps import centred, make_samples, plain_gradient, plain_scores, weighted
from tests.learner.test_precision import assert_same_bits, export, read_weights
from tests.runs import train
from tests.servers import TEMPERATURE


def make_learner(model, precision="fp32", optim=None, **settings):
    return Learner(model, GRPOConfig(precision=precision, optim={**examples.ADAM, **(optim or {})}, **settings))


@pytest.fixture(scope="module")
def learner(tiny_model):
    """For tests that change no weight."""
    return make_learner(tiny_model, rollout={"max_completion_length": 6, "engine": "local"})


@pytest.fixture(scope="module")
def plain(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.mark.parametrize("name", examples.PLAIN_LOSSES)
def test_the_manuals_algorithms_equal_plain_transformers(name, tiny_model, tmp_path):
    assert len(examples.manual_code(name).splitlines()) < 50
    examples.assert_equals_plain_transformers(name, tiny_model, examples.run_example(name, tiny_model, tmp_path))


def test_calls_add_up_and_those_that_fail_add_nothing(tiny_model, tmp_path):
    mishaps.assert_only_the_good_calls_counted(tiny_model, mishaps.train_through_mishaps(tiny_model, tmp_path))


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_a_sample_may_hold_lists_arrays_or_tensors(learner, plain, form):
    listed = make_samples(0)
    samples = [Sample(form(one.ids), form([int(on) for on in one.loss_mask])) for one in listed]
    expected = [plain_scores(plain, sample)[0].detach() for sample in listed]
    torch.testing.assert_close(learner.logprobs(iter(samples)), expected, rtol=0, atol=1e-4)


def test_a_result_has_the_summed_loss_and_the_means_of_what_was_reported(learner, plain):
    samples = [*make_samples(0), Sample([5, 6], [0, 0])]
    result = learner.forward(samples, lambda logprobs: (-logprobs, {"likely": logprobs > -5}))
    logprobs, entropy = map(torch.cat, zip(*(plain_scores(plain, one) for one in samples[:-1]), strict=True))
    assert result.loss == pytest.approx(-logprobs.sum().item(), rel=1e-5)
    means = {"entropy": entropy.mean().item(), "likely": (logprobs > -5).float().mean().item()}
    assert result.metrics == pytest.approx(means, rel=1e-5)
    assert [len(one) for one in result.logprobs] == [3, 8, 13, 18, 23, 0]
    assert all(weight.grad is None for weight in learner.model.parameters())


def test_a_shared_prompt_is_computed_once(learner):
    sizes = []
    embeddings = learner.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, arguments: sizes.append(arguments[0].numel())):
        learner.logprobs([Sample([7] * 100 + [first, 3, 4], [0] * 100 + [1] * 3) for first in range(4)])
    assert sizes == [100 + 4 * 2]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (([1, 2], [0, 1]), "it is a tuple, not a grpo.Sample"),
        (Sample([], []), "one sequence of tokens"),
        (Sample([[1, 2]], [[0, 1]]), r"one sequence of tokens, and has shape \[1, 2\]"),
        (Sample("ab", [0, 1]), "ids must be a list, array or tensor of numbers"),
        (Sample([1, 2.5], [0, 1]), "integers"),
        (Sample([1, 260], [0, 1]), "has 260.*from 0 to 259"),
        (Sample([-100, 2], [0, 1]), "has -100"),
        (Sample([1, 2**32 + 1], [0, 1]), "has 4294967297"),
        (Sample([1] * 1025, [0] * 1025), "1025 ids.*can read 1024"),
        (Sample([tiny.PAD, tiny.PAD, 1, 2], [0, 0, 0, 1]), "starts with padding"),
        (Sample([1, 2, 3], [0, 1]), "loss_mask needs an entry for each of the 3 ids"),
        (Sample([1, 2], [0, 0.5]), "only 0 and 1"),
        (Sample([1, 2], [1, 1]), "on for the first id"),
        (Sample([1, 2, 3], [0, 0, 1], {"weight": [1.0]}), "'weight' needs an entry for each of the 3 ids"),
        (Sample([1, 2], [0, 1], {"weight": [1, None]}), "'weight' must be a list"),
        (Sample([1, 2], [0, 1], [1.0, 1.0]), "must be a dict"),
        (Sample([1, 2], [0, 1], {"logprobs": [0, 0]}), "cannot be called 'logprobs'"),
        (Sample([1, 2], [0, 1]), "no array 'weight'"),
    ],
)
def test_a_bad_sample_is_named(learner, sample, message):
    with pytest.raises(ValueError, match=f"Sample 2.*{message}"):
        learner.forward_backward([*make_samples(0, count=2), sample], weighted)


def changes_what_it_needs(logprobs):
    return logprobs.exp().mul_(2)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        ("nll", ValueError, "must be a function, not str"),
        (lambda logprobs, wieght: 0, ValueError, "needs 'wieght'.*logprobs, entropy.*weight"),
        (lambda logprobs: logprobs.sum(), RuntimeError, r"a loss for each of the \d+ tokens, and returned shape \[\]"),
        (lambda logprobs: None, RuntimeError, "returned None"),
        (lambda logprobs: (logprobs, {"mean": 1}), RuntimeError, "metrics as a dict of tensors"),
        (lambda logprobs: logprobs.detach(), RuntimeError, "has no gradient"),
        (lambda logprobs: logprobs * logprobs.new_ones(1).requires_grad_(), RuntimeError, r"shape \[1\] that needs a"),
        (lambda logprobs: (logprobs, {"entropy": logprobs}), RuntimeError, "a metric called 'entropy'"),
        (changes_what_it_needs, RuntimeError, "changes_what_it_needs cannot be differentiated"),
        (lambda logprobs: logprobs.log(), NotFinite, "NaN or infinite on sample"),
    ],
)
def test_a_bad_loss_is_named_and_leaves_nothing_to_apply(learner, loss, error, message):
    with pytest.raises(error, match=f"The loss .*{message}"):
        learner.forward_backward(make_samples(0), loss)
    with pytest.raises(ValueError, match="no gradient to apply"):
        learner.optim_step()


def test_a_gradient_that_is_not_finite_is_dropped_and_training_goes_on(tiny_model, plain, tmp_path):
    learner = make_learner(tiny_model)
    learner.forward_backward(make_samples(0), lambda logprobs: (logprobs - logprobs.detach()).sqrt())
    with pytest.raises(NotFinite, match=r"norm is (nan|inf)"):
        learner.optim_step()
    assert examples.as_vector(learner.model).cpu().equal(examples.as_vector(plain))
    learner.forward_backward(make_samples(0), weighted)
    learner.forward_backward(make_samples(1), centred)
    assert learner.optim_step()["grad_norm"] == pytest.approx(plain_gradient(plain).norm().item(), rel=1e-4)


def test_an_overflow_repeats_each_call_as_it_was_though_its_loss_and_arrays_have_changed(tiny_model, plain, tmp_path):
    learner = make_learner(tiny_model, "fp16")
    factor = 1
    samples = [Sample(np.array(one.ids, np.int32), np.array(one.loss_mask), one.arrays) for one in make_samples(0)]
    learner.forward_backward(samples, lambda logprobs, weight: factor * weighted(logprobs, weight))
    factor = 100
    for sample in samples:
        sample.ids[:] = 0
    learner.forward_backward(make_samples(1), centred)
    learner.optim_step()
    assert learner.loss_scale < 2**16
    assert tiny.relative_error(10 * examples.saved_vectors(learner, tmp_path)[1], plain_gradient(plain)) < 0.02


def test_running_out_of_memory_in_a_later_call_keeps_the_earlier_ones(tiny_model, plain, tmp_path):
    learner = make_learner(tiny_model)
    learner.forward_backward(make_samples(0), weighted)
    failures = [torch.OutOfMemoryError()]

    def fail_once(_):
        if failures:
            raise failures.pop()

    learner.model.model.layers[0].input_layernorm.weight.register_hook(fail_once)
    learner.forward_backward(make_samples(1), centred)
    assert not failures
    learner.optim_step()
    assert tiny.relative_error(10 * examples.saved_vectors(learner, tmp_path)[1], plain_gradient(plain)) < 1e-5


class Weighted(torch.nn.Module):
    def forward(self, logprobs, weight):
        return weighted(logprobs, weight)


def test_a_loss_may_take_kwargs_or_be_a_module_or_a_partial(learner):
    def total(loss):
        return learner.forward(make_samples(0), loss).loss

    assert total(lambda logprobs, **rest: -rest.get("weight", 1) * logprobs) == total(Weighted()) == total(weighted)
    assert total(partial(weighted, weight=0.0)) == 0


def test_the_gradient_is_of_this_learners_calls_and_survives_an_update_that_fails(tiny_model, plain):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
    learner = make_learner(model)
    learner.forward_backward(make_samples(0), weighted)
    learner.forward_backward(make_samples(1), centred)
    with learner.sharding.optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        learner.optim_step()
    assert learner.optim_step()["grad_norm"] == pytest.approx(plain_gradient(plain).norm().item(), rel=1e-4)


def test_calls_that_fail_cost_one_replay_in_all(tiny_model):
    learner = make_learner(tiny_model)
    passes = []
    learner.model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
    for _ in range(10):
        learner.forward_backward(make_samples(0), weighted)
        with pytest.raises(NotFinite):
            learner.forward_backward(make_samples(0), lambda logprobs: logprobs.log())
    learner.optim_step()
    assert len(passes) == 20 + 10


def test_the_schedule_counts_updates_and_a_rate_that_is_given_wins(tiny_model):
    optim = {"learning_rate": 0.1, "lr_scheduler_type": "linear", "warmup_ratio": 0.5}
    learner = make_learner(tiny_model, optim=optim, max_steps=4)

    def rate(*given):
        learner.forward_backward(make_samples(0, count=1), weighted)
        return learner.optim_step(*given)["learning_rate"]

    assert [rate(), rate(), rate(0.007), rate()] == pytest.approx([0, 0.05, 0.007, 0.05])
    with pytest.raises(ValueError, match="Raise max_steps = 4"):
        rate()
    with pytest.raises(ValueError, match="finite"):
        rate(math.nan)
    with pytest.raises(ValueError, match="must come before the first optim_step"):
        learner.keep_reference()
    with pytest.raises(ValueError, match="Call keep_reference"):
        learner.logprobs(make_samples(0), reference=True)


def test_a_prompt_may_be_text_messages_a_row_or_ids(learner):
    ids = learner.tokenizer.encode("<s>user:Hi<end>assistant:", add_special_tokens=False)
    groups = learner.sample(
        ["Hi", [{"role": "user", "content": "Hi"}], {"prompt": "Hi"}, ids, torch.tensor(ids)], n=np.int64(2)
    )
    responses = [response for group in groups for response in group]
    assert [one.sequences[0].prompt_ids.tolist() for one in responses] == [ids] * 10
    assert len({one.text for one in responses}) == 10


@pytest.mark.parametrize(
    ("prompts", "n", "message"),
    [
        ("Hi", 1, "a list of prompts"),
        (["Hi"], 0, "n is 0"),
        (["Hi", " "], 1, "Prompt 1 is empty"),
        (["Hi", [1, 999]], 1, "Prompt 1: ids has 999"),
        ([[1] * 1020], 1, "Prompt 0 has 1020 tokens.*1024"),
    ],
)
def test_a_bad_prompt_is_named(learner, prompts, n, message):
    with pytest.raises(ValueError, match=message):
        learner.sample(prompts, n)


@pytest.mark.parametrize("engine", ["local", "vllm"])
def test_sampling_follows_the_weights(engine, served_model, request, tmp_path):
    vllm = {"urls": [request.getfixturevalue("server")]} if engine == "vllm" else {}
    rollout = {"engine": engine, "vllm": vllm, "temperature": TEMPERATURE, "max_completion_length": 6}

    def assert_sampled_from_present_weights():
        model = copy.deepcopy(learner.model)
        for response in learner.sample(["Hi"], n=3)[0]:
            (sequence,) = response.sequences
            expected = tiny.plain_logprobs(model, sequence.prompt_ids, sequence.ids, TEMPERATURE)
            assert sequence.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-3)

    with make_learner(served_model, rollout=rollout) as learner:
        learner.save(tmp_path / "start")
        for seed in (0, 1):
            assert_sampled_from_present_weights()
            learner.forward_backward(make_samples(seed), weighted)
            learner.optim_step()
            assert_sampled_from_present_weights()
            learner.load(tmp_path / "start")


@pytest.mark.parametrize(("precision", "rank"), [("fp32", 0), ("bf16", 0), ("bf16", 2)])
def test_a_new_learner_goes_on_from_a_save_bit_for_bit(tiny_model, tmp_path, precision, rank):
    def step(learner):
        (group,) = learner.sample(["Hi"], n=3)
        samples = [
            one.sequences[0].to_sample(weight=torch.tensor(index - 1.0).bfloat16()) for index, one in enumerate(group)
        ]
        learner.forward_backward(samples, weighted)
        return learner.optim_step(), [one.text for one in group]

    settings = {"lora": {"rank": rank}, "rollout": {"max_completion_length": 6, "engine": "local"}}
    first, second = (make_learner(tiny_model, precision, **settings) for _ in range(2))
    step(first)
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert step(first) == step(second)
    assert examples.as_vector(first.model).equal(examples.as_vector(second.model))

    second.save(tmp_path / "saved")
    second.save_model(tmp_path / "model")
    exported = export(tmp_path / "saved", tmp_path / "exported", "--merge", "false" if rank else "true")
    assert_same_bits(exported, read_weights(tmp_path / "model"))
    dtype = second.model.dtype
    loaded = AutoModelForCausalLM.from_pretrained(tiny_model if rank else tmp_path / "model", dtype=dtype)
    loaded = PeftModel.from_pretrained(loaded, tmp_path / "model") if rank else loaded
    assert examples.as_vector(loaded).float().equal(examples.as_vector(second.model).float().cpu())


def test_a_runs_checkpoint_loads_and_no_save_destroys_other_files(tiny_model, tmp_path):
    trainer = train(tiny_model, tmp_path / "run", optim={"num_iterations": 3})
    learner = make_learner(tiny_model)
    learner.load(tmp_path / "run/checkpoints/step-2")
    assert examples.as_vector(learner.model).equal(examples.as_vector(trainer.model))
    assert learner.steps == 2
    files = sorted(tmp_path.rglob("*"))
    for folder, message in [
        ("run", "would be lost"),
        ("run/run.json", "would be lost"),
        ("run/checkpoints/step-2", "of a run"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.save(tmp_path / folder)
    assert sorted(tmp_path.rglob("*")) == files
    with pytest.raises(ValueError, match=r"not a folder of Learner\.save"):
        learner.load(tmp_path / "run/final")
    with pytest.raises(ValueError, match=r"being resumed|other weights"):
        make_learner(tiny_model, lora={"rank": 2}).load(tmp_path / "run/checkpoints/step-2")
