#!/bin/sh
# A small MoE learns Shakespeare, byte by byte, in seconds: to a validation loss below nanoGPT's 1.88 on a CPU.
# Further flags go on to train_moe; `--layers 4 --dim 128 --steps 3000` is better, in a minute or two.
set -e
LAYERS=2      # transformer layers
DIM=64        # their width
EXPERTS=8     # in each layer
TOP_K=2       # of which a token meets these
SEQ_LEN=64    # bytes in a sequence
BATCH=12      # sequences in a step
STEPS=900

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" shakespeare)} # or give your own: DATA=book.txt scripts/shakespeare.sh

exec "$here/../train_moe" --data "$DATA" --layers $LAYERS --dim $DIM --experts $EXPERTS --top-k $TOP_K \
    --tie-embeddings --seq-len $SEQ_LEN --batch $BATCH --steps $STEPS --prompt "ROMEO:" "$@"
