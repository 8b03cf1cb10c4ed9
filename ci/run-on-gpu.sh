#!/usr/bin/env bash
# Runs the GPU tests and the benchmark that `cargo xtask gpu-bundle` packed beside this script.
# It needs NVIDIA's driver and NCCL: on the loader's path, in C10D_NCCL_LIBRARY, or in a Python wheel.
set -euo pipefail
cd "$(dirname "$0")"

if [ -z "${C10D_NCCL_LIBRARY:-}" ]; then
    find_wheel='import nvidia.nccl as nccl; print(list(nccl.__path__)[0] + "/lib/libnccl.so.2")'
    C10D_NCCL_LIBRARY=$(python3 -c "$find_wheel" 2> /dev/null || true)
fi
export C10D_NCCL_LIBRARY C10D_BACKEND=nccl NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1

./c10d doctor
./gpu-tests --ignored --test-threads=1 gpu::
./c10d bench all_reduce --device -n 1 -f 16

# NCCL lets two ranks share a GPU only if it takes them for two hosts. Their times then mean nothing.
gpus=$(nvidia-smi --list-gpus | wc -l)
if [ "$gpus" -lt 2 ]; then
    ./c10d run -n 2 sh -c 'NCCL_HOSTID=$RANK exec ./c10d bench all_reduce --device -f 16 -e 16M'
else
    ./c10d bench all_reduce --device -n "$gpus" -f 4 -b 4K -e 1G
fi
