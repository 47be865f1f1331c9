"""A model whose tensors stay in their files, against the one that transformers and PEFT load whole."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from grpo.models import deferred
from grpo.models.classifier_source import inspect_any_model
from grpo.models.config import LoadingConfig
from grpo.models.deferred import DeferredTensor, copy_span, deferring_reads, read_onto
from grpo.models.loading import load_model
from tests import tiny
from tests.tiny_vision import save_vlm

ADAPTERS = {
    "LoRA": {},
    "DoRA": {"use_dora": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "a head that is trained whole": {"modules_to_save": ["lm_head"]},
}


def save(folder, kind="llama", new_tokens=(), dtype=torch.float32, **overrides):
    tiny.make_model(kind, **overrides).to(dtype).save_pretrained(folder, max_shard_size="40KB")
    tiny.make_tokenizer().save_pretrained(folder)
    return inspect_any_model(str(folder), None, LoadingConfig(added_tokens=new_tokens))


def load_both_ways(source, adapter=None, precision="fp32"):
    """Checks that they are the same model, and returns the names of the matrices that were read while it loaded."""
    torch.manual_seed(0)
    whole = load_model(source, adapter, precision)
    next_draw = torch.rand(1)
    torch.manual_seed(0)
    model = load_model(source, adapter, precision, defers=True)
    assert torch.rand(1) == next_draw
    read = [name for name, weight in model.named_parameters() if weight.ndim > 1 and not is_unread(weight)]

    expected = dict(whole.named_parameters())
    assert [name for name, _ in model.named_parameters()] == list(expected)  # so the same ones are tied
    for name, weight in model.named_parameters():
        assert (weight.shape, weight.requires_grad) == (expected[name].shape, expected[name].requires_grad)
        start = weight.numel() // 3 + 1
        part = torch.empty(weight.numel() // 3, dtype=weight.dtype)
        copy_span(part, weight, start)
        torch.testing.assert_close(part, expected[name].flatten()[start:][: len(part)], rtol=0, atol=0)
    read_onto(model, torch.device("cpu"))
    assert {type(tensor) for tensor in (*model.parameters(), *model.buffers())} <= {torch.nn.Parameter, torch.Tensor}
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(whole.named_buffers()), rtol=0, atol=0)
    return read


def is_unread(weight):
    return isinstance(weight, DeferredTensor) and weight.storage_cell.value is None


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(deferred, "_BLOCK_ELEMENTS", 1000)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mamba", *tiny.RECENT, *tiny.SPARSE])
def test_no_matrix_is_read_and_each_is_what_transformers_loads(kind, tmp_path):
    assert load_both_ways(save(tmp_path, kind, dtype=torch.bfloat16)) == []


def test_so_too_with_a_vision_tower_and_for_its_text_model_alone(tmp_path):
    source = inspect_any_model(str(save_vlm(tmp_path, "qwen3_5")), None, LoadingConfig())
    assert load_both_ways(source) == load_both_ways(source.text_model()) == []


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_new_adapter_starts_as_in_one_process(name, tmp_path):
    adapter = LoraConfig(r=2, target_modules=["q_proj"], **ADAPTERS[name])
    read = load_both_ways(save(tmp_path), adapter, "bf16")
    rewritten = [f"base_model.model.model.layers.{layer}.self_attn.q_proj.base_layer.weight" for layer in (0, 1)]
    assert [one for one in read if ".lora_" not in one] == rewritten * (name == "PiSSA")


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2, target_modules=["q_proj"])], ids=["all weights", "LoRA"])
def test_new_tokens_have_only_the_embeddings_and_the_head_read(adapter, is_tied, tmp_path):
    read = load_both_ways(save(tmp_path, new_tokens=["<a>", "<b>"], tie_word_embeddings=is_tied), adapter)
    assert read
    assert all("embed_tokens" in name or "lm_head" in name or ".lora_" in name for name in read)


def test_a_saved_adapter_writes_to_its_copy_of_the_head_and_not_to_the_base(tmp_path):
    base = load_model(save(tmp_path / "base"), None, "fp32")
    adapter = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tiny.shake(get_peft_model(base, adapter), 0.1).save_pretrained(tmp_path / "adapter")
    read = load_both_ways(inspect_any_model(str(tmp_path / "adapter"), None, LoadingConfig()))
    assert [name for name in read if ".lora_" not in name] == [
        "base_model.model.lm_head.modules_to_save.default.weight"
    ]


@pytest.mark.parametrize("difference", [0, 1])
def test_a_tied_head_that_is_in_the_file_stays_tied_only_if_it_is_the_same(difference, tmp_path):
    tiny.make_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors", backend="pread")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += difference
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert load_both_ways(inspect_any_model(str(tmp_path), None, LoadingConfig())) == []


def test_a_span_of_fused_experts_reads_only_its_experts(tmp_path, monkeypatch):
    model = load_model(save(tmp_path, "qwen3_moe"), None, "fp32", defers=True)
    weight = model.model.layers[0].mlp.experts.gate_up_proj
    sizes = []
    read_rows = deferred._Read.rows

    def counted(*arguments):
        rows = read_rows(*arguments)
        sizes.append(rows.numel())
        return rows

    monkeypatch.setattr(deferred._Read, "rows", counted)
    copy_span(torch.empty(weight.numel() // 2), weight, start=weight.numel() // 2)
    assert sum(sizes) == weight.numel() // 2


def test_a_write_reaches_views_and_not_earlier_copies(tmp_path):
    weight = load_model(save(tmp_path), None, "fp32", defers=True).lm_head.weight
    before = tiny.make_model().lm_head.weight.detach()
    earlier, view = copy.deepcopy(weight), weight.detach().T
    weight.data[1].zero_()
    assert torch.equal(earlier, before)
    assert torch.equal(view, before.index_fill(0, torch.tensor(1), 0).T)


def test_a_plain_tensor_that_is_given_deferred_data_gets_the_values(tmp_path):
    weight = load_model(save(tmp_path), None, "fp32", defers=True).lm_head.weight
    plain = torch.empty(0)
    with deferring_reads():
        plain.data = weight.data
    assert torch.equal(plain, tiny.make_model().lm_head.weight)


def test_a_model_that_another_thread_loads_meanwhile_is_whole(tmp_path):
    source = save(tmp_path)
    with deferring_reads(), ThreadPoolExecutor(1) as pool:
        model = pool.submit(load_model, source, None, "fp32").result()
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
