#!/usr/bin/env bash
# run.sh FUZZER [libFuzzer's flags, or the absolute path of a finding to replay]
# Runs the targets in FUZZ_TARGETS one after another. Their corpora, logs and findings stay beside the fuzzer.
set -u
root=$(cd "$(dirname "$0")/../.." && pwd) here=$(cd "$(dirname "$1")" && pwd)
fuzzer=$here/$(basename "$1") fixtures=$root/dev/fixtures
shift
work=$(mktemp -d) && cd "$work" || exit 1
trap 'rm -rf "$work"' EXIT

mkdir -p model tokenizer adapter run/step-000004/trainer seeds/{json,config,safetensors,tokenizer,data,state,flags,adapter,questions}
cp -R "$fixtures/format-1/step-000004" sample && cp sample/model.safetensors model/shard || exit 1
for config in "$fixtures"/*/config.json; do cp "$config" "seeds/config/$(basename "${config%/*}")"; done
cp sample/*.json sample/trainer/*.json seeds/json
cp sample/model.safetensors seeds/safetensors
printf '\073\0\0\0\0\0\0\0%s1234' '{"a":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}  ' > seeds/safetensors/small
echo '{"weight_map": {"a": "shard", "b": "shard"}}' > seeds/safetensors/index
printf '%s\0\170\0\0\0\0\0\0\0%-120s%032d' '{"peft_type": "LORA", "base_model_name_or_path": "sample", "r": 1, "use_rslora": true}' \
    '{"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight":{"dtype":"F32","shape":[1,8],"data_offsets":[0,32]}}' 0 > seeds/adapter/small
cp sample/trainer/*.json "$fixtures/format-1/log.jsonl" seeds/state
echo '{"run_id": 2, "run_ids": [1, 2], "found_at": 4}' > seeds/state/history
sed -e 's/"data_tokens"/"sources": [{"data_tokens": 9, "data_digest": 1, "train_tokens": 8, "share": 1, "position": 3, "mixed": 2}], &/' \
    -e 's/"val_data"/"mix": ["3:a", "0.5:b"], "mix_paths": ["a", "b"], &/' sample/trainer/state.json > seeds/state/mixture
cp sample/tokenizer.json seeds/tokenizer
printf '%s\0%s' '{"added_tokens": [{"id": 4, "content": "</s>", "normalized": true}], "normalizer": {"type": "NFC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]},
"post_processor": {"single": [{"SpecialToken": {"id": "</s>"}}]},
"model": {"ignore_merges": true, "vocab": {"t": 0, "e": 1, "te": 2, "Ġ": 3}, "merges": [["t", "e"]]}}' \
    '{"eos_token": {"content": "</s>"}, "added_tokens_decoder": {"5": {"content": "type"}}}' > seeds/tokenizer/small
cat > seeds/tokenizer/split << 'END'
{"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex":
"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
{"type": "ByteLevel", "use_regex": false}]}, "model": {"vocab": {"<eos>": 0, "s": 1, "ss": 2}, "merges": ["s s"]}}
END
printf '\010A text,\r\nwith <|endoftext|> in it: 12 \303\251.' > seeds/data/text
printf '\000\377\376a\000\r\000\n\000\075\330\000\336' > seeds/data/utf16
printf '\011%s\n\n%s\n' '{"text": "a\n\ud83d\ude00", "n": [NaN]}' '{"text": null}' > seeds/data/jsonl
printf '\031%s\n%s\n' '{"prompt": "a b", "completion": "c"}' '{"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0]}' > seeds/data/examples
printf '\021%s\n' '{"messages": [{"role": "assistant", "content": "a"}]}' > seeds/data/chat
printf '\003\001\000\002\000\003\000\004\000' > seeds/data/bare
printf '\014\223NUMPY\001\000\072\000%s\n\001\000\002\000' "{'descr': '<u2', 'fortran_order': False, 'shape': (1, 2)}" > seeds/data/npy
{ printf '\013' && cat "$fixtures/format-1/shards/shard-000000.bin"; } > seeds/data/shard
printf '\001%s\n%s\n' '{"ctx": "a ", "endings": ["b", "c d"], "label": 1}' \
    '{"activity_label": "A", "ctx_a": "b [title] c", "ctx_b": "d", "ctx": "", "endings": ["[x] e", "f"], "label": "0"}' > seeds/questions/both
printf '%s\0' --family glm4_moe --experts=16 --top-k 4 --gpus 4 --ep 2 --lr 1e-3 --recompute --prompt a > seeds/flags/model
printf '%s\0' --init sample --tokenizer sample --steps 0 --seq-len auto --out run > seeds/flags/init
printf '%s\0' --mix 3:a --mix=0.5:b:c --mix 0:d --resume-from sample --out branch --new-data --steps 9 > seeds/flags/branch

# The words that the parsers look for, and numbers at their edges.
{
    grep -ohE '"[A-Za-z0-9_.<>|/-]{2,32}"' "$root"/moe/{checkpoint,data}/*.h "$root"/moe/run/{options,trainer_state}.h "$root"/tokenizer/*.h
    printf '"%s"\n' null true false 1024 131072 16777216 2147483648 9007199254740992 1e308 1e999 -1 '\\u0000' '\\ud800'
    sed -n 's/^ *{"\([a-z0-9-]*\)", .*AT(.*/"--\1\\x00"/p' "$root/moe/run/options.h"
} | sort -u > words

export ASAN_OPTIONS=quarantine_size_mb=64 # so that the memory cap is on the parser
passed=0 failed=0
for target in ${FUZZ_TARGETS:-json config safetensors tokenizer data state flags adapter questions}; do
    corpus=("$here/corpus/$target" "seeds/$target") log=$here/$target.log
    mkdir -p "${corpus[0]}"
    [ -f "${*: -1}" ] && corpus=()
    if FUZZ_TARGET=$target TMPDIR=$work "$fuzzer" -seed=1 -dict=words -timeout=10 -rss_limit_mb=1000 -close_fd_mask=1 \
        -artifact_prefix="$here/$target-" "$@" ${corpus[@]+"${corpus[@]}"} 2> "$log"; then
        echo "ok   $target: $(grep -E 'DONE|Executed' "$log")" && passed=$((passed + 1))
    else
        tail -n 50 "$log" && echo "FAIL $target" && failed=$((failed + 1))
    fi
done
echo "$passed passed, $failed failed"
[ $failed = 0 ]
