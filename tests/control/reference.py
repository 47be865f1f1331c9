"""SAC as the paper writes it: separate networks, torch.distributions and autograd, in float64."""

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

    def soft_value(self, critics, obs, critic_obs, noise):
        mean, spread = self.actor(obs).chunk(2, -1)
        std = (-5 + 7 * (spread.tanh() + 1) / 2).exp()
        squash = TanhTransform(cache_size=1)
        actions = squash(mean + std * noise)
        log_probs = TransformedDistribution(Normal(mean, std), squash).log_prob(actions).sum(-1)
        first, second = (critic(torch.cat([critic_obs, actions], 1))[:, 0] for critic in critics)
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
