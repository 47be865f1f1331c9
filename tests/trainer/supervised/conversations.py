"""Rows and tiny models for the tests of `grpo sft`."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from grpo.trainer.supervised.sft import SFTObjective
from grpo.trainer.supervised.sft_config import SFTConfig
from tests.tiny import make_model, make_tokenizer

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "Which."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="look"):
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content):
    return {"role": "tool", "name": "look", "tool_call_id": "call00000", "content": content}


def real_template(name):
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def save_with_template(folder, template, stops=(), weights=False):
    """A model whose tokenizer has a token for each byte and for each of the template's markers."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    markers = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\uff5c[^\uff5c]+\uff5c>|<\w+_of_\w+>', template)
    tokenizer.add_tokens(sorted({*markers, *stops}), special_tokens=True)
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stops))]
    for part in (model,) if weights else (model.config, model.generation_config):
        part.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read(model, path, **data):
    """The objective, and the examples that it makes of a data set."""
    objective = SFTObjective(SFTConfig(model=model, data={"path": str(path), **data}))
    return objective, list(objective.read(str(path), "train"))


def spans(sample):
    """For each run of trained ids in a sample: all the ids before it, and its own."""
    mask = [False, *sample.loss_mask.tolist(), False]
    edges = [place for place in range(len(mask) - 1) if mask[place] != mask[place + 1]]
    ids = sample.ids.tolist()
    return [(ids[:start], ids[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def turns(example):
    return [span for sample in example.samples for span in spans(sample)]


def trained_texts(objective, example):
    return [objective.model.tokenizer.decode(ids) for _, ids in turns(example)]
