# Two ranks on a CPU. The type is MULTI_GPU because MULTI_CPU starts only one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
main_process_port: 0  # any free one
mixed_precision: 'no'  # the run's `precision` decides
