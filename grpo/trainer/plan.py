"""Every choice and every refusal of a run, made before any weights load."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from grpo.algorithms.advantages import AdvantageEstimator
from grpo.algorithms.custom_loss import CustomLoss, custom_loss
from grpo.algorithms.filters import KeepsGroup, choose_filter
from grpo.algorithms.teachers.plan import TeacherPlan, plan_teacher
from grpo.data.builtin import BLANK
from grpo.data.prompts import prompt_limit
from grpo.data.sight import say_what_is_not_shown
from grpo.learner.launch import Launch, asked_precision, choose_precision
from grpo.learner.occupancy import estimate_learner
from grpo.learner.sharding import choose_sharding
from grpo.models.hardware import Precision
from grpo.models.inspection import inspect_model
from grpo.models.loading import new_adapter
from grpo.models.occupancy import Occupancy
from grpo.models.source import ModelSource
from grpo.rewards.functions import Reward, resolve_rewards
from grpo.rewards.service import Service
from grpo.rollout.agents.choice import plan_agent
from grpo.rollout.agents.plan import AgentPlan
from grpo.rollout.encoders import encoder_of, outline_encoder_of
from grpo.rollout.engines.vllm.plan import USUAL_REQUESTS, Demand
from grpo.rollout.plan import EnginePlan, check_workers, choose_engine
from grpo.runtime.checkpoint import Checkpoint
from grpo.runtime.console import say_loading, warn
from grpo.runtime.errors import UserError
from grpo.runtime.tracking import check_installed
from grpo.trainer.config import RunConfig
from grpo.trainer.inputs import Inputs
from grpo.trainer.schedule import resolve_schedule


@dataclass(frozen=True)
class Given:
    """What a script gives a trainer from Python. Each that is not None replaces its setting."""

    model: Any = None
    rewards: Any = None
    train_rows: Any = None
    eval_rows: Any = None
    tokenizer: Any = None
    peft_config: Any = None
    tools: Any = None
    env_factory: Any = None
    environment_factory: Any = None
    agent: Any = None


@dataclass(frozen=True)
class RunPlan:
    """What a run will do. Rank 0 alone has it: the others never read the data or the run folder."""

    config: RunConfig  # with epochs and ratios turned into steps, and the learning rate filled in
    model: ModelSource
    is_adapter: bool
    resumed_adapter: dict[str, Any] | None  # describes the one that the run has trained so far
    precision: Precision
    longest: int  # the most tokens in a prompt and its response
    inputs: Inputs
    rewards: list[Reward]
    episodes: AgentPlan
    engine: EnginePlan
    estimate_advantages: AdvantageEstimator
    keeps_group: KeepsGroup | None
    custom_loss: CustomLoss | None
    teacher: TeacherPlan | None


def resolve(
    config: RunConfig,
    given: Given,
    launch: Launch,
    checkpoint: Checkpoint | None = None,
    earlier: dict[str, Any] | None = None,
) -> RunPlan:
    """Reads the data, the user's code and the model's config. It loads no weights, starts nothing and writes nothing.

    The cheapest checks come first. `given` has a model and a list of rewards, and `checkpoint` is the one to resume.
    `earlier` is its state, or that of one which a script may yet resume.
    """
    config = config.checked_copy()
    device = launch.device
    local_ranks = launch.ranks.local_count
    if given.model is None:
        raise UserError("There is no model to train. Set `model` to a Hub id or a folder.")
    check_installed(config.report_to)
    precision = choose_precision(config, device)
    placement = choose_sharding(launch, config, precision).placement(launch)

    say_loading("the rewards")
    episodes = plan_agent(config.episodes, given.env_factory, given.tools, given.environment_factory, given.agent)
    rewards = resolve_rewards(
        given.rewards,
        config.reward_weights,
        asked_precision(config),
        episodes.settle_rewards,
        may_be_none=bool(config.loss.teacher),
    )
    if config.loss.teacher:
        _settle_distillation(config, has_rewards=any(reward.weight for reward in rewards))
    reward_weights = {reward.name: reward.weight for reward in rewards}
    loss = custom_loss(config.loss)
    estimator = AdvantageEstimator(config.loss, reward_weights)
    keeps_group = choose_filter(config.rollout, reward_weights)

    say_loading("the data")
    has_rows = given.train_rows is not None or any((config.data.path, config.data.mixture, config.curriculum.generator))
    config.data = episodes.settle_data(config.data, has_rows)
    if config.data.path == BLANK and config.num_train_epochs:
        raise UserError("With no data there are no epochs to count. Set max_steps.")
    inspect = cache(partial(inspect_model, given.model, given.tokenizer, config.loading))
    inputs = Inputs(
        config,
        rewards,
        episodes,
        given.train_rows,
        given.eval_rows,
        checkpoint,
        can_see=lambda: bool(inspect().processor),
    )
    if earlier:
        inputs.keep_images_unshown(earlier["config"]["data"])
    rewards = inputs.rewards
    check_workers(config.rollout, rewards, episodes, device, local_ranks)

    say_loading("the tokenizer, and tokenizing the prompts")
    model = inspect()
    if model.processor and (inputs.has_images or not episodes.may_show_images):
        say_what_is_not_shown(inputs.prompts.tables, config.data)
    if not inputs.has_images and not (episodes.may_show_images and model.processor):
        model = model.for_text()
    episodes = episodes.for_model(model)
    if model.reads_images and inputs.has_images:
        for reward in rewards:
            reward.check_takes_images()
    resumed_adapter = earlier.get("model", {}).get("adapter") if earlier and config.lora.rank else None
    adapter = new_adapter(model, config.lora, given.peft_config, resumed_adapter) or model.adapter
    limit = prompt_limit(config.data, model.context_length, config.rollout.max_completion_length)
    make_tasks = partial(episodes.make_tasks, data=config.data, tokenizer=model.tokenizer, limit=limit)
    encoder = encoder_of(model)
    outlines = outline_encoder_of(model, limit)
    inputs.tokenize(
        make_tasks=partial(make_tasks, encoder=encoder), make_outlines=partial(make_tasks, encoder=outlines)
    )

    config.optim.learning_rate = config.optim.peak_rate(is_adapter=adapter is not None)
    resolve_schedule(config, None if inputs.prompts.is_endless else len(inputs.tasks))
    longest = episodes.longest_sequence(inputs.longest_prompt(limit), config.rollout.max_completion_length)
    teacher = plan_teacher(config.loss, config.rollout, config.loading, model, precision, longest)

    def learner() -> Occupancy:
        has_reference = bool(config.loss.beta or (loss and loss.needs_reference))
        others = sum(reward.function.bytes_on(device) for reward in rewards if isinstance(reward.function, Service))
        others += teacher.gpu_bytes() if teacher else 0
        return estimate_learner(model, adapter, precision, config.optim, placement, longest, has_reference, others)

    held_out = max(map(len, inputs.held_out_sets.values()), default=0)
    demand = Demand(learner, other_requests=min(held_out * config.rollout.num_generations_eval, USUAL_REQUESTS))
    return RunPlan(
        config=config,
        model=model,
        is_adapter=adapter is not None,
        resumed_adapter=resumed_adapter,
        precision=precision,
        longest=longest,
        inputs=inputs,
        rewards=rewards,
        episodes=episodes,
        engine=choose_engine(
            config.rollout, model, adapter, device, precision, longest, local_ranks, model.reads_images, demand
        ),
        estimate_advantages=estimator,
        keeps_group=keeps_group,
        custom_loss=loss,
        teacher=teacher,
    )


def _settle_distillation(config: RunConfig, has_rewards: bool) -> None:
    """Filters, curricula and the best step go by the total reward. With no reward that has a weight, that is 0."""
    drops_flat_groups = config.rollout.group_filter == "not_flat"
    if has_rewards:
        if drops_flat_groups:
            warn("rollout.group_filter: not_flat drops flat groups, from which loss.teacher would still teach.")
        return
    if drops_flat_groups:
        raise UserError("rollout.group_filter: not_flat would reject every group, since no reward has a weight.")
    if config.curriculum.sampler != "uniform":
        raise UserError(f"curriculum.sampler: {config.curriculum.sampler} chooses by rewards, and none has a weight.")
    if config.metric_for_best_model == "reward":
        config.metric_for_best_model = "teacher/kl"
