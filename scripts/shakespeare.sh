#!/bin/sh
# A small MoE learns Shakespeare, byte by byte, on a laptop. Further flags go on to train_moe.
set -e
LAYERS=4      # transformer layers
DIM=128       # their width
EXPERTS=8     # in each layer
TOP_K=2       # of which a token meets these
SEQ_LEN=128   # bytes in a sequence
BATCH=16      # sequences in a step
STEPS=600
LR=4e-3       # the peak learning rate

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" shakespeare)} # or give your own: DATA=book.txt scripts/shakespeare.sh

exec "$here/../train_moe" --data "$DATA" --layers $LAYERS --dim $DIM --experts $EXPERTS --top-k $TOP_K \
    --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --lr $LR --prompt "ROMEO:" "$@"
