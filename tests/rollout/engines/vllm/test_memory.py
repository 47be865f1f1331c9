"""The memory plan for Qwen2.5's real shapes, on `meta` tensors, against arithmetic that is written out here."""

from functools import cache
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig

from grpo.learner.config import OptimConfig
from grpo.learner.occupancy import estimate_learner
from grpo.learner.placement import Placement
from grpo.models.hardware import Card
from grpo.models.sizes import read_sizes
from grpo.models.source import ModelSource
from grpo.rollout.engines.vllm.memory import Serving, plan_shared_gpu
from grpo.rollout.engines.vllm.plan import Demand
from grpo.rollout.engines.vllm.unsuited import Unsuited
from grpo.runtime.errors import UserError
from tests import tiny
from tests.servers import make_plan

GIB = 2**30
LONGEST = 1024
SEQUENCES = 64
RANK = 16
HEAD = 128
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


class Shape(NamedTuple):
    vocabulary: int
    hidden: int
    inner: int
    layers: int
    kv_heads: int
    is_tied: bool
    published: float  # parameters, in billions


QWEN = {
    "1.5B": Shape(151_936, 1536, 8960, 28, 2, True, 1.54),
    "7B": Shape(152_064, 3584, 18_944, 28, 4, False, 7.61),
    "32B": Shape(152_064, 5120, 27_648, 64, 8, False, 32.76),
}
# What moves off a card of 16, 24, 40 and 80 GiB, with activation checkpointing. None: vLLM does not fit.
OUTCOMES = {
    ("1.5B", "full"): [None, None, "nothing", "nothing"],
    ("1.5B", "lora"): ["nothing", "nothing", "nothing", "nothing"],
    ("1.5B", "qlora"): ["nothing", "nothing", "nothing", "nothing"],
    ("7B", "full"): [None, None, None, None],
    ("7B", "lora"): [None, "layers", "nothing", "nothing"],
    ("7B", "qlora"): [None, "layers", "nothing", "nothing"],
    ("32B", "full"): [None, None, None, None],
    ("32B", "lora"): [None, None, None, "layers"],
    ("32B", "qlora"): [None, None, None, "layers"],
}
CARDS = (16, 24, 40, 80)


def source_of(size, kind="full"):
    shape = QWEN[size]
    config = AutoConfig.for_model(
        "qwen2",
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.hidden // HEAD,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.is_tied,
    )
    return ModelSource(size, size, config, None, None, shape.vocabulary, quantization=NF4 if kind == "qlora" else {})


def adapter_of(kind):
    return None if kind == "full" else LoraConfig(r=RANK, target_modules="all-linear")


@cache
def learner_of(size, kind, placement=Placement(), has_reference=False, others=0, **optim):  # noqa: B008
    optim = OptimConfig(**{"activation_checkpointing": True} | optim)
    source = source_of(size, kind)
    return estimate_learner(source, adapter_of(kind), "bf16", optim, placement, LONGEST, has_reference, others)


