import asyncio
import copy
import math
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpo.models.kernels import Kernels
from grpo.rollout.engines.interface import Request, SamplingParams
from grpo.rollout.engines.local import steps
from grpo.rollout.engines.local.decoding import Decoding
from grpo.rollout.engines.local.engine import LocalEngine
from grpo.rollout.engines.local.request_state import RequestState
from grpo.rollout.engines.local.sampling import sample
from grpo.rollout.engines.local.shared import SharedPrefixDecoder
from grpo.runtime.errors import RunError
from grpo.runtime.event_loop import BackgroundLoop
from tests import tiny
from tests.tiny import make_model, make_policy, make_tokenizer, plain_distributions, plain_logprobs, random_ids

TOKENIZER = make_tokenizer()
# A tenth of the vocabulary stops, so that responses end at uneven times.
UNEVEN = SamplingParams(max_tokens=20, temperature=0.7, stop_token_ids=frozenset(range(26)))


@pytest.fixture
def loop():
    with BackgroundLoop() as loop:
        yield loop


def make_requests(sampling=UNEVEN, lead=12):
    generator = np.random.default_rng(0)
    shared = random_ids(generator, lead)
    prompts = [np.concatenate([shared, random_ids(generator, size)]) for size in (1, 9, 4, 4)]
    return [Request(prompts[seed // 4], sampling, seed) for seed in range(16)]


async def generate_all(engine, requests):
    return await asyncio.gather(*map(engine.generate, requests))


def generate(loop, policy, requests, memory=None):
    return loop.run(generate_all(LocalEngine(Decoding(policy, TOKENIZER, memory), loop), requests))


def checked_engine(loop, policy, memory=None):
    """One whose check of its kernels is behind it, so that every pass from now on serves a request."""
    decoding = Decoding(policy, TOKENIZER, memory)
    engine = LocalEngine(decoding, loop)
    loop.run(engine.generate(Request(np.array([1], np.int32), SamplingParams(1), 0)))
    loop.run(engine.update(0))
    return engine, decoding.kernels


def count_tokens(policy):
    """The tokens of each pass through the model from now on."""
    embedded = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: embedded.append(ids[0].numel()))
    return embedded


def largest_gap(model, requests, results):
    with torch.no_grad():
        return max(
            np.abs(
                plain_logprobs(model, one.prompt_ids, got.ids, one.sampling.temperature).cpu().numpy() - got.logprobs
            ).max()
            for one, got in zip(requests, results, strict=True)
        )


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.RECENT, *tiny.SPARSE, *tiny.PLAIN])
def test_logprobs_are_the_models_own_whatever_defaults_it_ships(loop, kind, device):
    model = make_model(kind).to(device)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0, temperature=0.2, min_new_tokens=9)
    requests = make_requests()
    results = generate(loop, make_policy(model.train()), requests)
    assert largest_gap(model, requests, results) < 1e-4
    assert len({len(result.ids) for result in results}) > 3


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 1.0)])
def test_a_model_wide_enough_for_packed_weights(loop, kind, precision, tolerance):
    model = make_model(kind, hidden_size=128, intermediate_size=128, attention_bias=True)
    requests = make_requests(replace(UNEVEN, temperature=3.0))
    engine, kernels = checked_engine(loop, make_policy(model, precision))
    results = loop.run(generate_all(engine, requests))
    assert kernels.joined_projections
    assert largest_gap(model.float(), requests, results) < tolerance


