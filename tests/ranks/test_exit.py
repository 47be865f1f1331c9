import sys

from tests.ranks.launching import run

# Gloo's threads get a core, and the interpreter's lock, only when nothing else wants them, as on a busy machine.
THREE_STARVED_RANKS = """
import os, sys
import torch.distributed as dist
from grpo.runtime.ranks import Ranks

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
children = []
for rank in range(3):
    if child := os.fork():
        children.append(child)
        continue
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    ranks = Ranks(is_distributed=True)
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(0.1)
    ranks.lead(lambda: None)
    sys.exit()
print("statuses", [os.waitpid(child, 0)[1] for child in children])
"""


def test_ranks_that_exit_straight_after_their_last_message_do_not_abort(tmp_path):
    assert "statuses [0, 0, 0]" in run([sys.executable, "-c", THREE_STARVED_RANKS], tmp_path)
