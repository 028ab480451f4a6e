#!/bin/sh
# DeepSeek-V3's architecture at a laptop's size learns Shakespeare, byte by byte. It has latent attention, a sigmoid
# router with groups and a selection bias, and a shared expert. It lacks V3's multi-token prediction.
set -e
LAYERS=4         # the first has a dense MLP
DIM=128
HEADS=4
Q_RANK=64        # latent attention makes q from a vector this wide,
KV_RANK=32       # and k and v from one this wide
HEAD_DIM=32      # channels in a head of v, and those of q and k that RoPE leaves alone
ROPE_DIM=16      # further channels of q and k, which RoPE turns
EXPERTS=32       # in each other layer,
EXPERT_GROUPS=4  # in this many groups
TOP_GROUPS=2     # a token chooses these groups,
TOP_K=4          # and in them these experts; it also meets a shared one
EXPERT_DIM=48
SEQ_LEN=128      # bytes in a sequence
BATCH=16         # sequences in a step
STEPS=600

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" shakespeare)} # or give your own, as DATA=

exec "$here/../train_moe" --device cpu --data "$DATA" --family deepseek_v3 --layers $LAYERS --dim $DIM --heads $HEADS \
    --q-rank $Q_RANK --kv-rank $KV_RANK --head-dim $HEAD_DIM --rope-dim $ROPE_DIM --experts $EXPERTS \
    --expert-groups $EXPERT_GROUPS --top-groups $TOP_GROUPS --top-k $TOP_K --expert-dim $EXPERT_DIM \
    --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --prompt "ROMEO:" "$@"
