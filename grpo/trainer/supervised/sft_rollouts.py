"""Makes examples of a run's best responses: of the ids that were sampled, or for another tokenizer of their text."""

from collections.abc import Iterator
from typing import Any

from grpo.data.best_rollouts import RolloutLog, is_episode
from grpo.data.chat_template import set_chat_template
from grpo.data.config import DataConfig
from grpo.data.demonstrations import TEXT_ONLY, Demonstration, pair
from grpo.data.messages import is_prefilled
from grpo.data.rows import BadRow, Row, empty_prompt
from grpo.evaluation.runs import run_of
from grpo.models.tokenizer import load_tokenizer, with_tokens
from grpo.records import Prompt, Sample
from grpo.runtime.console import say
from grpo.runtime.errors import UserError
from grpo.runtime.response_rows import digests_of, task_of
from grpo.trainer.supervised.objective import TrainingExample
from grpo.trainer.supervised.sft_config import SFTDataConfig
from grpo.trainer.supervised.sft_samples import SampleMaker, sample_of


def rollout_examples(path: str, data: SFTDataConfig, tokenizer: Any, maker: SampleMaker) -> Iterator[TrainingExample]:
    """An example for each of the best responses in the folder of a run or an evaluation."""
    log = RolloutLog(path)
    settings = log.settings()
    why_text = _why_not_ids(log, settings, data, tokenizer)
    if why_text:
        say(f"Training on the text of the responses in {path}, and not on their ids: {why_text}.")
    variables = settings.get("data", {}).get("chat_template_kwargs", {})
    replaced_system = settings.get("data", {}).get("system_prompt") if data.system_prompt else None
    for place, row in log.best(data.min_reward, data.best_per_group):
        try:
            _check_usable(row, why_text)
            if why_text:
                samples = maker.samples(_as_text(row, replaced_system))
            elif "prompt_ids" in row:
                samples = _sampled_sequences(row)
            else:  # an evaluation's
                samples = (sample_of(maker.prompt_ids(row["prompt"], variables), row["completion_ids"]),)
        except BadRow as error:
            raise UserError(f"{place}: {error}.") from None
        yield TrainingExample(samples, _without_lead(_problem_of(row, settings), settings.get("data", {})))


def _check_usable(row: Row, why_text: str | None) -> None:
    if digests_of(row):
        raise BadRow(f"the response was sampled with images, and {TEXT_ONLY}")
    if "prompt_ids" in row and not why_text:
        return
    if is_episode(row):
        cause = why_text or "an evaluation does not store them"
        raise BadRow(f"an episode can be trained on only by its ids and masks, and {cause}")


def _sampled_sequences(row: Row) -> tuple[Sample, ...]:
    """A sample for each sequence. A branch is stored without the ids that it shares with its parent."""
    samples: list[Sample] = []
    for sequence in [row, *row.get("branches", ())]:
        shared = samples[sequence["parent"]].ids[: sequence["shared"]].tolist() if samples else []
        samples.append(sample_of(shared + sequence["prompt_ids"], sequence["completion_ids"], sequence["loss_mask"]))
    return tuple(samples)


def _as_text(row: Row, replaced_system: str | None) -> Demonstration:
    """The response as a row of data, with the `<think>` that its template may have opened for it."""
    text = row["completion"]
    is_whole_turn = isinstance(row["prompt"], list) and not is_prefilled(row["prompt"])
    if is_whole_turn and "</think>" in text and "<think>" not in text:
        text = "<think>\n" + text
    return pair(_without_system(row["prompt"], replaced_system), text)


def _without_system(prompt: Prompt, system: str | None) -> Prompt:
    """A stored prompt without the `system` prompt that its run put before it."""
    if system is None:
        return prompt
    if isinstance(prompt, str):
        return prompt.removeprefix(f"{system}\n\n")
    return prompt[1:] if prompt[0] == {"role": "system", "content": system} else prompt


def _problem_of(row: Row, settings: dict[str, Any]) -> Prompt:
    """The prompt by which a response is held out. An environment's first words tell apart rows that are alike."""
    episodes = settings.get("episodes", {})
    task = task_of(row)["prompt"]
    is_from_environment = episodes.get("env") or episodes.get("environment_factory") or task == empty_prompt()
    return row["prompt"] if is_from_environment else task


def _without_lead(prompt: Prompt, data: dict[str, Any]) -> Prompt:
    """A stored prompt as its row of data had it, and so as a held-out set has it. `data` is the run's section."""
    prompt = _without_system(prompt, data.get("system_prompt"))
    shots = data.get("few_shot", [])
    prefill = data.get("prefill", "")
    if isinstance(prompt, str):
        examples = "".join(f"{shot['prompt']}\n{shot['completion']}\n\n" for shot in shots)
        return prompt.removeprefix(examples).removesuffix(prefill)
    if prefill and prompt[-1] == {"role": "assistant", "content": prefill}:
        prompt = prompt[:-1]
    start = 1 if prompt[0]["role"] == "system" else 0
    return prompt[:start] + prompt[start + 2 * len(shots) :]


def _why_not_ids(log: RolloutLog, settings: dict[str, Any], data: SFTDataConfig, tokenizer: Any) -> str | None:
    """Why the sampled ids are not those that this model would be shown, if they are not."""
    try:
        theirs = _sampling_tokenizer(log, settings)
    except UserError:
        return "the tokenizer that sampled them cannot be loaded"
    if not theirs.get_vocab().items() <= tokenizer.get_vocab().items():
        return "they were sampled with another tokenizer"
    if theirs.chat_template != tokenizer.chat_template:
        return "they were sampled with another chat template"
    for name in ("chat", "chat_template_kwargs", "system_prompt"):
        asked = getattr(data, name)
        if asked != getattr(SFTDataConfig(), name) and asked != settings.get("data", {}).get(name):
            return f"they were sampled with another data.{name}"
    return None


def _sampling_tokenizer(log: RolloutLog, settings: dict[str, Any]) -> Any:
    """The tokenizer in a finished run's `final/`, or else the one that its settings make. No code in it is run."""
    final = log.folder / "final"
    if final.is_dir():
        return load_tokenizer(str(final))
    if not settings.get("model"):
        raise UserError("The model was given from Python.")
    run = run_of(settings["model"])  # an evaluation's model may be a run's folder, or a checkpoint
    model = str(run / "final") if run and (run / "final").is_dir() else settings["model"]
    tokenizer = with_tokens(load_tokenizer(model), settings.get("loading", {}).get("added_tokens", []))
    set_chat_template(tokenizer, DataConfig(chat_template=settings.get("data", {}).get("chat_template")))
    return tokenizer
