"""A run's source of prompts, built as the trainer builds it, with no model."""

import json
from functools import partial

from grpo import GRPOConfig
from grpo.data.prompts import make_tasks
from grpo.trainer.tasks import Prompts
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer(chat=False)


def open_source(rows=None, held_out=None, curriculum=None, **data):
    config = GRPOConfig(data=data, curriculum=curriculum)
    prompts = Prompts(config, [], rows, held_out)
    make = partial(make_tasks, config=config.data, tokenizer=TOKENIZER, limit=20)
    return prompts, prompts.source(make(prompts.tables[0]), make)


def take(source, count):
    return [source.next().prompt for _ in range(count)]


def prompts_of(table):
    return [row["prompt"] for row in table.rows.values()]


def saved(source):
    return json.loads(json.dumps(source.state_dict()))
