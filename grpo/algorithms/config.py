"""The settings of GRPO's objective. Imports nothing heavy, so that `--help` is instant."""

import re
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from grpo.rewards.config import FunctionName
from grpo.runtime.config import Section

_FP32_MAX = 3.4e38


class LossConfig(Section):
    type: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] | FunctionName = "dapo"
    """The objective, or your own as file.py:function."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL term towards the starting policy."""
    use_bias_correction_kl: bool = False
    """Multiplies each token's KL term by current / old, which makes its gradient that of the KL itself."""
    epsilon: float = Field(default=0.2, gt=0, le=_FP32_MAX)
    """The ratio is clipped below at 1 - epsilon."""
    epsilon_high: float | None = Field(default=None, gt=0, le=_FP32_MAX)
    """The ratio is clipped above at 1 + epsilon_high. Default: `epsilon`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether the clipped ratio is each token's own, or the geometric mean over its response."""
    mask_truncated_completions: bool = False
    """Leaves cut-off responses out of the loss. Their rewards still count in their groups."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    advantage: Literal["group_mean", "leave_one_out"] | FunctionName = "group_mean"
    """What a reward is compared with, or your own estimator as file.py:function, whose result is not scaled."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation of rewards the advantages are divided by."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """`normalize_then_sum` scales each reward in its group and their sum over the batch, whatever `scale_rewards`."""
    reward_std: Literal["population", "sample"] = "population"
    """That deviation: `population` (n, + 1e-8), or TRL's `sample` (n - 1, + 1e-4)."""
    importance_cap: float | None = Field(default=2.0, ge=1, le=_FP32_MAX)
    """The most that the weight old / sampler can be; null: no such weight."""
    teacher: str | None = Field(default=None, min_length=1)
    """A model to distil from: a Hub id, a folder, an adapter's folder, or the URL of a vLLM server."""
    teacher_weight: float = Field(default=1.0, gt=0, le=_FP32_MAX)
    """Each token's advantage gains this times the teacher's log-prob less the student's."""
    teacher_temperature: PositiveFloat | None = None
    """Divides the teacher's logits. A server's is always 1. Default: `rollout.temperature`."""
    teacher_name: str | None = None
    """Which of a server's models is the teacher, if it has several."""
    teacher_timeout: PositiveFloat = 300.0
    """Seconds that a server may take to score one sequence."""

    @property
    def teacher_is_served(self) -> bool:
        return "://" in (self.teacher or "")

    @field_validator("teacher")
    @classmethod
    def _as_root(cls, given: str | None) -> str | None:
        """Takes an address as it is given to an OpenAI client too."""
        if given and re.fullmatch(r"[\w.-]+:\d+(/.*)?", given):
            raise ValueError("give a server's URL with its scheme, as http://HOST:PORT")
        if not given or "://" not in given:
            return given
        url = given.strip().rstrip("/").removesuffix("/v1")
        if not re.fullmatch(r"https?://[^\s/@?#,]+(/[^\s?#,]*)?|(?-i:unix):///.+", url, re.IGNORECASE):
            raise ValueError("give a server as http://HOST:PORT or unix:///PATH, and its key in VLLM_API_KEY")
        return url

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _from_switch(cls, given: Any) -> Any:
        return {"true": "group", "false": "none", "none": "none"}.get(str(given).lower(), given)

    @model_validator(mode="after")
    def _check_advantage(self) -> Self:
        if self.advantage != "group_mean" and self.multi_objective_aggregation == "normalize_then_sum":
            raise ValueError("multi_objective_aggregation: normalize_then_sum needs advantage: group_mean")
        if ":" in self.advantage and self.scale_rewards == "batch":
            raise ValueError("your own advantage is used as it is returned: scale it there, not with scale_rewards")
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher_name and not self.teacher_is_served:
            raise ValueError("teacher_name chooses among a server's models, so teacher must be that server's URL")
        return self
