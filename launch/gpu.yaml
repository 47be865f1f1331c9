# One GPU for the learner. vLLM takes the others, or shares this one.
compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_processes: 1
num_machines: 1
mixed_precision: 'no'  # the run's `precision` decides
