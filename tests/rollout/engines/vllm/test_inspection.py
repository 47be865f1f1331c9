"""Real servers that would answer every request, from another policy than the learner's."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from grpo.rollout.config import VllmConfig
from grpo.rollout.engines.vllm.client import Client
from grpo.rollout.engines.vllm.inspection import check_attached, check_base_unchanged
from grpo.runtime.errors import UserError
from tests.servers import CONTEXT, make_plan, running


def test_a_context_past_longropes_switch_is_refused(served_model, server):
    plan = make_plan(served_model, vllm={"urls": [server]})
    asyncio.run(check_attached(replace(plan, rope_switch=CONTEXT)))
    with pytest.raises(UserError, match="--max-model-len 512 or less"):
        asyncio.run(check_attached(replace(plan, rope_switch=512, context=300)))


def test_an_adapter_is_not_put_on_the_weights_that_an_earlier_run_left(served_model, server, tmp_path):
    async def check():
        async with aclosing(Client(VllmConfig(), server)) as client:
            await check_base_unchanged(client)

    plan = make_plan(served_model, vllm={"urls": [server]})
    with running(plan, AutoModelForCausalLM.from_pretrained(served_model), tmp_path):
        pass
    with pytest.raises(UserError, match="Restart the server"):
        asyncio.run(check())
