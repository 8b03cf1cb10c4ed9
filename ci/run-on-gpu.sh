#!/usr/bin/env bash
# Runs the GPU tests and the benchmark that `cargo xtask gpu-bundle` packed beside this script.
# It needs NVIDIA's driver and NCCL: on the loader's path, in C10D_NCCL_LIBRARY, or in a Python wheel.
set -euo pipefail
cd "$(dirname "$0")"

if [ -z "${C10D_NCCL_LIBRARY:-}" ]; then
    find_wheel='import nvidia.nccl as nccl; print(list(nccl.__path__)[0] + "/lib/libnccl.so.2")'
    C10D_NCCL_LIBRARY=$(python3 -c "$find_wheel" 2> /dev/null || true)
fi
export C10D_NCCL_LIBRARY C10D_BACKEND=nccl NCCL_SOCKET_IFNAME=lo NCCL_MULTI_RANK_GPU_ENABLE=1

./c10d doctor
./gpu-tests --ignored gpu::one_rank
./c10d bench all_reduce -n 1 -f 16

# Only newer versions of NCCL let two ranks share a GPU, and the others say so.
if ! report=$(NCCL_DEBUG=WARN ./c10d run -n 2 ./c10d doctor 2>&1); then
    echo "$report"
    grep -qi 'duplicate gpu\|same.*device' <<< "$report"
    echo "SKIPPED two ranks: there is one GPU, and this NCCL will not share it"
    exit
fi
./gpu-tests --ignored --test-threads=1 gpu::two_ranks
./c10d bench all_reduce -n 2 -f 16
