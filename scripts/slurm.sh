#!/bin/sh
# A model of Qwen3-30B-A3B's shape over many nodes: `sbatch scripts/slurm.sh`, from the folder that has train_moe.
# Ten minutes before its time is up the ranks are signalled. They save and exit with 75, and the job queues up again.
# If compute nodes cannot download, first run the data.sh command below where you can.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -e
EP=8             # the GPUs of a node, so that tokens never cross the network
LAYERS=48
DIM=2048
HEADS=32
KV_HEADS=4
HEAD_DIM=128
EXPERTS=128      # in each layer
TOP_K=8          # of which a token meets these
EXPERT_DIM=768
VOCAB=151936
SEQ_LEN=4096
BATCH=1024       # sequences in a step, over all nodes: 4 million tokens
STEPS=23000      # 96 billion tokens
LR=3e-4

DATA=${DATA:-$(scripts/data.sh fineweb 100BT Qwen/Qwen3-30B-A3B)} # or give your own, as DATA=
trap '[ $? != 75 ] || scontrol requeue "$SLURM_JOB_ID"' EXIT

srun ./train_moe --device cuda --ep $EP --data "$DATA" --out runs/slurm --resume --layers $LAYERS --dim $DIM \
    --heads $HEADS --kv-heads $KV_HEADS --head-dim $HEAD_DIM --experts $EXPERTS --top-k $TOP_K --expert-dim $EXPERT_DIM \
    --vocab $VOCAB --rope-theta 1e6 --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --lr $LR "$@"
