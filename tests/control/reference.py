"""Both learners as the papers write them: separate networks, torch.distributions and autograd, in float64."""

import copy

import torch
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def network(weights, name, member):
    layers = []
    while (weight := weights.get(f"{name}.weight{(index := len(layers) // 2)}")) is not None:
        linear = nn.Linear(*weight.shape[:0:-1], dtype=torch.float64)
        linear.load_state_dict({"weight": weight[member], "bias": weights[f"{name}.bias{index}"][member, 0]})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Reference:
    def __init__(self, state, learning_rate, tau, pessimism, target_entropy):
        weights = state["networks"]
        self.tau, self.pessimism, self.target_entropy = tau, pessimism, target_entropy
        self.actor = network(weights, "policy.actor", 0)
        self.critics = nn.ModuleList(network(weights, "critics", member) for member in (0, 1))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(weights["log_alpha"].double())
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), learning_rate)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], learning_rate)

    def draw(self, obs, noise):
        mean, spread = self.actor(obs).chunk(2, -1)
        std = (-5 + 7 * (spread.tanh() + 1) / 2).exp()
        squash = TanhTransform(cache_size=1)
        actions = squash(mean + std * noise)
        return actions, TransformedDistribution(Normal(mean, std), squash).log_prob(actions).sum(-1)

    def value(self, critic, inputs):
        return critic(inputs)[:, 0]

    def soft_value(self, critics, obs, critic_obs, noise):
        actions, log_probs = self.draw(obs, noise)
        first, second = (self.value(critic, torch.cat([critic_obs, actions], 1)) for critic in critics)
        value = self.pessimism * torch.minimum(first, second) + (1 - self.pessimism) * (first + second) / 2
        return value - self.log_alpha.exp().detach() * log_probs, log_probs

    def update_critics(self, critic_obs, actions, rewards, discounts, next_obs, next_critic_obs, noise):
        with torch.no_grad():
            target = rewards + discounts * self.soft_value(self.targets, next_obs, next_critic_obs, noise)[0]
        inputs = torch.cat([critic_obs, actions], 1)
        loss = sum(nn.functional.mse_loss(critic(inputs)[:, 0], target) for critic in self.critics) / 2
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            slow.data = (1 - self.tau) * slow.data + self.tau * fast.data
        return {"critic": loss.item()}

    def update_actor(self, obs, critic_obs, noise):
        value, log_probs = self.soft_value(self.critics, obs, critic_obs, noise)
        losses = {
            "actor": -value.mean(),
            "temperature": -(self.log_alpha * (log_probs.detach() + self.target_entropy)).mean(),
        }
        measured = {**losses, "alpha": self.log_alpha.exp(), "entropy": -log_probs.mean()}
        self.actor_optimizer.zero_grad()
        sum(losses.values()).backward(inputs=self.actor_optimizer.param_groups[0]["params"])
        self.actor_optimizer.step()
        return {name: value.item() for name, value in measured.items()}


