"""Our token ids against the tokenizers library's. Needs `make moe_tokenize`, and the hub for two tokenizers."""

import json
import random
import sys
import unicodedata

import numpy as np
import pytest
import unicodedata2
from huggingface_hub import hf_hub_download
from support import ROOT, TEXT, TOKENIZER, run
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPACES = "\t\n\v\f\r \x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
# Random texts are made of these pieces: words, contractions, numbers, punctuation, spaces and special tokens.
PIECES = [
    *[
        "the",
        " the",
        "The",
        "of",
        " and",
        "tokenizer",
        "naïve",
        "Straße",
        "привет",
        " мир",
        "中文字",
        "한국어",
        "हिन्दी",
        "عربي",
    ],
    *["'s", "'S", "'t", "'re", "'RE", "'Ve", "'ll", "'lL", "'d", "'m", "'ſ", "'", "''", "’s", " 's"],
    *["0", "7", "42", "2026", "1234567", " 1", "٣٤", "²", "Ⅷ", "½", "3.14"],
    *[
        ".",
        ",",
        "...",
        "?!",
        " (",
        ")",
        "-",
        "_",
        "$",
        "\\",
        '"',
        "\0",
        "\x7f",
        "\xad",
        "\u0301",
        "😀",
        "👩‍👩‍👧",
        "\ufffd",
    ],
    *[" ", " ", " ", "  ", "   ", " " * 30, "\n", "\n\n", "\r\n", " \n", "\n ", *SPACES],
    *["<|endoftext|>", "<|im_start|>", "<|end_of_text|>", "<think>", "|||IP_ADDRESS|||", "<|", "|>", "<|endoftext"],
]
ASSIGNED = [chr(c) for c in range(0x110000) if unicodedata2.category(chr(c)) not in ("Cn", "Cs", "Co")]


def awkward_texts(seed, count):
    rng = random.Random(seed)
    parts = (rng.choices(PIECES + rng.sample(ASSIGNED, 12), k=rng.randint(1, 60)) for _ in range(count))
    return ["".join(part) for part in parts]


def moe_tokenize(*words, status=0):
    return run([TOKENIZER, *words], status=status)


def our_ids(tokenizer, source, out):
    moe_tokenize("encode", "--tokenizer", tokenizer, "--out", out, source)
    shard = out / "shard-000000.bin"
    return np.fromfile(shard, "<u2" if np.fromfile(shard, "<i4", 2)[1] == 1 else "<u4", offset=1024).tolist()