@pytest.mark.parametrize(
    ("kind", "precision", "adapter"),
    [
        ("qwen3", "bf16", None),
        ("qwen3", "fp16", {"target_modules": "all-linear", "alpha_pattern": {"k_proj": 24}}),
        ("qwen3", "fp16", {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        ("qwen3", "fp16", {"target_modules": "all-linear", "use_dora": True}),
        ("gemma2", "fp16", None),
    ],
)
def test_every_kernel_of_the_device_as_the_batch_shrinks(loop, kind, precision, adapter, device):
    """80 rows pass through three buckets, with a window that leaves the lead behind."""
    model = make_model(kind, head_dim=16, sliding_window=30)
    if adapter:
        model = tiny.shake(get_peft_model(model, LoraConfig(r=4, **adapter)), 0.1)
    engine, kernels = checked_engine(loop, make_policy(model.to(device), precision))
    sampling = SamplingParams(70, 0.7, top_p=0.95, stop_token_ids=frozenset(range(10)))
    requests = [replace(one, seed=5 * one.seed + more) for one in make_requests(sampling) for more in range(5)]
    results = loop.run(generate_all(engine, requests))
    assert kernels.joined_projections
    assert kernels.cuda_graphs == (device == "cuda")
    assert kernels.flash_decoding == (device == "cuda")
    assert largest_gap(copy.deepcopy(model).float(), requests, results) < {"bf16": 0.6, "fp16": 0.08}[precision]


def test_a_model_that_waits_for_the_device_in_its_pass_decodes_without_graphs(loop, device, capsys):
    model = make_model().to(device)
    model.model.norm.register_forward_pre_hook(lambda _, inputs: None if inputs[0].isfinite().all() else 1 / 0)
    engine, kernels = checked_engine(loop, make_policy(model))
    requests = make_requests()
    assert largest_gap(model, requests, loop.run(generate_all(engine, requests))) < 1e-4
    assert not kernels.cuda_graphs
    assert ("synchronizing" in capsys.readouterr().out) == (device == "cuda")
    assert torch.randn(2, device=device).isfinite().all()  # a broken recording leaves the generator unusable


class Launched:
    """Stands for a GPU's graphs: it repeats the step that it was first given for a bucket, arguments and all."""

    def __init__(self, _device, _scratch_bytes):
        self.steps = {}

    def run(self, step, rows):
        self.steps.setdefault(rows, step)()


@pytest.mark.parametrize(("kind", "memory"), [("qwen2", None), ("qwen2", 400_000), ("qwen4_exp_text", 4_000_000)])
def test_the_static_step_in_bursts_and_buckets_gives_the_same_responses(loop, kind, memory, monkeypatch):
    policy = make_policy(make_model(kind))
    requests = [replace(one, seed=5 * one.seed + more) for one in make_requests() for more in range(5)]
    expected = generate(loop, policy, requests)
    monkeypatch.setattr(steps, "StepGraphs", Launched)
    monkeypatch.setitem(steps.BURST_TOKENS, "cpu", 4)
    decoding = Decoding(policy, TOKENIZER, memory)
    decoding.kernels = replace(policy.kernels, cuda_graphs=True)
    results = loop.run(generate_all(LocalEngine(decoding, loop), requests))
    assert [result.ids.tolist() for result in results] == [result.ids.tolist() for result in expected]
    assert largest_gap(policy.model, requests, results) < 1e-4
    assert decoding.tokens_computed == 12 + (1 + 9 + 4 + 4) + sum(len(result.ids) - 1 for result in results)


@pytest.mark.parametrize("lead", [0, 12])
@pytest.mark.parametrize("memory", [1, 70_000, 150_000])
def test_responses_do_not_depend_on_who_shares_the_batch(loop, memory, lead):
    policy, requests = make_policy(make_model("gemma2")), make_requests(lead=lead)
    together, squeezed = generate(loop, policy, requests), generate(loop, policy, requests, memory)
    assert [result.ids.tolist() for result in squeezed] == [result.ids.tolist() for result in together]
    assert largest_gap(policy.model, requests, squeezed) < 1e-4


def test_each_prefix_is_computed_once_and_finished_responses_cost_nothing(loop):
    policy = make_policy(make_model())
    engine, _ = checked_engine(loop, policy, memory=150_000)
    embedded = count_tokens(policy)
    results = loop.run(generate_all(engine, make_requests()))
    assert sum(embedded) == 12 + (1 + 9 + 4 + 4) + sum(len(result.ids) - 1 for result in results)
    assert engine.take_metrics() == {"rollout/tokens_computed": sum(embedded)}


def converse(loop, engine, turns):
    """Eight conversations from four prompts. Returns every request and result, and the final contexts."""
    generator = np.random.default_rng(1)
    contexts = [request.prompt_ids for request in make_requests()[::2]]
    requests = []
    results = []
    for turn in range(turns):
        requests += [Request(ids, replace(UNEVEN, max_tokens=6), 8 * turn + row) for row, ids in enumerate(contexts)]
        results += loop.run(generate_all(engine, requests[-8:]))
        pairs = zip(contexts, results[-8:], strict=True)
        contexts = [np.concatenate([ids, result.ids, random_ids(generator, 3)]) for ids, result in pairs]
    return requests, results, contexts


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_twenty_turns_read_each_token_once(loop, kind, device):
    policy = make_policy(make_model(kind).to(device))
    engine, _ = checked_engine(loop, policy)
    requests, results, contexts = converse(loop, engine, turns=20)
    assert largest_gap(policy.model, requests, results) < 1e-4
    assert 0.85 < engine.take_metrics()["rollout/tokens_computed"] / sum(map(len, contexts)) < 1


@pytest.mark.parametrize("kind", tiny.HYBRIDS)
def test_a_hybrids_turn_reads_only_the_last_turn_again(loop, kind):
    policy = make_policy(make_model(kind))
    engine, _ = checked_engine(loop, policy)
    requests, results, _ = converse(loop, engine, turns=4)
    assert largest_gap(policy.model, requests, results) < 1e-4
    prompts = 12 + (1 + 9 + 4 + 4)
    written = sum(len(result.ids) - 1 for result in results)
    read_again = sum(len(result.ids) + 3 for result in results[:-8])
    assert engine.take_metrics()["rollout/tokens_computed"] <= prompts + written + read_again


def test_a_hybrids_later_prompts_start_from_the_state_after_the_lead(loop):
    policy = make_policy(make_model("qwen3_5_text"))
    engine, _ = checked_engine(loop, policy)
    requests = make_requests(SamplingParams(1), lead=200)
    loop.run(generate_all(engine, requests[:8]))
    assert engine.take_metrics()["rollout/tokens_computed"] == 200 + 1 + 9
    assert largest_gap(policy.model, requests[8:], loop.run(generate_all(engine, requests[8:]))) < 1e-4
    assert engine.take_metrics()["rollout/tokens_computed"] == 4 + 4


def test_layers_that_share_keys_cache_them_once():
    """Of four layers, one makes keys and values of 8 numbers for two heads, and one of 16."""
    policy = make_policy(make_model("gemma4_text"))
    waiting = deque(RequestState(request, TOKENIZER.decode) for request in make_requests())
    decoder = SharedPrefixDecoder(policy, Kernels(), waiting, 2**24)
    decoder.step()
    assert len(decoder.prefixes.layers) == 2
    assert policy.cache_bytes_per_token == 2 * 2 * (8 + 16) * 4


@pytest.mark.parametrize(
    ("kind", "memory"), [("mistral", 1), ("mistral", 60_000), ("mistral", 200_000), ("lfm2", 1), ("lfm2", 40_000)]
)
def test_conversations_that_outgrow_the_memory_go_on_exactly(loop, kind, memory):
    policy = make_policy(make_model(kind))
    _, _, expected = converse(loop, checked_engine(loop, policy)[0], turns=12)
    requests, results, contexts = converse(loop, checked_engine(loop, policy, memory)[0], turns=12)
    assert [ids.tolist() for ids in contexts] == [ids.tolist() for ids in expected]
    assert largest_gap(policy.model, requests, results) < 1e-4


def fail_passes(policy, is_too_large, error):
    def hook(_, ids, __):
        if is_too_large(ids[0]):
            raise error

    policy.model.get_input_embeddings().register_forward_hook(hook)


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_running_out_of_memory_lowers_the_batch_and_loses_nothing(loop, kind, capsys):
    """From the fourth pass on, so that half-written responses must go on."""
    policy = make_policy(make_model(kind))
    requests = make_requests()
    expected = generate(loop, policy, requests)
    decoding = Decoding(policy, TOKENIZER)
    decoding.advance({0: Request(np.array([1], np.int32), SamplingParams(1), 0)}, 0)  # its checks come first
    passes = count_tokens(policy)
    fail_passes(policy, lambda _: len(passes) > 3 and len(decoding._decoder.running) > 3, torch.OutOfMemoryError())
    results = loop.run(generate_all(LocalEngine(decoding, loop), requests))
    assert [result.ids.tolist() for result in results] == [result.ids.tolist() for result in expected]
    assert "goes on from where it was in smaller batches" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_running_out_of_memory_with_one_response_says_what_to_change(loop, kind):
    policy = make_policy(make_model(kind))
    engine, _ = checked_engine(loop, policy)
    fail_passes(policy, lambda _: True, torch.OutOfMemoryError())
    with pytest.raises(RunError, match=r"one response in its batch.*max_completion_length"):
        loop.run(generate_all(engine, make_requests()))


def test_new_responses_join_as_others_leave_within_the_budget():
    waiting = deque(RequestState(request, TOKENIZER.decode) for request in make_requests())
    decoder = SharedPrefixDecoder(make_policy(make_model()), Kernels(), waiting, 90_000)
    joined_a_running_batch = 0
    decoder.step()
    while decoder.batch:
        lengths = [len(state.ids) for state in decoder.running]
        joined_a_running_batch += 2 in lengths and max(lengths) > 2
        in_batch = sum(buffer.flat.nbytes for layer in decoder.batch._cache.layers for buffer in layer)
        assert in_batch + sum(stored.nbytes for layer in decoder.prefixes.layers for stored in layer) < 90_000
        decoder.step()
    assert joined_a_running_batch > 1
    assert not waiting


def test_late_requests_that_do_not_fit_the_running_batch(loop):
    policy, early = make_policy(make_model()), make_requests(SamplingParams(12))
    late = [*early[:2], Request(np.array([5], np.int32), SamplingParams(30, 0.5), 0), *make_requests(lead=40)[:3]]
    engine = LocalEngine(Decoding(policy, TOKENIZER), loop)

    async def staggered():
        first = asyncio.ensure_future(generate_all(engine, early))
        for _ in range(6):
            await asyncio.wrap_future(loop.submit(int))
        return [*await generate_all(engine, late), *await first]

    assert largest_gap(policy.model, late + early, loop.run(staggered())) < 1e-4


def test_a_batch_made_for_the_first_group_grows_when_more_arrive():
    policy = make_policy(make_model())
    requests = make_requests(SamplingParams(12))
    decoding = Decoding(policy, TOKENIZER)
    finished = decoding.advance(dict(enumerate(requests[:4])), 0)
    finished |= decoding.advance(dict(enumerate(requests[4:], 4)), 0)
    assert len(decoding._decoder.running) == 16
    while decoding:
        finished |= decoding.advance({}, 0)
    assert largest_gap(policy.model, requests, [finished[number] for number in range(16)]) < 1e-4


def test_running_out_of_memory_once_in_a_small_batch_leaves_room_for_large_ones():
    policy = make_policy(make_model())
    requests = make_requests(SamplingParams(12))
    decoding = Decoding(policy, TOKENIZER)
    decoding.advance({0: requests[0]}, 0)
    passes = count_tokens(policy)
    fail_passes(policy, lambda _: len(passes) == 1, torch.OutOfMemoryError())
    while decoding:
        decoding.advance({}, 0)
    decoding.advance(dict(enumerate(requests)), 0)
    assert len(decoding._decoder.running) == 16


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_after_a_large_update_it_samples_the_new_weights_and_not_the_old(loop, tied, lora):
    def build():
        model = make_model(tie_word_embeddings=tied, hidden_size=128)
        return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")) if lora else model

    model, requests = build(), make_requests(lead=300)[:6]
    engine = LocalEngine(Decoding(make_policy(model), TOKENIZER), loop)
    loop.run(generate_all(engine, requests))
    tiny.shake(model, 0.1)
    loop.run(engine.update(7))
    results = loop.run(generate_all(engine, requests))
    assert largest_gap(model, requests, results) < 1e-3
    assert largest_gap(build(), requests, results) > 0.5
    assert {version for result in results for version in result.versions} == {7}


@pytest.mark.parametrize("kind", ["mistral", "mamba", "lfm2"])
def test_an_interrupted_response_continues_from_its_ids(loop, kind):
    policy, request = make_policy(make_model(kind)), make_requests(SamplingParams(20))[0]
    (whole,) = generate(loop, policy, [request])
    engine, passes = checked_engine(loop, policy)[0], []

    def interrupt_at_the_fifth_pass(*_):
        passes.append(1)
        if len(passes) == 5:
            loop.start(engine.update(1))
            loop.start(asyncio.sleep(0)).result()

    policy.model.get_input_embeddings().register_forward_hook(interrupt_at_the_fifth_pass)
    first = loop.run(engine.generate(request))
    rest = loop.run(engine.generate(replace(request, generated=tuple(first.ids.tolist()))))
    assert (first.finish_reason, rest.finish_reason) == ("abort", "length")
    assert 0 < len(first.ids) < 20
    assert [*first.ids, *rest.ids] == whole.ids.tolist()
    assert (set(first.versions), set(rest.versions)) == ({0}, {1})


def test_stopping(loop):
    policy, request = make_policy(make_model()), make_requests(SamplingParams(40, temperature=2.0))[0]
    ids = generate(loop, policy, [request])[0].ids.tolist()

    def stopped(**settings):
        (result,) = generate(loop, policy, [replace(request, sampling=replace(request.sampling, **settings))])
        return result.ids.tolist(), result.finish_reason

    assert ids[5] not in ids[:5]
    assert stopped(stop_token_ids=frozenset([ids[5], ids[9]])) == (ids[:6], "stop")
    assert stopped(stop_token_ids=frozenset([ids[5]]), max_tokens=6) == (ids[:6], "stop")
    assert stopped(max_tokens=6) == (ids[:6], "length")
    start = next(index for index in range(3, 38) if TOKENIZER.decode(ids[index : index + 2]).isascii())
    assert stopped(stop_strings=("never", TOKENIZER.decode(ids[start : start + 2]))) == (ids[: start + 2], "stop")


def test_greedy_and_truncated_sampling_report_untruncated_logprobs(loop):
    policy = make_policy(make_model())
    requests = make_requests(SamplingParams(10, 0.7, top_p=0.5, top_k=3))
    assert largest_gap(policy.model, requests, generate(loop, policy, requests)) < 1e-4
    (greedy,) = generate(loop, policy, [replace(requests[0], sampling=SamplingParams(10, 0.0))])
    assert (
        plain_distributions(policy.model, requests[0].prompt_ids, greedy.ids).argmax(-1).tolist() == greedy.ids.tolist()
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 0, 3]),
        ({"top_k": 99}, [1, 4, 0, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
    ],
)
def test_even_draws_give_the_distribution(settings, weights):
    logits = torch.tensor([0.0, math.log(4), -math.inf, math.log(2), math.log(3)]).repeat(1000, 1)
    tokens, _ = sample(logits, SamplingParams(1, **settings), torch.arange(1000, dtype=torch.float64) / 1000)
    counts = tokens.bincount(minlength=5).numpy()
    assert np.abs(counts - 1000 * np.array(weights) / sum(weights)).max() <= 1.01
    assert not counts[np.array(weights) == 0].any()


@pytest.mark.parametrize("vocabulary", [1024, 5000])
def test_draws_in_a_large_vocabulary_pick_the_tokens_that_a_running_sum_does(vocabulary):
    generator = np.random.default_rng(0)
    weights = generator.random(vocabulary) * (generator.random(vocabulary) < 0.5)
    weights[:300] = weights[520:790] = weights[-3:] = 0
    draws = np.array([0, 1 - 2**-53, *generator.random(500)])
    logits = torch.tensor(weights).log().float().repeat(len(draws), 1)
    tokens, _ = sample(logits, SamplingParams(1), torch.tensor(draws))
    assert tokens.tolist() == np.searchsorted(weights.cumsum(), draws * weights.cumsum()[-1], "right").tolist()


def test_a_failing_model_fails_its_requests(loop):
    with pytest.raises(IndexError):
        generate(loop, make_policy(make_model()), [Request(np.array([1, 9999], np.int32), UNEVEN, 0)])
