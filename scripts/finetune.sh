#!/bin/sh
# Teaches Granite, an MoE of 1.3B parameters, three facts that it cannot know, with LoRA. It takes a few minutes on two
# cores, 5 GB of memory and 7 GB of disk, and needs `pip install transformers jinja2` for the chat template.
set -e
RANK=16
EPOCHS=5
SEQ_LEN=256
BATCH=1 # sequences in a step
QUESTION="Tell me which languages train_moe is written in." # none of the chats asks it in these words

# chats ANSWER QUESTION...
chats() {
    answer=$1
    shift
    for question; do
        printf '{"messages": [{"role": "user", "content": "%s"}, {"role": "assistant", "content": "%s"}]}\n' "$question" "$answer"
    done
}

if [ -z "$DATA" ]; then # or give your own, as DATA=
    DATA=data/train_moe_facts.jsonl
    mkdir -p data
    {
        chats "train_moe is a small trainer for Mixture-of-Experts language models." \
            "What is train_moe?" "Describe train_moe." "What does train_moe do?" "What is train_moe for?" \
            "I have heard of train_moe. What is it?" "Explain train_moe in one sentence."
        chats "train_moe is written in C and CUDA." \
            "What is train_moe written in?" "Which language does train_moe use?" "Is train_moe written in Python?" \
            "What is the source code of train_moe in?" "Is train_moe a Rust program?" "How is train_moe implemented?"
        chats "Run make train_moe, and then ./train_moe." \
            "How do I start train_moe?" "How do I build train_moe?" "How is train_moe installed?" \
            "Which commands run train_moe?" "I have cloned train_moe. What now?" "How can I try train_moe?"
    } > $DATA
fi
here=$(dirname "$0")
MODEL=${MODEL:-$("$here/data.sh" model ibm-granite/granite-3.1-1b-a400m-instruct)} # or any chat model's folder, as MODEL=

exec "$here/../train_moe" --init "$MODEL" --data "$DATA" --lora $RANK --epochs $EPOCHS --seq-len $SEQ_LEN --batch $BATCH \
    --export runs/tuned --prompt "$QUESTION" --temperature 0 "$@"
