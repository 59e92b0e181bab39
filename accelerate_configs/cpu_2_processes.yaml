# Two real ranks on the CPU, to try a distributed run without GPUs.
# MULTI_CPU would silently start one process, so this uses the GPU launcher with the GPUs hidden.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0 # any free port
mixed_precision: "no"
