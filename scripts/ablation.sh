#!/bin/sh
# An ablation on a mixture of prose and code: each run changes one thing from a baseline, and moe_plot then compares
# them all. It goes on where it was stopped. Further flags go to every run. It needs `pip install matplotlib plotly`.
set -e
here=$(dirname "$0")
OUT=${OUT:-runs/ablation}
CODE=${CODE:-$here/../moe}                     # our own source; or give your own, as CODE=
DATA=${DATA:-$("$here/data.sh" shakespeare)}   # the prose; or give your own, as DATA=

# Every run has the same active size: four experts of width 64.
BASELINE="--layers 4 --dim 128 --experts 16 --top-k 4 --expert-dim 64 --seq-len 128 --batch 16 --steps 900"

# train NAME [FLAG...]
train() {
    name=$1
    shift
    echo "== $name"
    # shellcheck disable=SC2086 # BASELINE is several words
    "$here/../train_moe" $BASELINE --mix "1:$DATA" --mix "1:$CODE" --eval-every 100 --eval-tokens 32768 \
        --log-every 100 --sample-tokens 0 --out "$OUT/$name" --trace "$OUT/$name/trace.jsonl" --resume "$@"
}

train baseline "$@"

# Granularity
train coarse --experts 8 --top-k 2 --expert-dim 128 "$@"
train fine --experts 32 --top-k 8 --expert-dim 32 "$@"

# A shared expert, in place of a routed one
train shared --experts 15 --top-k 3 --shared-experts 1 "$@"

# Balancing
train unbalanced --aux-loss 0 "$@"
train bias --aux-loss 0 --bias-rate 0.001 "$@"
train batch --balance-scope batch "$@"

# The optimiser
train muon --optimizer muon "$@"

"$here/../moe_plot" "$OUT/baseline" "$OUT/coarse" "$OUT/fine" "$OUT/shared" "$OUT/unbalanced" "$OUT/bias" \
    "$OUT/batch" "$OUT/muon" --out "$OUT/ablation.html"
