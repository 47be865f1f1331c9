"""What the learner needs from a sharding strategy."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from grpo.learner.config import LearnerSettings, OptimConfig
from grpo.learner.launch import Launch
from grpo.learner.placement import Placement
from grpo.models.architectures import head_modules
from grpo.models.packing import MicroBatch
from grpo.models.policy import Policy
from grpo.models.saving import has_adapter
from grpo.models.scores import Scores
from grpo.models.weights import Named, Weights, fill


class Sharding(Weights, ABC):
    """A policy and its optimizer, placed over the ranks. It steps, saves and restores them.

    Every rank calls `backward`, `discard_gradient`, `update`, the reference's methods and a checkpoint's together.
    Rank 0 alone calls the others, which bring in the rest where they need to.

    For a checkpoint, a rank holds one `span` of each flattened weight. It gives that with `saved`. To resume, it calls
    `clear_optimizer`, `restore` for every trained weight, and then `write_policy`.

    From `Weights` it inherits `gather`, `logprobs`, `are_finite` and `empty_policy`, through which engines read the
    policy. A strategy that splits the policy's own weights, and not only the optimizer's state, sets `is_sharded` and
    overrides those.
    """

    name: str  # for the console
    is_replicated = True  # each rank has all the weights and optimizer state, so rank 0 can save without the others
    zero_stage = 0  # for run.json
    libraries: tuple[str, ...] = ()  # whose versions go into run.json

    optimizer: torch.optim.Optimizer
    module: Any  # what to call for a forward pass that a backward pass follows

    def __init__(self, policy: Policy, config: LearnerSettings, launch: Launch) -> None:
        """A subclass takes a policy as it was loaded, and leaves it on the device in its own precision."""
        super().__init__(policy)
        self._ranks = launch.ranks
        self.is_8bit = config.optim.optimizer == "adamw_8bit"
        self._reference: Named = {}
        launch.ranks.serve(self)

    @classmethod
    @abstractmethod
    def check(cls, config: LearnerSettings) -> None:
        """Refuses, before any weights load, what this strategy cannot train."""

    @classmethod
    def placement(cls, launch: Launch) -> Placement:
        """How much of the learner one rank's GPU holds, for the memory plan."""
        ranks = launch.ranks.count
        return Placement(
            weights=1 / ranks if cls.is_sharded else 1,
            gradient=1 / ranks if cls.is_sharded else 1,
            state=1 if cls.is_replicated else 1 / ranks,
            can_move=cls.is_replicated,
        )

    @property
    @abstractmethod
    def gradient_bytes(self) -> int:
        """The device memory that this rank needs for the gradient."""

    @abstractmethod
    def backward(self, loss: Tensor, scale: float = 1.0) -> None:
        """Adds to the gradient, which is a sum over calls and ranks. `scale` is fp16's, the same until `update`."""

    @abstractmethod
    def discard_gradient(self) -> None:
        """Leaves no gradient, whatever there was."""

    @abstractmethod
    def update(self) -> float:
        """Clips the gradient, applies it and drops it. Returns its norm; if that is not finite, no weight changes."""

    @abstractmethod
    def span(self, name: str) -> range:
        """The elements of a flattened trained weight whose masters this rank holds, without padding. It may be empty.

        Unless `is_replicated`, each element is in the span of exactly one rank.
        """

    @abstractmethod
    def saved(self, name: str) -> tuple[Tensor, Named]:
        """The fp32 master of this rank's span, and Adam's state for it: `step`, and the moments of the span.

        They are flat, or whole and in their own shapes if `is_replicated`. They may be views, on any device.
        A weight that has had no update may have no state. No other rank is involved.
        """

    @abstractmethod
    def restore(self, name: str, master: Tensor, moments: Named) -> None:
        """Takes back what `saved` gives, as tensors on the host that it may keep. No other rank is involved."""

    @abstractmethod
    def write_policy(self) -> None:
        """Rounds all the masters into the policy's weights."""

    def clear_optimizer(self) -> None:
        """Makes this rank's state of Adam what it is before the first update."""
        self.optimizer.state.clear()

    def model_to_save(self) -> Any:
        """A copy of the transformers or PEFT model on the host. A whole model is empty, and is saved from `gather`.

        An adapter has its weights. Its base is empty, but for the embeddings, which PEFT may save with it.
        """
        if not has_adapter(self.policy.model):
            return self.empty_policy().model
        model = self.policy.language_model
        saved = [model.get_input_embeddings(), *head_modules(model).values()]
        needed = {id(weight) for module in saved for weight in module.parameters()}
        frozen = {name: weight for name, weight in self.frozen.items() if id(weight) in needed}
        return fill(self.empty_policy(), self.pieces(frozen | self.trained), torch.device("cpu")).model

    @property
    def optimizer_bytes_to_come(self) -> int:
        """Adam's state is made at its first update."""
        if self.optimizer.state:
            return 0
        bytes_per_weight = 2 if self.is_8bit else 8
        return bytes_per_weight * sum(weight.numel() for weight in self.trained.values())

    def training_state(self) -> list[Tensor]:
        """This rank's tensors that only training reads: the masters, Adam's state, any gradient and the reference."""
        masters = [master for group in self.optimizer.param_groups for master in group["params"]]
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        gradients = [weight.grad for weight in self.trained.values()]
        return [one for one in (*masters, *moments, *gradients, *self._reference.values()) if isinstance(one, Tensor)]

    def keep_reference(self) -> None:
        """Copies the present values of what is trained. For an adapter that is the adapter alone."""
        self._reference = {name: weight.detach().clone() for name, weight in self.trained.items()}

    def reference_scores(self, batch: MicroBatch, **options: Any) -> Scores:
        """A forward pass with the weights of `keep_reference`.

        It does not use `functional_call`, which leaves its stand-in behind in a module that has two names.
        """
        own = {name: weight.data for name, weight in self.trained.items()}
        try:
            self._point_at(self._reference)
            return self.policy(batch, **options)
        finally:
            self._point_at(own)

    def _point_at(self, values: Named) -> None:
        for name, weight in self.trained.items():
            weight.data = values[name]


def make_optimizer(weights: Named, optim: OptimConfig) -> torch.optim.Optimizer:
    """AdamW, with decay on the matrices only. Its learning rate is set before each update."""
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    vectors = [weight for weight in weights.values() if weight.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    betas = (optim.adam_beta1, optim.adam_beta2)
    if optim.optimizer == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=0, betas=betas, eps=optim.adam_epsilon)
    return torch.optim.AdamW(groups, lr=0, betas=betas, eps=optim.adam_epsilon, fused=True)
