"""The runs that faults are done to, and what each must hold once it has been brought to its end."""

import json
from collections import Counter

import yaml

from grpo.rollout.engines.vllm.hosts import free_port
from grpo.runtime.config import merge
from grpo.runtime.run_folder import RunFolder
from tests.faults.processes import Process
from tests.ranks.launching import make_project
from tests.runs import assert_same_run, metrics, read_lines

# What the launcher's files put in a rank's environment.
STRATEGIES = {
    "ddp": {},
    "zero3": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
    "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
}


class Job:
    """A user's folder, whose run is in `run/`. It saves every second step, and keeps two checkpoints."""

    def __init__(self, folder, words, steps, ranks=1, strategy="ddp"):
        self.folder, self.steps, self._ranks, self._strategy = folder, steps, ranks, strategy
        self.run, self._words = folder / "run", [*words, "--resume", "true", "--save_steps", 2, "--save_total_limit", 2]
        self.checkpoints = RunFolder(self.run).checkpoints

    def start(self, *flags, fault=None, victim=0):
        """Returns a process for each rank."""
        size, environment = str(self._ranks), {}
        if self._ranks > 1:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port("127.0.0.1"))}
            environment |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, **STRATEGIES[self._strategy]}
        return [
            Process(
                self.folder,
                [*self._words, *flags],
                fault if rank == victim else None,
                environment | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if self._ranks > 1 else {}),
            )
            for rank in range(self._ranks)
        ]

    def attempt(self, *flags, fault=None):
        """Rank 0's exit status and output."""
        first, *_ = [process.end() for process in self.start(*flags, fault=fault)]
        return first

    def finish(self, *flags):
        status, printed = self.attempt(*flags)
        assert status == 0, printed
        return printed

    def assert_nothing_is_lost(self):
        assert [row["step"] for row in metrics(self.run)] == list(range(self.steps + 1))
        assert self.checkpoints.steps()[-1] == self.steps
        assert [path.name for path in self.run.rglob(".*") if path.name != ".lock"] == []


class GRPO(Job):
    start_up = "Loading PyTorch and transformers..."

    def __init__(self, folder, model, steps, ranks=1, strategy="ddp", **settings):
        (folder / "held_out.json").write_text(json.dumps([{"prompt": "A held-out question"}]))
        own = {"max_steps": steps, "eval_steps": 3, "data": {"eval_path": "held_out.json"}}
        _, *words = make_project(folder, model, cpu_threads=1, **merge(own, settings))
        super().__init__(folder, ["train", *words], steps, ranks, strategy)

    def assert_nothing_is_lost(self):
        super().assert_nothing_is_lost()
        whole = self.folder / "whole"
        self.finish("--output_dir", whole.name, "--save_steps", 0)
        assert_same_run(whole, self.run)
        choices = [read_lines(*path.glob("curriculum.jsonl")) for path in (whole, self.run)]
        assert choices[0] == choices[1]


class SAC(Job):
    """Its episodes begin anew at a resume, so it is checked by its counts."""

    start_up = "Loading PyTorch and the environment..."

    def __init__(self, folder, steps):
        algorithm = {"learning_starts": 1, "batch_size": 8, "actor_hidden_dims": [16], "critic_hidden_dims": [16]}
        settings = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}, "algorithm": algorithm}
        settings |= {"total_steps": steps, "logging_steps": 1, "eval_steps": 3, "eval_episodes": 1, "output_dir": "run"}
        (folder / "c.yaml").write_text(yaml.safe_dump(settings))
        super().__init__(folder, ["sac", "--config", "c.yaml"], steps)

    def transitions(self, step):
        return self.checkpoints.load(step)["loop"]["algorithm"]["replay"]["rows"].tolist()

    def assert_nothing_is_lost(self):
        super().assert_nothing_is_lost()
        evaluated = [row["step"] for row in metrics(self.run) if "eval/return" in row]
        assert evaluated == sorted({*range(0, self.steps, 3), self.steps})
        assert Counter(map(json.dumps, self.transitions(self.steps))).most_common(1)[0][1] == 1
        assert len(self.transitions(self.steps)) == self.steps
        optimizers = self.checkpoints.load(self.steps)["loop"]["algorithm"]["optimizers"]
        assert optimizers["critics"]["0"]["step"] == self.steps
        assert (self.run / "final/policy.onnx").stat().st_size
