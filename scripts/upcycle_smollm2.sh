#!/bin/sh
# Turns SmolLM2-135M-Instruct into an MoE, and trains that on Shakespeare. It needs 13 GB of memory, and 9 GB of disk.
set -e
EXPERTS=8         # copies of each layer's MLP
TOP_K=2           # of which a token meets these
SEQ_LEN=128
BATCH=4           # sequences in a step
STEPS=30
LR=2e-4
EVAL_TOKENS=2048

here=$(dirname "$0")
DATA=${DATA:-$("$here/data.sh" shakespeare)} # or give your own, as DATA=
MODEL=${MODEL:-$("$here/data.sh" model HuggingFaceTB/SmolLM2-135M-Instruct)} # or any llama or qwen3 folder, as MODEL=

exec "$here/../train_moe" --init "$MODEL" --experts $EXPERTS --top-k $TOP_K --data "$DATA" --seq-len $SEQ_LEN \
    --batch $BATCH --steps $STEPS --lr $LR --warmup 5 --eval-every 10 --eval-tokens $EVAL_TOKENS --prompt "ROMEO:" \
    --sample-tokens 40 "$@"