def built(kind, path):
    """Trains a small tokenizer with the same pipeline as the real one of this kind, and saves it at `path`."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama3", "glm4")))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "olmoe")
    if kind != "olmoe":
        split = pre_tokenizers.Split(Regex(LLAMA3.replace("{1,3}", "") if kind == "qwen3" else LLAMA3), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    if kind in ("olmoe", "qwen3"):
        tokenizer.normalizer = normalizers.NFC()
    alphabet = [] if kind == "olmoe" else pre_tokenizers.ByteLevel.alphabet()  # so that it lacks some bytes
    tokenizer.train_from_iterator(
        awkward_texts(1, 3000), trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet)
    )
    file = json.loads(tokenizer.to_str())
    if kind in ("llama3", "glm4"):  # tokens that no merge leads to
        del file["model"]["merges"][-300:]
    if kind == "llama3":
        file["model"]["merges"] = [" ".join(merge) for merge in file["model"]["merges"]]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    if kind == "olmoe":
        tokenizer.add_tokens(["|||IP_ADDRESS|||", *(" " * n for n in range(2, 25))])
    if kind == "qwen3":
        tokenizer.add_tokens([AddedToken("<think>", normalized=False), AddedToken("|>the")])
    tokenizer.add_special_tokens(["<|end_of_text|>" if kind == "llama3" else "<|endoftext|>", "<|im_start|>"])
    if kind == "llama3":
        start = ("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))
        tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[start])
    path.write_text(json.dumps({**json.loads(tokenizer.to_str()), "model": file["model"]}, ensure_ascii=kind == "glm4"))
    return path


def tokenizer_file(kind, folder):
    if "/" in kind:
        return hf_hub_download(kind, "tokenizer.json")
    if kind != "ours":
        return built(kind, folder / "built.json")
    (folder / "train.txt").write_text("".join(awkward_texts(1, 3000)).replace("\0", ""))
    moe_tokenize("train", "--vocab", 3000, "--out", folder / "ours.json", folder / "train.txt")
    return folder / "ours.json"


@pytest.mark.parametrize(
    "kind", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "olmoe", "llama3", "qwen3", "glm4", "ours"]
)
def test_same_ids(kind, tmp_path):
    path = tokenizer_file(kind, tmp_path)
    theirs = Tokenizer.from_file(str(path))
    end = theirs.token_to_id("<|end_of_text|>" if kind == "llama3" else "<|endoftext|>")
    texts = awkward_texts(2, 4000)
    texts += ["".join(f"a{c}1{c} {c}." for c in ASSIGNED[i : i + 5000 : 5]) for i in range(0, len(ASSIGNED), 5000)]
    # The last text is long, and is also given as a plain file, which we read in chunks.
    texts.append("x" * 5000 + "".join(texts[:4000] * 2).replace("\r\n", "\n"))
    if theirs.normalizer:
        texts = [theirs.normalizer.normalize_str(unicodedata.normalize("NFC", text)) for text in texts]
    want = [[*encoding.ids, end] for encoding in theirs.encode_batch(texts)]

    (tmp_path / "texts").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    got, at = our_ids(path, tmp_path / "texts", tmp_path / "lines"), 0
    for text, ids in zip(texts, want, strict=True):
        assert got[at : at + len(ids)] == ids, repr(text[:300])
        at += len(ids)
    assert at == len(got)

    (tmp_path / "long").write_bytes(texts[-1].replace("\r\n", "\r\r\n").encode())
    assert our_ids(path, tmp_path / "long", tmp_path / "whole") == want[-1]
    decoded = moe_tokenize("decode", "--tokenizer", path, tmp_path / "whole").stdout
    assert decoded == theirs.decode(want[-1], skip_special_tokens=False)


def text_of_many_words():
    """The tests' text has so few words that each would become one token. This joins them in pairs, by Zipf's law."""
    rng = random.Random(1)
    words = sorted(set(TEXT.read_text().split()))
    compounds = [rng.choice(words) + rng.choice(words) for _ in range(5000)]
    return " ".join(rng.choices(compounds, [1 / rank for rank in range(1, len(compounds) + 1)], k=40000))


def test_training_compresses_as_well(tmp_path):
    text = text_of_many_words()
    (tmp_path / "text").write_text(text)
    moe_tokenize("train", "--vocab", 2000, "--out", tmp_path / "ours.json", tmp_path / "text")
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=1999, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    )
    ours = our_ids(tmp_path / "ours.json", tmp_path / "text", tmp_path / "out")
    assert len(ours) == pytest.approx(len(theirs.encode(text).ids), rel=0.002)


def test_other_pipelines_go_through_python(tmp_path):
    """Each is close to one that we run ourselves, and must not be taken for it."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    lines = pre_tokenizers.Split(Regex("[\r\n]"), "isolated")
    tokenizer = Tokenizer.from_file(str(built("glm4", tmp_path / "t.json")))
    for i, steps in enumerate(([lines, pre_tokenizers.Digits(), byte_level], [lines, byte_level], [byte_level])):
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.save(str(tmp_path / "t.json"))
        want = [*tokenizer.encode(TEXT.read_text()).ids, tokenizer.token_to_id("<|endoftext|>")]
        assert our_ids(tmp_path / "t.json", TEXT, tmp_path / f"out{i}") == want


def test_unicode_table_is_what_its_script_prints():
    table = run([sys.executable, ROOT / "dev/tools/make_unicode.py"]).stdout
    assert table == (ROOT / "tokenizer/unicode.h").read_text()
