"""Tells from a learner's saved weights what networks they are, and whether they fit another's."""

from collections.abc import Mapping, Set
from itertools import count, takewhile
from typing import Any

from torch import Tensor

from grpo.control.policy import SACPolicy
from grpo.runtime.console import warn
from grpo.runtime.errors import UserError

Weights = Mapping[str, Tensor]


def part_of(weight_name: str) -> str:
    """The part of a state that a weight belongs to."""
    return "actor" if weight_name.startswith("policy.") else "critic"


def options_of(weights: Weights, parts: Set[str]) -> dict[str, Any]:
    """SAC's options that would make those parts of these networks."""
    options: dict[str, Any] = {}
    if "actor" in parts:
        options["networks"] = "plain" if "policy.actor.weight0" in weights else "normalized"
        options["actor_hidden_dims"] = _hidden_dims(weights, "policy.actor")
    if "critic" in parts:
        options["critic_hidden_dims"] = _hidden_dims(weights, "critics")
    return options


def misfit(own_weights: Weights, saved_weights: Weights, part: str) -> str | None:
    """A sentence about the first weight of that part whose shapes differ, if any."""
    own_kind, saved_kind = (options_of(weights, {"actor"})["networks"] for weights in (own_weights, saved_weights))
    if own_kind != saved_kind:
        return f"The saved networks are {saved_kind}, and these are {own_kind}."
    own = {name: list(weight.shape) for name, weight in own_weights.items()}
    saved = {name: list(weight.shape) for name, weight in saved_weights.items()}
    for name in own | saved:
        if part_of(name) == part and own.get(name) != saved.get(name):
            return f"The saved {name} has shape {saved.get(name)}, and this one {own.get(name)}."
    return None


def parts_that_fit(own_weights: Weights, saved_weights: Weights, parts: Set[str], strict: bool) -> Set[str]:
    """Those of `parts` whose shapes are the same in both. If `strict`, any other is an error."""
    misfits = [
        (misfit(own_weights, saved_weights, "actor"), {"actor", "optimizer"}),
        (misfit(own_weights, saved_weights, "critic"), {"critic", "optimizer"}),
        (_misfit_of_transitions(own_weights, saved_weights), {"replay"}),
    ]
    for sentence, affected in misfits:
        if not sentence or parts.isdisjoint(affected):
            continue
        if strict:
            raise UserError(f"{sentence} The observations, the joints and the networks must be those of the saved run.")
        warn(f"{sentence} Not loaded: {', '.join(sorted(parts & affected))}.")
        parts = parts - affected
    return parts


def check_bounds(policy: SACPolicy, weights: Weights) -> None:
    """Warns if the saved action bounds are not this policy's, and refuses those that hold other joints."""
    free_joints = weights["policy.radius"].nonzero()[:, 0].tolist()
    if free_joints != policy.free_joints.tolist():
        raise UserError(
            f"The saved policy moves the joints {free_joints}, and the action bounds leave "
            f"{policy.free_joints.tolist()} free. They must be the same."
        )
    if not all(getattr(policy, name).cpu().equal(weights[f"policy.{name}"].cpu()) for name in ("center", "radius")):
        warn("The action bounds are the saved policy's, which differ from those set now.")


def _misfit_of_transitions(own_weights: Weights, saved_weights: Weights) -> str | None:
    own, saved = map(_columns, (own_weights, saved_weights))
    return None if own == saved else f"The saved transitions have {saved}, and these have {own}."


def _columns(weights: Weights) -> str:
    """What a transition of the learner with these weights holds, in words."""
    features = len(weights["policy.normalizer.mean"])
    of_critics = len(weights.get("critic_normalizer.mean", ()))
    joints = int(weights["policy.radius"].count_nonzero())
    return f"{features} features, {of_critics} more for the critics and {joints} free joints"


def _hidden_dims(weights: Weights, network: str) -> list[int]:
    if f"{network}.weight0" in weights:
        return _widths(weights, f"{network}.weight{{}}")[:-1]  # a plain network numbers its output layer too
    return _widths(weights, f"{network}.layers.{{}}.weight")


def _widths(weights: Weights, template: str) -> list[int]:
    """The outputs of each layer whose weight is named by the template and its number."""
    names = takewhile(weights.__contains__, map(template.format, count()))
    return [weights[name].shape[1] for name in names]
