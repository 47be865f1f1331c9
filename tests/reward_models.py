"""Preference data, and the plain transformers reference for a reward model's scores and gradient."""

import json

import peft
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo import Learner
from grpo.trainer.supervised.reward import RewardObjective
from grpo.trainer.supervised.reward_config import RewardTrainingConfig
from tests import tiny

QUESTION = "Which of these two numbers is the larger one? "
PAIRS = [
    {"prompt": QUESTION + "3 or 4", "chosen": "4", "rejected": "It is 3, I think."},
    {"prompt": QUESTION + "10 or 2", "chosen": "It is 10.", "rejected": "It is 2."},
    {"prompt": "Hello", "chosen": "Hello to you too", "rejected": "Go"},
    {"prompt": QUESTION + "3 or 4", "chosen": "Four is larger.", "rejected": "Four is larger. Or not."},
    {"prompt": "Why?", "chosen": "Because.", "rejected": "Why not?"},
]
SCORED = [
    {"prompt": QUESTION, "responses": ["a", "bb", "ccc", "dddd"], "scores": [2, 0.5, 2, 1]},
    {"prompt": "Hello", "responses": ["Hi there", "No"], "scores": [0, 1]},
    {"prompt": "Why?", "responses": ["So", "Since", "As it is"], "scores": [3, 1, 2]},
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def save_language_model(folder, kind="llama", tokenizer=None, **overrides):
    tiny.make_model(kind, **overrides).save_pretrained(folder)
    (tokenizer or tiny.make_tokenizer()).save_pretrained(folder)
    return str(folder)


def start(model, path, **settings):
    """An objective, its learner, and the examples of a file."""
    config = RewardTrainingConfig(**{"model": str(model), "precision": "fp32", **settings})
    objective = RewardObjective(config)
    return objective, Learner(objective.model, config, max_length=200), list(objective.read(str(path), "train"))


def load_plainly(folder, **options):
    """A saved reward model and its tokenizer, by transformers or PEFT alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if not (folder / "adapter_config.json").exists():
        return AutoModelForSequenceClassification.from_pretrained(folder, **options), tokenizer
    base_name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    base = AutoModelForSequenceClassification.from_pretrained(base_name, num_labels=1, **options)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval(), tokenizer


def responses_of(row):
    """A row's responses, and the true score of each."""
    return (row["responses"], row["scores"]) if "scores" in row else ([row["chosen"], row["rejected"]], [1, 0])


def chat(prompt, response):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def plain_score(model, tokenizer, prompt, response):
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(chat(prompt, response), return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(*([prompt, response] if tokenizer.sep_token else [prompt + response]), return_tensors="pt")
    return model(**inputs).logits[0, 0]


@torch.no_grad()
def plain_scores(model, tokenizer, rows):
    texts = [(row["prompt"], response) for row in rows for response in responses_of(row)[0]]
    return torch.stack([plain_score(model, tokenizer, *text) for text in texts])


def plain_loss(model, tokenizer, rows):
    """The mean over the rows of the mean over each one's pairs."""
    means = []
    for row in rows:
        responses, truth = responses_of(row)
        ranked = list(zip(truth, [plain_score(model, tokenizer, row["prompt"], one) for one in responses], strict=True))
        gaps = [better - worse for high, better in ranked for low, worse in ranked if high > low]
        means.append(-torch.stack(gaps).sigmoid().log().mean())
    return torch.stack(means).mean()


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_same_gradients(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    names = [name for name in expected if expected[name] is not None]
    vectors = [torch.cat([side[name].flatten() for name in names]) for side in (found, expected)]
    assert tiny.relative_error(*vectors) < tolerance