class BatchNormalized(nn.Module):
    """One member of a saved ensemble. A running variance is the biased one."""

    def __init__(self, weights, name, member):
        super().__init__()
        own = {key.removeprefix(f"{name}."): weights[key].double() for key in weights if key.startswith(f"{name}.")}
        self.linears = nn.ModuleList()
        self.norms = nn.ModuleList()
        while (weight := own.get(f"layers.{len(self.norms)}.weight")) is not None:
            gain, bias = own[f"layers.{len(self.norms)}.affine"][:, member, :, 0]
            self.linears.append(nn.Linear(*weight.shape[:0:-1], bias=False, dtype=torch.float64))
            self.linears[-1].load_state_dict({"weight": weight[member]})
            self.norms.append(nn.BatchNorm1d(len(gain), momentum=0, dtype=torch.float64))
            self.norms[-1].load_state_dict({"weight": gain, "bias": bias}, strict=False)
        self.head = nn.Linear(*own["weight"].shape[:0:-1], dtype=torch.float64)
        self.head.load_state_dict({"weight": own["weight"][member], "bias": own["bias"][member, 0]})

    def forward(self, hidden):
        for index, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            product = linear(hidden)
            if self.training:
                norm.running_mean = 0.98 * norm.running_mean + 0.02 * product.detach().mean(0)
                norm.running_var = 0.98 * norm.running_var + 0.02 * product.detach().var(0, correction=0)
            activations = norm(product).relu()
            hidden = hidden + activations if index and hidden.shape == activations.shape else activations
        return self.head(hidden)

    @torch.no_grad()
    def project(self):
        for linear in (*self.linears, self.head):
            linear.weight.copy_(nn.functional.normalize(linear.weight, dim=1))
        for norm in self.norms:
            size = (norm.weight**2 + norm.bias**2).mean().sqrt()
            norm.weight /= size
            norm.bias /= size

    def as_saved(self, of=lambda weight: weight):
        """Its weights under the ensemble's names, or something of each, such as the gradient."""
        saved = {"weight": of(self.head.weight), "bias": of(self.head.bias)[None]}
        for index, (linear, norm) in enumerate(zip(self.linears, self.norms, strict=True)):
            saved[f"layers.{index}.weight"] = of(linear.weight)
            saved[f"layers.{index}.affine"] = torch.stack([of(norm.weight), of(norm.bias)])[..., None]
        return saved


class NormalizedReference(Reference):
    ATOMS = torch.linspace(-5, 5, 51, dtype=torch.float64)

    def __init__(self, state, learning_rate, pessimism, target_entropy, reward_scale):
        weights = state["networks"]
        self.pessimism, self.target_entropy, self.reward_scale = pessimism, target_entropy, reward_scale
        self.actor = BatchNormalized(weights, "policy.actor", 0)
        self.average = copy.deepcopy(self.actor).eval()
        self.actor_steps = 0
        self.critics = nn.ModuleList(BatchNormalized(weights, "critics", member) for member in (0, 1))
        self.log_alpha = nn.Parameter(weights["log_alpha"].double())
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), learning_rate, (0.5, 0.999))
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], learning_rate, (0.5, 0.999))

    def value(self, critic, inputs):
        return critic(inputs).softmax(1) @ self.ATOMS

    def update_critics(self, critic_obs, actions, rewards, discounts, next_obs, next_critic_obs, noise):
        self.actor.eval()
        self.critics.train()
        with torch.no_grad():
            next_actions, log_probs = self.draw(next_obs, noise)
        inputs = torch.cat([torch.cat([critic_obs, actions], 1), torch.cat([next_critic_obs, next_actions], 1)])
        logits, next_logits = zip(*(critic(inputs).chunk(2) for critic in self.critics), strict=True)
        with torch.no_grad():
            first, second = (one.softmax(1) for one in next_logits)
            lower = first.where((first @ self.ATOMS < second @ self.ATOMS)[:, None], second)
            mixture = self.pessimism * lower + (1 - self.pessimism) * (first + second) / 2
            soft_atoms = self.ATOMS - self.log_alpha.exp() * log_probs[:, None]
            returns = (rewards[:, None] / self.reward_scale + discounts[:, None] * soft_atoms).clamp(-5, 5)
            nearness = (1 - (returns[:, :, None] - self.ATOMS).abs() / 0.2).clamp(min=0)  # C51's equation 7
            target = (mixture[:, :, None] * nearness).sum(1)
        loss = sum(nn.functional.cross_entropy(one, target) for one in logits) / 2
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        for critic in self.critics:
            critic.project()
        return {"critic": loss.item()}

    def update_actor(self, obs, critic_obs, noise):
        self.actor.train()
        self.critics.eval()
        measured = super().update_actor(obs, critic_obs, noise)
        self.actor.project()
        rate = 20 / (20 + self.actor_steps)
        self.actor_steps += 1
        old, new = self.average.state_dict(), self.actor.state_dict()
        self.average.load_state_dict({name: (1 - rate) * old[name] + rate * new[name] for name in old})
        return measured
