"""The parts of a large run that no GPU speeds up: the detached buffer, and a step with the model taken out."""

import argparse
import pickle
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import numpy as np
import psutil

from grpo.buffer import DetachedReplayBuffer
from grpo.buffer.groups import GroupBuffer
from grpo.records import Group, TokenSequence, Trajectory
from grpo.runtime import cluster

PRODUCERS, GROUPS_EACH, GROUPS_PER_BATCH = 4, 1000, 8
PROMPTS, GROUP_SIZE, PROMPT_LENGTH, LONGEST = 512, 16, 500, 16_000
TOKENS_PER_MICRO_BATCH = 32_768
VOCABULARY = 150_000
_TEXT = "abcd" * LONGEST


def make_group(number: int, lengths: list[int]) -> Group:
    generator = np.random.default_rng(number)
    prompt = generator.integers(VOCABULARY, size=PROMPT_LENGTH, dtype=np.int32)
    trajectories = []
    for index, length in enumerate(lengths):
        sequence = TokenSequence(
            prompt_ids=prompt,
            ids=generator.integers(VOCABULARY, size=length, dtype=np.int32),
            logprobs=-generator.random(length, np.float32),
            versions=np.full(length, 1, np.int32),
            loss_mask=np.ones(length, np.bool_),
        )
        trajectory = Trajectory(
            prompt=_TEXT[: 4 * PROMPT_LENGTH],
            sequences=(sequence,),
            finish_reason="stop",
            text=_TEXT[: 4 * length - 1] + ".",
            reward=float(index % 2),
            scores={"parity": float(index % 2)},
        )
        trajectories.append(trajectory)
    return Group(number, number, 1, tuple(trajectories))


class Producer:
    def __init__(self, buffer: DetachedReplayBuffer, number: int) -> None:
        self._buffer = buffer
        self._group = make_group(number, [1024] * 8)

    def produce(self, count: int) -> None:
        for _ in range(count):
            self._buffer.append([self._group])


def groups_per_second() -> float:
    """One group in each call, from four Ray actors, through a bounded buffer to this process."""
    ray = cluster.connect()
    with closing(DetachedReplayBuffer(GROUPS_PER_BATCH, limit=4)) as buffer:
        producers = [ray.remote(num_cpus=0)(Producer).remote(buffer, number) for number in range(PRODUCERS)]
        for count in (GROUPS_PER_BATCH, GROUPS_EACH):  # the first round waits for the processes to start
            began, work = time.perf_counter(), [producer.produce.remote(count) for producer in producers]
            batches = (buffer.sample() for _ in range(PRODUCERS * count // GROUPS_PER_BATCH))
            tokens = sum(
                len(one.sequences[0].ids) for batch in batches for group in batch for one in group.trajectories
            )
            seconds = time.perf_counter() - began
            ray.get(work)
    ray.shutdown()
    assert tokens == PRODUCERS * GROUPS_EACH * 8 * 1024
    return PRODUCERS * GROUPS_EACH / seconds


def through_buffers(lengths: np.ndarray) -> tuple[list[Group], float]:
    """As from Ray workers: through the detached buffer, then the group-aware one. Making the data is not timed."""
    groups = [make_group(number, own) for number, own in enumerate(lengths.tolist())]
    buffer = GroupBuffer(GROUP_SIZE, max_staleness=0)
    for group in groups:
        buffer.start_group(group.prompt_id, group.policy_version)
    with ThreadPoolExecutor(PRODUCERS) as producers, closing(DetachedReplayBuffer(1, limit=8)) as detached:
        detached.get_length()
        began = time.perf_counter()
        for _ in lengths:
            producers.submit(lambda: detached.append([groups.pop()]))
        for _ in lengths:
            buffer.add_group(detached.sample(timeout=60)[0])
        batch = buffer.sample_batch(len(lengths))
        return batch, time.perf_counter() - began


def step(prompts: int, shortest: int, ranks: int) -> dict[str, float]:
    """Every rank's packing is done here, one after another."""
    import torch

    from grpo import GRPOConfig
    from grpo.algorithms.advantages import AdvantageEstimator
    from grpo.algorithms.mini_batch import mini_batch
    from grpo.learner.loss import Loss
    from grpo.learner.results import ResultBuilder, join_results
    from grpo.learner.samples import SampleLimits, checked_samples, share_out
    from grpo.models.packing import pack
    from grpo.models.scores import TokenScores
    from grpo.runtime.run_folder import RunFolder
    from grpo.trainer.logs import batch_metrics, rollout_rows

    idle = peak_gb()
    lengths = np.random.default_rng(0).integers(shortest, LONGEST + 1, (prompts, GROUP_SIZE))
    groups, buffered = through_buffers(lengths)
    config = GRPOConfig()
    began = time.perf_counter()
    groups = AdvantageEstimator(config.loss, {"parity": 1})(groups)
    samples = checked_samples(mini_batch(groups, config.loss, LONGEST).samples, SampleLimits(VOCABULARY, None))
    # It has the arrays of GRPO's loss put together, and leaves out the arithmetic, which a GPU does.
    loss = Loss(lambda sample_index, advantages, length, sampler_logprobs: advantages, samples)
    parts = []
    for share in share_out(samples, ranks):
        received = pickle.loads(pickle.dumps(share)) if ranks > 1 else share
        result = ResultBuilder(list(received))
        for batch in pack(list(received.values()), TOKENS_PER_MICRO_BATCH):
            assert len(batch.tree.ids) <= TOKENS_PER_MICRO_BATCH
            nothing = torch.zeros(()).expand(batch.scored_tokens)
            result.add_scores(batch, TokenScores(nothing, nothing))
            result.add_loss(loss(batch, TokenScores(nothing, nothing)))
        parts.append(pickle.loads(pickle.dumps(result.build())))
    scored = sum(map(len, join_results(parts, len(samples)).logprobs))
    packed = time.perf_counter()
    assert scored == lengths.sum()
    with tempfile.TemporaryDirectory() as folder:
        RunFolder(folder).write_rollouts(1, rollout_rows(groups, 1, config.max_logged_tokens))
        RunFolder(folder).append_metrics(batch_metrics(groups, 1))
    times = {"buffer": buffered, "pack": packed - began, "log": time.perf_counter() - packed}
    return {"M tokens": scored / 1e6, **times, "seconds": sum(times.values()), "GB idle": idle, "GB peak": peak_gb()}


def peak_gb() -> float:
    """This process's peak, and what Ray's processes hold now."""
    children = (one for one in psutil.Process().children(recursive=True) if one.status() != psutil.STATUS_ZOMBIE)
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (own + sum(child.memory_full_info().pss for child in children)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    ranks = parser.parse_args().ranks
    print(f"detached buffer: {groups_per_second():.0f} groups/s", flush=True)
    for name, shortest in (("1 to 16,000 tokens", 1), ("all 16,000 tokens", LONGEST)):
        for prompts in (PROMPTS // 10, PROMPTS // 2, PROMPTS):
            with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
                figures = pool.submit(step, prompts, shortest, ranks).result()
            print(f"{name}, {prompts} prompts:", *(f"{key} {value:.2f}," for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
