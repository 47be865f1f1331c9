# ZeRO-3 over machines. Run it on each, with --machine_rank and --main_process_ip, as slurm.sh does.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 16
num_machines: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: 'no'  # the run's `precision` decides
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
