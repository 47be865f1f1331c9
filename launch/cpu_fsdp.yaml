# Two ranks on a CPU under FSDP2.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: 'no'  # the run's `precision` decides
fsdp_config:
  fsdp_version: 2
  fsdp_cpu_ram_efficient_loading: false  # grpo reads each rank's shard itself
