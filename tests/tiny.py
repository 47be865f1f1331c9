"""Small real models with random weights, and the plain transformers reference that they are checked against."""

from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from grpo.models.hardware import DTYPES
from grpo.models.parity import choose_path
from grpo.models.policy import Policy
from grpo.models.precision import cast_model
from grpo.records import TokenSequence, Trajectory

VOCABULARY = 260
BOS, EOS, PAD, END_OF_TURN = 256, 257, 258, 259
WINDOW = 8
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}

FAST = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "tie_word_embeddings": True, **SLIDING},
    "qwen3": {"use_sliding_window": True, **SLIDING},
    "mistral": {"sliding_window": WINDOW},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 6, **SLIDING},
    "gemma3_text": {"query_pre_attn_scalar": 6, **SLIDING},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # and dropout of 0.1 by default
    "granite": {"logits_scaling": 8.0, "attention_multiplier": 0.3, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GATED_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
# Hybrids and mixtures of experts, and attention with sinks, shared keys or a latent cache. All are on the fast path.
RECENT = {
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": {"num_experts": 4, "shared_expert_intermediate_size": 16, **GATED_DELTA, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "norm_topk_prob": True, **EXPERTS},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "granitemoehybrid": {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_n_groups": 2,
        "mamba_d_state": 6,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 16,
        "logits_scaling": 2.0,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * SLIDING["layer_types"],
        "sliding_window": WINDOW,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 3.0,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        **EXPERTS,
    },
}
# Sparse attention. With many heads, few of an indexer's scores are tied at zero.
SPARSE = {
    "deepseek_v32": {**RECENT["deepseek_v3"], "index_topk": 12, "index_n_heads": 24, "index_head_dim": 8},
    "qwen4_exp_text": {
        **RECENT["qwen3_5_moe_text"],
        "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
        "ple_embed_dim": 32,
        "ngram_vocab_size_base": 101,
    },
}
HYBRIDS = ["qwen3_5_text", "lfm2", "granitemoehybrid"]
PLAIN = {
    "bloom": {},
    "mamba": {"state_size": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
}


def make_tokenizer(chat=True):
    """One token per byte. It adds BOS, and so does its template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<pad>", "<end>"])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    template = (
        "<s>{% for turn in messages %}{{ turn.role }}:{{ turn.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template if chat else None, **specials)


def make_model(kind="llama", seed=0, **overrides):
    """Weights are large, so that a wrong mask or a lost soft-cap moves log-probs far more than rounding does."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": PAD,
        **{**FAST, **RECENT, **SPARSE, **PLAIN}.get(kind, {}),
        **overrides,
    }
    if kind in ("gpt2", "bloom", "gpt_neo"):
        del settings["num_key_value_heads"], settings["head_dim"]
    torch.manual_seed(seed)
    eager = {"attn_implementation": "eager"}  # the only one that applies Gemma 2's soft-cap
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), **eager).eval()
    shake(model, 0.2)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a hybrid's state would otherwise forget a token at once
            weight.data.uniform_(-5, -1)
    return model


def shake(model, size):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=size)
    return model


def make_policy(model, precision="fp32"):
    if precision != "fp32":
        cast_model(model, DTYPES[precision])
    policy = Policy(model, precision)
    choose_path(policy, longest_sequence=200)
    return policy


def random_ids(generator, length):
    return generator.integers(VOCABULARY, size=length, dtype=np.int32)


def make_sequence(prompt_ids, ids, loss_mask=None, logprobs=None):
    ids = np.asarray(ids, np.int32)
    return TokenSequence(
        prompt_ids=np.asarray(prompt_ids, np.int32),
        ids=ids,
        logprobs=np.zeros(len(ids), np.float32) if logprobs is None else np.asarray(logprobs, np.float32),
        versions=np.zeros(len(ids), np.int32),
        loss_mask=np.ones(len(ids), bool) if loss_mask is None else np.asarray(loss_mask, bool),
    )


def make_sample(prompt_ids, ids, loss_mask=None):
    return make_sequence(prompt_ids, ids, loss_mask).to_sample()


def make_trajectory(prompt_ids, ids, loss_mask=None, logprobs=None, **fields):
    sequence = make_sequence(prompt_ids, ids, loss_mask, logprobs)
    return Trajectory(**{"prompt": "", "sequences": (sequence,), "finish_reason": "length", **fields})


def response_to(task, ids=(2,), **fields):
    """A trajectory with the task's prompt and images."""
    sequence = replace(make_sequence([1], ids), images=task.images)
    return Trajectory(task.prompt, (sequence,), "length", string_prompt=task.string_prompt, **fields)


def as_samples(sequences):
    return [sequence.to_sample() for sequence in sequences]


def plain_distributions(model, prompt_ids, ids, temperature=1.0):
    """[len(ids), vocabulary] log-probs from the model's own forward pass over one unpadded sequence."""
    sequence = torch.tensor([[*map(int, prompt_ids), *map(int, ids)]], device=model.device)
    logits = model(input_ids=sequence).logits[0, len(prompt_ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def plain_logprobs(model, prompt_ids, ids, temperature=1.0):
    """On the host, wherever the model is."""
    distributions = plain_distributions(model, prompt_ids, ids, temperature)
    return distributions[range(len(ids)), [int(token) for token in ids]].cpu()


def take_gradient(model):
    """As one vector, leaving the model without."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in trained])
    model.zero_grad()
    return gradient


def relative_error(found, expected):
    return ((found.cpu() - expected.cpu()).norm() / expected.norm().cpu()).item()


def save_classifier(folder, kind="llama", labels=("score",), tokenizer=None, **overrides):
    """Returns the model and the tokenizer as plain transformers loads them. Decoders get the chat template."""
    settings = {
        "vocab_size": VOCABULARY + 1,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "id2label": dict(enumerate(labels)),
        **({"intermediate_size": 48} if kind != "gpt2" else {}),
        **overrides,
    }
    torch.manual_seed(0)
    shake(AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **settings)), 0.2).save_pretrained(
        folder
    )
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def make_pair_tokenizer(types=True):
    """As an encoder's: no template, a separator after each text, and padding on the left, which must not matter."""
    core = make_tokenizer().backend_tokenizer
    specials = [("<s>", BOS), ("</s>", EOS)]
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", specials)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * types]
    options = {"sep_token": "</s>", "pad_token": "<pad>", "padding_side": "left", "model_input_names": names}
    return PreTrainedTokenizerFast(tokenizer_object=core, **options)


@torch.no_grad()
def plain_logits(model, tokenizer, *texts, **options):
    """Of one text or pair, scored alone."""
    return model(**tokenizer(*texts, return_tensors="pt", **options)).logits[0]


def plain_chat_score(model, tokenizer, messages):
    with torch.no_grad():
        return model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits.item()
