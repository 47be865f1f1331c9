# Two ranks on a CPU under ZeRO-3.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: 'no'  # the run's `precision` decides
deepspeed_config:
  zero_stage: 3
