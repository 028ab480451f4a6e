#!/bin/sh
# test_all.sh TEST_MOE runs every CUDA test under the simulator, with each family in each layout. It does so as sm_90
# with the wgmma kernel, as sm_90 and as sm_80, each under several seeds. CUDA_ATTENTION=cudnn adds cuDNN's attention.
# ARCHS and SEEDS replace the lists. Seeds 0 to 2 let each of two streams get ahead of the other; later ones are random.

# The script calls itself for each run, as `test_all.sh TEST_MOE VERDICTS TARGET SEED`.
if [ $# = 4 ]; then
    export CUDA_CROSS=1 CUDA_GEMM="${3#*:}" GPUSIM_ARCH="${3%%:*}" GPUSIM_SEED="$4"
    if log=$("$(dirname "$0")/../gpusim/run" "$1" cuda 2>&1); then
        echo passed >> "$2"
    else
        echo "$log" | grep -v '^ok '
    fi
    echo "sm_$3, seed $4: $(echo "$log" | tail -n 1)"
    exit
fi

runs=$(for target in ${ARCHS:-90:wgmma 90 80}; do for seed in ${SEEDS:-0 1 2}; do echo "$target $seed"; done; done)
verdicts=$(mktemp)
trap 'rm "$verdicts"' EXIT

# Each core takes a run, with the slowest first. That is quicker than giving all cores to each run in turn.
echo "$runs" | GPUSIM_THREADS=${GPUSIM_THREADS:-1} xargs -P "$(nproc)" -L 1 "$0" "$1" "$verdicts"

passed=$(wc -l < "$verdicts")
failed=$(($(echo "$runs" | wc -l) - passed))
echo "$passed passed, $failed failed"
[ $failed = 0 ]
