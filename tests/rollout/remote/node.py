"""python node.py ADDRESS HEAD: a Ray node that, like the one grpo starts, looks for no address and no cloud."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

address, head = sys.argv[1:]
is_head = head.startswith(f"{address}:")
role = {"gcs_server_port": int(head.rpartition(":")[2])} if is_head else {"gcs_address": head}
resources = {"TPU": 0, "rollout": 0 if is_head else 2}
sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 2**29}
node = Node(RayParams(node_ip_address=address, include_dashboard=False, resources=resources, **role, **sizes), is_head)
print("ready", flush=True)
signal.pause()
