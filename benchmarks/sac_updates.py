"""SAC's updates per second beside Stable-Baselines3's, with its default networks and batch, on one thread."""

import argparse
import time
from collections.abc import Callable
from statistics import median

import stable_baselines3
import torch

from grpo.control import SAC

TRANSITIONS = 5000
UPDATES = 50
# Stable-Baselines3's defaults: so every update trains the actor too.
EQUAL = {
    "actor_hidden_dims": [256, 256],
    "critic_hidden_dims": [256, 256],
    "batch_size": 256,
    "policy_delay": 1,
    "learning_rate": 3e-4,
    "tau": 0.005,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(1)
    peer = stable_baselines3.SAC("MlpPolicy", args.env, learning_starts=TRANSITIONS, seed=0).learn(TRANSITIONS)
    sides = {
        "SB3": lambda: peer.train(UPDATES, peer.batch_size),
        "grpo, equal": ours(peer, **EQUAL),
        "grpo, defaults": ours(peer),
    }
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + args.rounds):  # in turn, so that a busy spell slows all alike
        for name, train in sides.items():
            began = time.perf_counter()
            train()
            speeds[name].append(UPDATES / (time.perf_counter() - began))
    for name, rounds in speeds.items():
        ratios = [own / peers for own, peers in zip(rounds[1:], speeds["SB3"][1:], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:15}{median(rounds[1:]):6.1f} updates/s  {median(ratios):.2f}x ({spread})")


def ours(peer: stable_baselines3.SAC, **options: object) -> Callable[[], object]:
    """On the transitions that the peer has collected."""
    held = peer.replay_buffer
    columns = held.observations, held.actions, held.rewards, held.next_observations, held.dones, held.timeouts
    obs, actions, *others = (torch.from_numpy(column[:TRANSITIONS, 0]) for column in columns)
    sac = SAC(obs.shape[1], None, actions.shape[1], TRANSITIONS, "cpu", gradient_steps=UPDATES, **options)
    sac.store_transition(obs, actions, *others)
    return sac.update


if __name__ == "__main__":
    main()
