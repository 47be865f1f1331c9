import os

import pytest
import torch
from transformers import CONFIG_MAPPING

from grpo.cli import main
from grpo.coverage.shrinking import tiny_config
from grpo.coverage.sweep import TOLERANCE, check_type, sweep
from grpo.learner import loading
from grpo.models.policy import Policy
from grpo.rollout.engines.local.decoding import Decoding


@pytest.fixture(autouse=True)
def process_as_it_was(monkeypatch):
    """The command sets variables and the learner its threads, which must not outlast the test."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def after_the_start_up_check(monkeypatch, inject):
    """Injects a fault that `choose_path` cannot have seen."""
    choose_path = loading.choose_path

    def choose_and_inject(policy, longest_sequence):
        reason = choose_path(policy, longest_sequence)
        inject(policy)
        return reason

    monkeypatch.setattr(loading, "choose_path", choose_and_inject)


def test_the_command_prints_each_type_and_writes_the_page(tmp_path, capsys):
    page = tmp_path / "coverage.md"
    assert main(["coverage", "mistral", "bloom", "musicgen", "--output", str(page)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "mistral fast log-probs" in printed
    assert "bloom plain log-probs" in printed
    assert "musicgen not buildable" in printed
    assert "Of the 2 that build, 50% are fast." in printed
    rows = [line for line in page.read_text().splitlines() if "`mistral`" in line or "`bloom`" in line]
    assert [row.split(" | ")[0] for row in rows] == ["| fast", "| plain"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["lama"], "Did you mean llama?"), (["t5"], "not a causal-LM type"), (["--output", "no/such.md"], "a folder")],
)
def test_a_mistake_is_named(arguments, message, capsys):
    assert main(["coverage", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["qwen3_next", "gpt_oss", "deepseek_v32", "lfm3", "hy_v4"])
def test_a_tiny_config_keeps_every_kind_of_layer(model_type):
    default = CONFIG_MAPPING[model_type]()
    tiny = tiny_config(model_type)
    assert tiny.num_hidden_layers <= 4
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        assert set(getattr(tiny, name, ())) == set(getattr(default, name, ()))


def test_a_window_that_is_one_token_short_is_wrong(monkeypatch, capsys):
    def shorten_window(policy):
        policy.text_config.sliding_window -= 1

    after_the_start_up_check(monkeypatch, shorten_window)
    assert main(["coverage", "mistral"]) == 1
    assert "wrong or failed: mistral" in capsys.readouterr().err
    assert min(check_type("mistral").errors) > TOLERANCE


def test_a_lost_gradient_is_wrong(monkeypatch):
    def detach_keys(policy):
        policy.model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, __, keys: keys.detach())

    after_the_start_up_check(monkeypatch, detach_keys)
    result = check_type("llama")
    assert result.verdict == "wrong"
    assert result.errors.logprobs < TOLERANCE < result.errors.gradient


def test_a_cache_from_other_weights_is_wrong(monkeypatch):
    advance = Decoding.advance

    def advance_with_other_weights_once(decoding, arrived, version):
        weight = decoding.policy.model.get_input_embeddings().weight
        sign = -1 if decoding.tokens_computed == 0 else 1
        weight.mul_(sign)
        finished = advance(decoding, arrived, version)
        weight.mul_(sign)
        return finished

    monkeypatch.setattr(Decoding, "advance", advance_with_other_weights_once)
    result = check_type("llama")
    assert result.verdict == "wrong"
    assert result.errors.gradient < TOLERANCE < result.errors.sampled_logprobs


def test_a_result_that_is_not_a_number_is_wrong(monkeypatch):
    def spoil_gradient(policy):
        policy.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)

    after_the_start_up_check(monkeypatch, spoil_gradient)
    assert check_type("llama").verdict == "wrong"


def test_a_fault_in_bf16_alone_is_wrong(monkeypatch):
    def blur_bf16(policy):
        if policy.compute_dtype == torch.bfloat16:
            policy.model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * 1.2)

    after_the_start_up_check(monkeypatch, blur_bf16)
    result = check_type("llama")
    assert result.verdict == "wrong"
    assert result.cause.startswith("in bf16")


def test_an_exception_is_a_failure_and_the_sweep_goes_on(monkeypatch):
    after_the_start_up_check(monkeypatch, lambda _: monkeypatch.setattr(Policy, "forward", lambda *_, **__: 1 / 0))
    results = sweep(["llama", "musicgen"])
    assert [result.verdict for result in results] == ["failed", "not buildable"]
    assert "ZeroDivisionError" in results[0].cause


def test_a_model_that_reads_ahead_is_wrong_unless_it_is_refused(monkeypatch):
    monkeypatch.setattr(loading, "choose_path", lambda *_: "it was not checked")
    result = check_type("cpmant")
    assert result.verdict == "wrong"
    assert "reads later tokens" in result.cause


@pytest.mark.parametrize("model_type", ["bart", "roberta", "roc_bert", "falcon_h1", "mamba2", "mllama"])
def test_models_with_their_own_positions_or_head_are_fast(model_type):
    assert check_type(model_type).verdict == "fast"


@pytest.mark.parametrize("model_type", ["cpmant", "prophetnet", "reformer", "xlstm"])
def test_models_that_cannot_be_policies_are_refused(model_type):
    assert check_type(model_type).verdict == "refused"


@pytest.mark.slow
def test_no_type_is_wrong_or_fails_and_most_are_fast():
    results = sweep()
    assert [result for result in results if result.is_fault] == []
    built = [result for result in results if result.verdict != "not buildable"]
    assert len(built) >= 0.95 * len(results)
    assert sum(result.verdict == "fast" for result in built) >= 0.8 * len(built)
