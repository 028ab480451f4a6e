#!/bin/sh
# An MoE with about the work of GPT-2 small for each token, on one GPU of 24 GB or more. Run it again to go on.
set -e
LAYERS=12
DIM=768
HEADS=12
EXPERTS=32      # in each layer
TOP_K=4         # of which a token meets these
EXPERT_DIM=512  # so that four do the work of GPT-2's MLP
VOCAB=50304     # GPT-2's 50257, rounded up
SEQ_LEN=1024
BATCH=512       # sequences in a step: half a million tokens
STEPS=19000     # 10 billion tokens
LR=6e-4
WARMUP=700

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" fineweb 10BT openai-community/gpt2)} # or give your own, as DATA=

exec "$here/../train_moe" --device cuda --data "$DATA" --out runs/gpt2_moe --resume --layers $LAYERS --dim $DIM \
    --heads $HEADS --kv-heads $HEADS --experts $EXPERTS --top-k $TOP_K --expert-dim $EXPERT_DIM --vocab $VOCAB \
    --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --lr $LR --warmup $WARMUP "$@"
