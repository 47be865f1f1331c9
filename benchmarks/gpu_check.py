"""Settles a GPU with no network: its tests, bf16 parity, its overheads, and a step beside TRL's."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
_LIBRARIES = ("torch", "transformers", "accelerate", "trl", "vllm", "deepspeed")
_PYTEST = ["gpu", "pytest", "xdist", "hypothesis"]
_SIDE_BY_SIDE = ["--numprocesses=logical", "--maxprocesses=12", "--dist=worksteal"]
_CUDA_TESTS = [
    "tests/models",
    "tests/learner",
    "tests/rollout/engines",
    "tests/rewards/test_classifier.py",
    "tests/faults/test_background.py",
]
_RANK_TESTS = ["tests/ranks/test_shards.py", "tests/ranks/test_memory.py"]
_VLLM_TESTS = ["tests/rollout/engines/vllm/test_managed.py", "tests/rollout/engines/vllm/test_sharing.py"]
# In order: each stage's needs and its seconds at most. A test stage also has its arguments for pytest.
STAGES: dict[str, tuple[list[str], int, list[str]]] = {
    "tests": (_PYTEST, 900, [*_CUDA_TESTS, "-k", "cuda", *_SIDE_BY_SIDE]),
    "rank-tests": ([*_PYTEST, "deepspeed"], 300, [*_RANK_TESTS, "-k", "cuda", *_SIDE_BY_SIDE]),
    "sac-tests": (
        [*_PYTEST, "rsl_rl"],
        180,
        ["tests/control/test_sac.py", "tests/control/test_runner.py", "tests/control/test_on_a_gpu.py", "-k", "cuda"],
    ),
    "model": ([], 180, []),
    "grpo": ([], 180, []),
    "long": ([], 120, []),
    "overheads": ([], 120, []),
    "grpo-lora": ([], 180, []),
    "grpo-qlora": (["bitsandbytes"], 180, []),
    "sharing": ([], 240, []),
    "trl": (["trl"], 480, []),
    "grpo-vllm": (["gpu", "vllm"], 150, []),
    "trl-vllm": (["gpu", "vllm", "trl"], 150, []),
    "vllm-tests": (["gpu", "vllm", "pytest"], 900, [*_VLLM_TESTS, "-k", "gpu"]),
    "deepspeed-tests": (["gpu", "deepspeed", "pytest"], 900, ["tests/ranks/test_gradients.py", "-k", "zero"]),
    "fsdp-tests": (["gpu", "pytest"], 900, ["tests/ranks/test_gradients.py", "-k", "fsdp"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="a two-layer model, which a CPU can run")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("PyTorch sees no CUDA GPU. --tiny runs without one.")
    versions = {one.name: one.version for one in distributions() if one.name in _LIBRARIES}
    results: dict[str, Any] = {"format_version": 1, "python": sys.version.split()[0], "versions": versions}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in STAGES if name in ("model", *args.stages)):
            results[name] = run_stage(name, Path(folder), args.tiny)
            print(f"{name}: {json.dumps(results[name])}", flush=True)
            results["times_trl"] = ratios(results)
            args.output.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Tokens a second over TRL's: {results['times_trl']}. The results are in {args.output}.")
    raise SystemExit(any("failed" in results.get(name, {}) for name in STAGES))


def run_stage(name: str, folder: Path, tiny: bool) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang costs only that stage."""
    needs, seconds, tests = STAGES[name]
    if missing := [need for need in needs if not is_here(need)]:
        return {"skipped": f"needs {', '.join(missing)}"}
    size = "tiny" if tiny else "full"
    command = ["pytest", "-q", *tests] if tests else ["benchmarks.gpu_stages", name, str(folder), size]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    if "--numprocesses=logical" in tests:  # or each of them would start a thread for every core
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if not tests:
        environment["USE_HUB_KERNELS"] = "NO"  # transformers would fetch them for TRL's model
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with (log := folder / f"{name}.log").open("wb") as output:
        options: dict[str, Any] = {"stdout": output, "stderr": output, "cwd": ROOT, "start_new_session": True}
        child = subprocess.Popen([sys.executable, "-m", *command], env=environment, **options)
        try:
            failure = child.wait(seconds) and f"exit status {child.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"not done in {seconds:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    lines = log.read_text(errors="replace").splitlines()
    if failure:
        return {"failed": failure, "output": lines[-40:]}
    if tests:
        return {"summary": lines[-1], "left_out": [line for line in lines if line.startswith("SKIPPED")]}
    figures = json.loads((folder / f"{name}.json").read_text())
    if fallbacks := [line for line in lines if "failed its check" in line or "takes the plain path" in line]:
        figures |= {"failed": "a kernel or the fast path was not used", "output": fallbacks}
    return figures


def is_here(need: str) -> bool:
    if need == "gpu":
        return torch.cuda.is_available()
    return bool(find_spec(need)) and (need != "vllm" or bool(shutil.which("vllm")))


def ratios(results: dict[str, Any]) -> dict[str, float]:
    """Like engine against like."""
    speeds = {name: results.get(name, {}).get("tokens_per_second") for name in STAGES}
    pairs = {"local": ("grpo", "trl"), "vllm": ("grpo-vllm", "trl-vllm")}
    return {kind: speeds[ours] / speeds[peer] for kind, (ours, peer) in pairs.items() if speeds[ours] and speeds[peer]}


if __name__ == "__main__":
    main()