def card_of(gib, host=256):
    """The trainer's CUDA context has taken half a GiB."""
    return Card(total=gib * GIB, usable=gib * GIB - GIB // 2, host=host * GIB)


def plan_of(learner, card, kind, **serving):
    return plan_shared_gpu(
        Serving(learner.sizes, SEQUENCES, LONGEST, takes_adapter=kind != "full", **serving), learner, card
    )


class Arithmetic:
    """Bytes in bf16, from the shapes alone."""

    def __init__(self, size, kind, gib=80):
        vocabulary, hidden, inner, layers, kv_heads, is_tied, _ = QWEN[size]
        keys = kv_heads * HEAD
        matrices = 2 * hidden * hidden + 2 * hidden * keys + 3 * hidden * inner
        vectors = hidden + 2 * keys + 2 * hidden  # three biases and two norms
        ends = vocabulary * hidden * (1 if is_tied else 2) + hidden
        lora = 0 if kind == "full" else RANK * (2 * 2 * hidden + 2 * (hidden + keys) + 3 * (hidden + inner))
        self.parameters = layers * (matrices + vectors) + ends
        self.trained = layers * lora or self.parameters

        self.layer = matrices * (0.5 + 1 / 64 if kind == "qlora" else 2) + 2 * (vectors + lora)
        self.ends = 2 * ends
        self.weights = layers * self.layer + self.ends
        self.state = (4 + 4 + 4) * self.trained
        self.gradient = 4 * self.trained + 6 * (RANK * inner if lora else vocabulary * hidden)
        self.kept_by_a_layer = 2 * (9 * hidden + 3 * inner)
        self.logits = 3 * 2 * LONGEST * vocabulary
        self.activations = LONGEST * (2 * self.kept_by_a_layer + 4 * hidden * layers) + self.logits
        self.peak = self.weights + self.state + self.gradient + self.activations

        self.server_weights = 2 * (self.parameters + layers * lora)
        batch = 8192 if gib == 80 else 2048
        self.working = GIB + batch * 2 * (4 * hidden + 3 * inner) + SEQUENCES * vocabulary * 6 * 4
        self.sequence = LONGEST * layers * 2 * keys * 2


@pytest.mark.parametrize(("size", "kind"), OUTCOMES)
def test_the_learner(size, kind):
    expected = Arithmetic(size, kind)
    assert expected.parameters / 1e9 == pytest.approx(QWEN[size].published, abs=0.01)
    learner = learner_of(size, kind)
    found = (learner.weights, learner.state, learner.gradient, learner.activations)
    assert found == (expected.weights, expected.state, expected.gradient, expected.activations)


@pytest.mark.parametrize("gib", CARDS)
@pytest.mark.parametrize(("size", "kind"), OUTCOMES)
def test_the_plan(size, kind, gib):
    move = OUTCOMES[size, kind][CARDS.index(gib)]
    sizes = Arithmetic(size, kind, gib)
    usable = (gib - 0.5) * GIB
    left = {"nothing": sizes.weights + sizes.state, "state": sizes.weights, "layers": sizes.ends + sizes.layer}
    # Beside the server's context, and the margin.
    caches = {one: usable - held - 1.5 * GIB - sizes.server_weights - sizes.working for one, held in left.items()}
    can_train = sizes.peak + 1.5 * GIB + GIB <= usable  # beside a sleeping server, and the margin

    if move is None:
        assert not can_train or caches["layers"] < 2 * sizes.sequence
        with pytest.raises(Unsuited, match="can be made free" if can_train else "training beside a sleeping server"):
            plan_of(learner_of(size, kind), card_of(gib), kind)
        return
    assert can_train
    assert move == next((one for one, room in caches.items() if room >= SEQUENCES / 2 * sizes.sequence), "layers")
    plan = plan_of(learner_of(size, kind), card_of(gib), kind)
    cache = min(caches[move], SEQUENCES * sizes.sequence + GIB)
    assert (plan.move, plan.cache, plan.max_sequences) == (move, cache, SEQUENCES)
    assert 0 <= (sizes.server_weights + sizes.working + cache) / (gib * GIB) - plan.share < 0.001


def test_only_the_optimizers_state_moves_where_that_is_enough():
    learner = learner_of("1.5B", "full")
    serving = Serving(learner.sizes, sequences=256, longest=4096)  # half of them take 14 GiB
    plan = plan_shared_gpu(serving, learner, card_of(40))
    assert (plan.move, learner.moved(plan.move)) == ("state", Arithmetic("1.5B", "full").state)


def test_settings_change_the_learners_estimate():
    full = Arithmetic("1.5B", "full")
    assert learner_of("1.5B", "full", optimizer="adamw_8bit").state == (4 + 2) * full.trained
    assert learner_of("1.5B", "full", has_reference=True).state == (12 + 2) * full.trained
    kept = learner_of("1.5B", "full", activation_checkpointing=False).activations
    assert kept == LONGEST * 28 * full.kept_by_a_layer + full.logits


def test_a_sharded_learner_holds_its_share_and_cannot_move():
    full = Arithmetic("7B", "full")
    learner = learner_of("7B", "full", Placement(weights=1 / 8, gradient=1 / 8, state=1 / 8, can_move=False))
    two_embedding_tables = 2 * 2 * 152_064 * 3584
    assert (learner.weights, learner.state) == (full.weights / 8 + two_embedding_tables, full.state / 8)
    assert learner.gradient == 4 * full.trained / 8 + (6 + 2 * 4) * 152_064 * 3584
    assert plan_of(learner, card_of(40), "full").move == "nothing"
    with pytest.raises(Unsuited, match="a sharded learner cannot move"):
        plan_of(learner, card_of(32), "full")


def test_a_teacher_takes_the_room_of_the_cache():
    teacher = read_sizes(source_of("7B"), None, "bf16").policy_bytes
    assert teacher == Arithmetic("7B", "full").weights
    assert plan_of(learner_of("1.5B", "lora", others=teacher), card_of(24), "lora").move == "layers"


def test_what_moves_must_fit_the_host():
    """The sleeping server's 14.3 GiB, its process's 4, and the learner's 12.7."""
    assert plan_of(learner_of("7B", "lora"), card_of(24, host=32), "lora").move == "layers"
    with pytest.raises(Unsuited, match=r"needs 30.9 GiB of host memory, and 30.0 are free"):
        plan_of(learner_of("7B", "lora"), card_of(24, host=30), "lora")


def test_a_share_that_the_user_sets_decides_the_move():
    learner = learner_of("7B", "lora")
    plans = [plan_of(learner, card_of(40), "lora", share=share) for share in (0.5, 0.8)]
    assert [(plan.share, plan.move) for plan in plans] == [(0.5, "nothing"), (0.8, "layers")]
    with pytest.raises(Unsuited, match=r"gives it 12\.0"):
        plan_of(learner, card_of(40), "lora", share=0.3)


@pytest.mark.parametrize("kind", [*tiny.HYBRIDS, "llama"])
def test_the_cache_and_the_states_are_those_that_a_real_pass_finds(kind):
    model = tiny.make_model(kind)
    survey = tiny.make_policy(model).survey
    sizes = read_sizes(ModelSource(model, "", model.config, None, None, tiny.VOCABULARY), None, "fp32")
    assert (sizes.cache_bytes_per_token, sizes.state_bytes) == (4 * survey.cached_per_token, survey.state_bytes)


def test_a_hybrid_runs_no_more_sequences_than_it_has_states_for():
    config = AutoConfig.for_model("qwen3_5_text")  # 9B, with 24 gated-delta layers
    source = ModelSource("9B", "9B", config, None, None, config.vocab_size)
    optim = OptimConfig(activation_checkpointing=True)
    learner = estimate_learner(source, adapter_of("lora"), "bf16", optim, Placement(), LONGEST)
    plan = plan_shared_gpu(Serving(learner.sizes, 256, LONGEST, takes_adapter=True), learner, card_of(32))
    state = 24 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    assert 1 < plan.max_sequences == plan.cache // (2 * state) < 256


@pytest.fixture
def on_a_card(monkeypatch):
    """Plans 7B with LoRA on one GPU of so many GiB."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    learner = learner_of("7B", "lora")

    def plan(gib, **rollout):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr("grpo.rollout.engines.vllm.plan.shared_card", lambda *_, **__: card_of(gib))
            demand = Demand(lambda: learner, other_requests=SEQUENCES)
            return make_plan(source_of("7B"), adapter_of("lora"), "cuda:0", "bf16", demand, **rollout)

    return plan


def test_the_server_gets_its_share_from_the_plan(on_a_card, capsys):
    plan = on_a_card(24, engine="auto")
    assert "layers and optimizer state (12.7 GiB) wait in host memory" in capsys.readouterr().out
    assert (plan.gpu_share, plan.room.move) == (0.813, "layers")  # 23.5 - 2.5 of the learner's - 1.5, of 24
    assert (
        "Generating: 22.5 GiB (learner 2.5, server's weights 14.3, working memory 2.0, cache 3.8)"
        in plan.memory.table()
    )


def test_where_nothing_fits_auto_takes_the_local_engine_and_vllm_is_refused(on_a_card, capsys):
    assert on_a_card(16, engine="auto") is None
    assert "Using the local engine, not vLLM: training beside a sleeping server takes" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"the GPU has 15\.5 free.*To try it anyway"):
        on_a_card(16)
    forced = on_a_card(16, vllm={"gpu_memory_utilization": 0.5})
    assert (forced.gpu_share, forced.room.move) == (0.5, "layers")


def test_a_share_in_the_extra_arguments_is_planned_for(on_a_card):
    assert on_a_card(40).room.move == "nothing"
    assert on_a_card(40, vllm={"extra_args": ["--gpu-memory-utilization=0.8"]}).room.move == "layers"
