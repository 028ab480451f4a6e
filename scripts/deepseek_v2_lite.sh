#!/bin/sh
# A model of DeepSeek-V2-Lite's shape, from fresh weights, on eight GPUs of 80 GB. Run it again to go on.
set -e
GPUS=8
EP=8             # each GPU holds an eighth of the experts
LAYERS=27        # the first has a dense MLP,
DENSE_DIM=10944  # of this width
DIM=2048
HEADS=16
KV_RANK=512      # latent attention makes k and v from a vector this wide
HEAD_DIM=128     # channels in a head of v, and those of q and k that RoPE leaves alone
ROPE_DIM=64      # further channels of q and k, which RoPE turns
EXPERTS=64       # in each other layer
TOP_K=6          # of which a token meets these,
SHARED=2         # and these besides
EXPERT_DIM=1408
VOCAB=102400
SEQ_LEN=4096
BATCH=1024       # sequences in a step: 4 million tokens
STEPS=23000      # 96 billion tokens
LR=4.2e-4
WARMUP=2000
AUX_LOSS=0.01    # the weight of the balancing loss

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" fineweb 100BT deepseek-ai/DeepSeek-V2-Lite)} # or give your own, as DATA=

exec "$here/../train_moe" --gpus $GPUS --ep $EP --data "$DATA" --out runs/deepseek_v2_lite --resume \
    --family deepseek_v2 --layers $LAYERS --dense-dim $DENSE_DIM --dim $DIM --heads $HEADS --kv-rank $KV_RANK \
    --head-dim $HEAD_DIM --rope-dim $ROPE_DIM --experts $EXPERTS --top-k $TOP_K --shared-experts $SHARED \
    --expert-dim $EXPERT_DIM --vocab $VOCAB --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --lr $LR \
    --warmup $WARMUP --aux-loss $AUX_LOSS "$@"
