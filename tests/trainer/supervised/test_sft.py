"""`grpo sft` beside TRL's trainer and plain transformers, and what `grpo train` makes of its `final/`."""

import pytest
import torch
import trl
from datasets import Dataset
from pydantic import ValidationError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainerCallback

from grpo import Learner
from grpo.runtime.config import merge
from grpo.trainer.supervised.sft import SFTObjective
from grpo.trainer.supervised.sft_config import SFTConfig
from grpo.trainer.supervised.trainer import SupervisedTrainer
from tests.runs import metrics, rollouts, train
from tests.tiny import END_OF_TURN, EOS, make_model, make_tokenizer, plain_distributions, relative_error
from tests.trainer.supervised.conversations import (
    TOOLS,
    assistant,
    call,
    read,
    real_template,
    result,
    save_with_template,
    turns,
    user,
    write_jsonl,
)

WORDS = [("One?", "Yes."), ("One?", "No, not at all."), ("And what of two?", "So."), ("Three?", "It may well be so.")]
STRINGS = [{"prompt": question, "completion": answer} for question, answer in WORDS]
PAIRS = [
    {"prompt": [user("Ready?"), assistant("Ready."), user(question)], "completion": [assistant(answer)]}
    for question, answer in WORDS
]
CONVERSATIONS = [{"messages": row["prompt"] + row["completion"]} for row in PAIRS]
EPISODES = [
    {
        "messages": [
            user(question),
            assistant("", tool_calls=[call({"x": number})]),
            result("Cat."),
            assistant(answer),
        ],
        "tools": TOOLS,
    }
    for number, (question, answer) in enumerate(WORDS)
]


class Gradients(TrainerCallback):
    """Keeps each update's gradient."""

    def on_train_begin(self, *_, model, optimizer, **__):
        self.seen = []

        def keep(*_):
            self.seen.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))

        getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(keep)


def fine_tune(model, folder, rows, callbacks=(), **settings):
    path = write_jsonl(folder / "rows.jsonl", rows)
    small = {"model": model, "output_dir": folder / "sft", "precision": "fp32", "max_steps": 1, "data": {"path": path}}
    SupervisedTrainer(SFTConfig(**merge(small, settings)), SFTObjective, callbacks).train()
    return folder / "sft"


@pytest.mark.parametrize(
    ("rows", "chat", "assistant_only"),
    [(STRINGS, False, False), (PAIRS, "auto", False), (CONVERSATIONS, "auto", True), (EPISODES, "auto", True)],
    ids=["strings", "prompt and completion", "messages", "tool calls"],
)
def test_the_gradient_equals_trls(rows, chat, assistant_only, tmp_path):
    """Llama's template puts nothing after a turn's stop token. Where one has a newline there, TRL trains that too."""
    template = real_template("llama3_1")
    model = save_with_template(tmp_path / "model", template, ["<|eot_id|>"], weights=True)
    ours = Gradients()
    optim = {"max_grad_norm": 0, "tokens_per_micro_batch": 300}
    run = fine_tune(model, tmp_path, rows, [ours], batch_size=4, optim=optim, data={"chat": chat})

    theirs = Gradients()
    args = trl.SFTConfig(
        output_dir=str(tmp_path / "trl"),
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        assistant_only_loss=assistant_only,
        max_length=None,
        max_grad_norm=0,
        save_strategy="no",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
    )
    loss = trl.SFTTrainer(model, args, train_dataset=Dataset.from_list(rows), callbacks=[theirs]).train().training_loss
    assert relative_error(*ours.seen, *theirs.seen) < 1e-5
    assert metrics(run)[-1]["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("tokens_per_call", [60, 10_000])
def test_held_out_loss_and_entropy_are_means_over_all_tokens(tokens_per_call, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.algorithms.sft._TOKENS_PER_CALL", tokens_per_call)
    objective, examples = read(tiny_model, write_jsonl(tmp_path / "rows.jsonl", CONVERSATIONS))
    found = objective.evaluate(Learner(objective.model, SFTConfig(precision="fp32")), iter(examples))
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    spans = [span for example in examples for span in turns(example)]
    logprobs = torch.cat([plain_distributions(model, context, ids) for context, ids in spans]).detach()
    targets = torch.tensor([token for _, ids in spans for token in ids])
    assert found["loss"] == pytest.approx(torch.nn.functional.nll_loss(logprobs, targets).item(), rel=1e-5)
    assert found["entropy"] == pytest.approx(-(logprobs.exp() * logprobs).sum(-1).mean().item(), rel=1e-5)


THINKING_TEMPLATE = make_tokenizer().chat_template.replace("assistant:", "assistant:{{ '<think>' if think }}")


@pytest.mark.parametrize(
    ("data", "rank", "stop"),
    [
        ({"system_prompt": "Add."}, 0, EOS),
        ({"chat_template": make_tokenizer().chat_template, "system_prompt": "Add."}, 0, END_OF_TURN),
        ({"chat_template": THINKING_TEMPLATE, "chat_template_kwargs": {"think": True}}, 8, END_OF_TURN),
    ],
    ids=["no template", "a given template", "an adapter, and a template that opens think"],
)
def test_grpo_samples_from_final_what_it_was_taught_and_stops_there(data, rank, stop, tmp_path):
    base = tmp_path / "base"
    make_model().save_pretrained(base)
    make_tokenizer(chat=False).save_pretrained(base)
    row = {"prompt": "1+1?", "completion": "2"}
    settings = {"max_steps": 60, "optim": {"learning_rate": 0.02}, "lora": {"rank": rank}}
    final = fine_tune(str(base), tmp_path, [row], data=data, **settings) / "final"
    _, (example,) = read(str(base), tmp_path / "rows.jsonl", **data)
    ((prompt_ids, taught),) = turns(example)
    assert taught[-1] == stop

    data = {name: value for name, value in data.items() if name != "chat_template"}
    rollout = {"max_completion_length": 20, "temperature": 0.05, "prompts_per_step": 1}
    train(str(final), tmp_path / "grpo", rows=[row], max_steps=1, data=data, rollout=rollout)
    sampled = [(one["prompt_ids"], one["completion_ids"], one["finish_reason"]) for one in rollouts(tmp_path / "grpo")]
    assert sampled == 4 * [(prompt_ids, taught, "stop")]
    assert AutoTokenizer.from_pretrained(final).eos_token_id == stop
    assert stop in torch.tensor(GenerationConfig.from_pretrained(final).eos_token_id).reshape(-1)


def test_the_default_rates_are_for_fine_tuning_and_a_step_is_one_update():
    assert [SFTConfig().optim.peak_rate(is_adapter) for is_adapter in (False, True)] == [2e-5, 1e-4]
    for name in ("num_iterations", "num_mini_batches"):
        with pytest.raises(ValidationError, match="one update"):
            SFTConfig(optim={name: 2})
