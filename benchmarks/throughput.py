"""Completion tokens per second of a whole step on a CPU, beside TRL's best and beside the machine's limits."""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import median

import torch

from benchmarks import workloads
from benchmarks.limits import Machine, phase_table, training_share
from benchmarks.measure import Result, measure
from grpo.models.hardware import DTYPES, best_precision

# For each workload: solved examples in the lead, and new tokens.
WORKLOADS = {"0-shot": (0, 128), "4-shot": (4, 64)}
TARGETS = {"bf16": {"0-shot": 3.0, "4-shot": 12.0}, "fp32": {"0-shot": 2.3, "4-shot": 7.0}}  # times TRL
TRL_PRECISIONS = {"bf16": ["pure-bf16", "bf16"], "fp32": ["fp32"]}
PEAK_GB = 5
RESULTS = Path("runs/throughput")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=TARGETS, default=best_precision(torch.device("cpu")))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, help="steps that each trainer runs")
    parser.add_argument("--repeats", type=int, default=3, help="turns that each takes; TRL repeats its best settings")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--trl-precisions", nargs="+", choices=["fp32", "bf16", "pure-bf16"])
    parser.add_argument("--trl-steps", type=int, help="if TRL is to run only the first ones")
    args = parser.parse_args()
    machine = Machine.measure("cpu", DTYPES[args.precision])
    print(f"This machine: {machine.flops_per_second / 1e9:.0f} GFLOP/s, {machine.bytes_per_second / 1e9:.1f} GB/s\n")
    problems, missed = workloads.gsm8k_problems(), False
    for name in args.workloads:
        shots, new_tokens = WORKLOADS[name]
        target = TARGETS[args.precision][name]
        workload = workloads.gsm8k(problems, shots, new_tokens, args.steps)
        trl_workload = workloads.gsm8k(problems, shots, new_tokens, args.trl_steps or args.steps)
        settings = list(product(args.trl_precisions or TRL_PRECISIONS[args.precision], args.trl_micro_batches))
        ours = []
        theirs = []
        for _ in range(args.repeats):
            ours.append(report(f"{name} grpo", measure("grpo", workload, precision=args.precision)))
            peers = {}
            for precision, size in settings:
                peer = measure("trl", trl_workload, precision=precision, micro_batch=size)
                peers[precision, size] = report(f"{name} TRL {precision} x{size}", peer)
            settings = [max(peers, key=lambda key, peers=peers: peers[key].tokens_per_second)]
            theirs.append(peers[settings[0]].tokens_per_second)
        speeds = [result.tokens_per_second for result in ours]
        ratios = [own / peer for own, peer in zip(speeds, theirs, strict=True)]
        steps = [step for result in ours for step in result.steps]
        assert not any(step["frac_reward_zero_std"] for step in steps), "a flat group was skipped"
        phases = phase_table(steps, machine)
        (results := RESULTS / args.precision).mkdir(parents=True, exist_ok=True)
        (results / f"{name}.json").write_text(json.dumps({"grpo": speeds, "TRL": theirs, "phases": phases}))
        for phase, figures in phases.items():
            print(f"  {phase:10}", *(f"{label} {seconds:6.2f}" for label, seconds in figures.items()))
        share, peak = training_share(steps, machine), max(result.peak_gb for result in ours)
        ratio, least_share = median(ratios), 0.5 if args.precision == "bf16" else 0.7
        for figure, is_met in {
            f"{ratio:.2f}x TRL's best ({min(ratios):.2f} to {max(ratios):.2f}), target {target}x": ratio >= target,
            f"training at {share:.0%} of the matmul rate, target {least_share:.0%}": share >= least_share,
            f"{peak:.2f} GB at the peak, target {PEAK_GB}": peak < PEAK_GB,
        }.items():
            missed |= not is_met
            print(f"{name}: {figure}: {'met' if is_met else 'MISSED'}", flush=True)
    raise SystemExit(missed)


def report(label: str, result: Result) -> Result:
    print(f"{label:28}{result}", flush=True)
    return result


if __name__ == "__main__":
    main()
