#!/bin/sh
# A model of OLMoE-1B-7B's shape, from fresh weights, on eight GPUs of 80 GB. Run it again to go on.
set -e
GPUS=8
EP=1             # it fits with all experts on every GPU, so no token need travel
LAYERS=16
DIM=2048
HEADS=16
EXPERTS=64       # in each layer
TOP_K=8          # of which a token meets these
EXPERT_DIM=1024
VOCAB=50304
SEQ_LEN=4096
BATCH=1024       # sequences in a step: 4 million tokens
STEPS=23000      # 96 billion tokens
LR=4e-4
WARMUP=2500
AUX_LOSS=0.01    # the weight of the balancing loss

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" fineweb 100BT allenai/OLMoE-1B-7B-0924)} # or give your own, as DATA=

exec "$here/../train_moe" --gpus $GPUS --ep $EP --data "$DATA" --out runs/olmoe --resume --family olmoe \
    --layers $LAYERS --dim $DIM --heads $HEADS --kv-heads $HEADS --experts $EXPERTS --top-k $TOP_K \
    --expert-dim $EXPERT_DIM --vocab $VOCAB --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --lr $LR \
    --warmup $WARMUP --schedule cosine --aux-loss $AUX_LOSS "$@"
