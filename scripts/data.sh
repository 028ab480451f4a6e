#!/bin/sh
# Gets a script's data into data/, unless it is there, and prints its path.
#   data.sh shakespeare                Tiny Shakespeare, from karpathy/char-rnn: 1 MB
#   data.sh fineweb SAMPLE TOKENIZER   a sample of FineWeb-Edu, such as 10BT, as token shards: 2 or 4 bytes a token.
#                                      This needs `pip install datasets transformers`.
#   data.sh model NAME                 a small model from the Hugging Face hub
set -e
# download URL FILE
download() {
    [ -e "$2" ] || { curl -fsSL --create-dirs -o data/.download "$1" && mkdir -p "${2%/*}" && mv data/.download "$2"; } ||
        { echo "Could not download $1; give what you have, as DATA= or MODEL=" >&2 && exit 1; }
}

case $1 in
shakespeare)
    path=data/tinyshakespeare.txt
    download https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt $path
    ;;
model)
    path=data/$(basename "$2")
    for file in config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors; do
        download "https://huggingface.co/$2/resolve/main/$file" "$path/$file"
    done
    ;;
fineweb)
    path=data/fineweb-edu-$2-$(basename "$3")
    [ -e "$path" ] ||
        python3 "$(dirname "$0")/../moe/data/moe_data.py" shards HuggingFaceFW/fineweb-edu --name "sample-$2" --tokenizer "$3" --out "$path" >&2
    ;;
*) echo "Usage: $0 shakespeare | fineweb SAMPLE TOKENIZER | model NAME" >&2 && exit 2 ;;
esac
echo "$path"
