"""transformers loads our checkpoints, and we load its. Run `make test_moe` first.

The tests with "export" in their names pass under transformers 4 as well.
"""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_model
from support import MPIRUN, PROGRAMS, ROOT, TEXT, TRAINER, families, log_records, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SHORT_TEXT = TEXT.read_text()[:1000] + "naïve 😀 <|endoftext|> 日本語\n"
SEQ_LEN = 24
SHAPE = "--layers 3 --dim 24 --heads 4 --kv-heads 2 --experts 6 --top-k 3 --expert-dim 12 --rope-theta 321"

# Every family in --help is tested. These flags give some of them a less usual shape.
UNUSUAL = {
    "qwen3_moe": "--head-dim 10 --vocab 300",
    "mixtral": "--head-dim 8 --tie-embeddings",
    "olmoe": "--top-k 1",
    "deepseek_moe": "--shared-experts 2 --dense-dim 14",
    "glm4_moe": "--routed-scale 2 --bias-rate 0.02 --dense-layers 2 --head-dim 8",
}
FAMILIES = {family: f"--family {family} {UNUSUAL.get(family, '')}" for family in families()}
MODELS = FAMILIES | {
    "qwen3_moe, a dense layer": "--dense-layers 1 --dense-dim 14 --heads 5 --kv-heads 1 --head-dim 4",
    "deepseek_moe, nothing shared": "--family deepseek_moe --shared-experts 0 --dense-layers 0",
    "glm4_moe, nothing shared": "--family glm4_moe --shared-experts 0 --dense-layers 0",
    "qwen3": "--experts 0 --dense-dim 14 --tie-embeddings",
    "llama": "--family mixtral --experts 0 --head-dim 8",
}


def train_moe(flags, launcher=""):
    return run(f"{launcher} {TRAINER} --device cpu --peak-tflops 1 {flags}").stdout


def our_loss(out):
    return log_records(out, "val_loss")[-1]["val_loss"]


def their_loss(model, tokenizer):
    tokens = torch.tensor(tokenizer(SHORT_TEXT + "<|endoftext|>")["input_ids"])
    with torch.no_grad():
        logits = torch.cat([model(inputs[None]).logits[0] for inputs in tokens[:-1].split(SEQ_LEN)])
    return torch.nn.functional.cross_entropy(logits.double(), tokens[1:]).item()


def load(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def trained(flags):
    train_moe(f"{SHAPE} {flags} --data text --val-data text --seq-len {SEQ_LEN} --batch 8 --steps 60 --out run")
    return "run/latest"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(SHORT_TEXT)


@pytest.mark.parametrize("name", MODELS)
def test_export_gives_our_loss_and_greedy_text(name):
    model, tokenizer = load(trained(MODELS[name]))
    assert their_loss(model, tokenizer) == pytest.approx(our_loss("run"), rel=1e-6)
    ids = model.generate(**tokenizer("the", return_tensors="pt"), max_new_tokens=15, do_sample=False)
    ours = train_moe("--init run --steps 0 --prompt the --temperature 0 --sample-tokens 15")
    assert ours.endswith(f"\n{tokenizer.decode(ids[0])}\n")


def test_export_from_ranks_in_several_files():
    shape = "--family deepseek_moe --layers 2 --dim 256 --experts 128 --expert-dim 2560 --seq-len 24 --batch 4"
    flags = f"{shape} --data text --val-data text --sample-tokens 0 --schedule constant --keep 1"
    train_moe(f"{flags} --steps 1 --ep 2 --out run", f"{MPIRUN} -np 4")
    train_moe("--out run --resume --steps 2")
    assert sorted(p.name for p in Path("run").glob("step-*/*.safetensors")) == [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ]
    assert their_loss(*load("run/latest")) == pytest.approx(our_loss("run"), rel=1e-6)
    train_moe(f"{flags} --steps 2 --out whole")
    assert our_loss("whole") == pytest.approx(our_loss("run"), rel=1e-5)  # so AdamW's moments were restored too
    for folder in ("run", "whole"):
        shutil.rmtree(folder)


def test_export_keeps_the_selection_bias():
    model, _ = load(trained(MODELS["glm4_moe"]))
    bias = load_file("run/latest/model.safetensors")["model.layers.2.mlp.gate.e_score_correction_bias"]
    assert bias.abs().max() > 0.01
    assert torch.equal(model.model.layers[2].mlp.gate.e_score_correction_bias, bias)


def test_export_has_the_byte_tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained(""))
    codes = random.Random(1)
    text = "".join(chr(codes.randrange(top)) for top in [0x80, 0x800, 0xD800] * 500) + "  😀\r\n"
    assert tokenizer(text + "<|endoftext|>")["input_ids"] == [*text.encode(), 256]
    assert tokenizer.decode(list(text.encode())) == text


def write_chat_tokenizer(folder, template=None, **config):
    """Writes a tokenizer of bytes and three special tokens. `template` is that of its post_processor."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<s>", "<turn>"])
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<s>", 257), ("<turn>", 258)]
        )
    Path(folder).mkdir()
    tokenizer.save(f"{folder}/tokenizer.json")
    roles = {"bos_token": "<s>", "eos_token": "<turn>", "unk_token": "<|endoftext|>", "pad_token": "<turn>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(roles | config))


@pytest.mark.parametrize(
    ("template", "config", "prefix"),
    [
        ("<s> $A", {"tokenizer_class": "PreTrainedTokenizerFast"}, [257]),
        ("<s> <turn> $A", {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False}, [257, 258]),
        (None, {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}, []),
        (None, {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}, []),
        (None, {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, [257]),
        ("<s> $A", {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": False}, []),
    ],
)
def test_export_starts_prompts_as_we_do(template, config, prefix):
    write_chat_tokenizer("original", template, **config)
    if transformers.__version__.startswith("4."):  # version 5 ignores add_bos_token
        assert transformers.AutoTokenizer.from_pretrained("original")("")["input_ids"] == prefix
    model, tokenizer = load(trained("--tokenizer original"))
    assert tokenizer("")["input_ids"] == prefix
    assert model.generation_config.bos_token_id == [*prefix, 256][0]
    ids = model.generate(**tokenizer("t", return_tensors="pt"), max_new_tokens=15, do_sample=False)
    ours = train_moe("--init run --steps 0 --prompt t --temperature 0 --sample-tokens 15")
    assert ours.endswith(f"\n{tokenizer.decode(ids[0], skip_special_tokens=True)}\n")


def test_export_splits_text_as_we_do():
    write_chat_tokenizer("original", add_prefix_space=True, split_special_tokens=True)
    assert their_loss(*load(trained("--tokenizer original"))) == pytest.approx(our_loss("run"), rel=1e-6)


def test_export_of_a_chat_model_stops_at_the_end_of_a_document():
    write_chat_tokenizer("chat", tokenizer_class="GPT2Tokenizer")
    Path("chat/chat_template.jinja").write_text("plain")
    Path("chat/additional_chat_templates").mkdir()
    Path("chat/additional_chat_templates/tool_use.jinja").write_text("with tools")
    Path("documents.jsonl").write_text('{"text": "abcdef"}\n' * 100)
    flags = f"--data documents.jsonl --seq-len {SEQ_LEN} --batch 4 --steps 60 --lr 0.02 --sample-tokens 0"
    train_moe(f"{SHAPE} {flags} --tokenizer chat --out fresh")
    Path("fresh/latest/generation_config.json").write_text('{"eos_token_id": 258}')
    train_moe(f"{flags} --init fresh --out tuned")
    Path("fresh/latest/generation_config.json").unlink()

    for folder in ("fresh/latest", "tuned/latest"):
        model, tokenizer = load(folder)
        ids = model.generate(**tokenizer("abc", return_tensors="pt"), max_new_tokens=15, do_sample=False)
        assert tokenizer.decode(ids[0]) == "abcdef<|endoftext|>"
        assert model.config.eos_token_id == model.generation_config.eos_token_id == [tokenizer.eos_token_id, 256]
        assert tokenizer.chat_template == {"default": "plain", "tool_use": "with tools"}


# Each family is saved in fp32 with transformers' defaults, and some in other ways too.
SAVED = [(flags, torch.float32, {}) for flags in FAMILIES.values()] + [
    (MODELS["qwen3_moe"], torch.bfloat16, {"max_shard_size": "20KB"}),
    (MODELS["qwen3_moe"], torch.float32, {"save_original_format": False}),
    (MODELS["mixtral"], torch.float16, {}),
    (MODELS["mixtral"], torch.float32, {"save_original_format": False}),
    (MODELS["deepseek_moe"] + " --head-dim 8", torch.bfloat16, {"save_original_format": False}),
]


@pytest.mark.parametrize(("flags", "dtype", "options"), SAVED)
def test_import_what_transformers_saves(flags, dtype, options):
    model, tokenizer = load(trained(flags))
    model.to(dtype).save_pretrained("saved", **options)
    tokenizer.save_pretrained("saved")
    shutil.rmtree("run")
    train_moe("--init saved --steps 0 --val-data text --out run")
    loaded, _ = load("saved", dtype=torch.float32)
    assert their_loss(loaded, tokenizer) == pytest.approx(our_loss("run"), rel=1e-6)


def check_imports_unchanged():
    shutil.copytree(
        "run/latest", "saved", ignore=shutil.ignore_patterns("*.safetensors", "trainer"), dirs_exist_ok=True
    )
    train_moe("--init saved --steps 0 --val-data text --out imported")
    assert our_loss("imported") == our_loss("run")


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_import_tied_weights_under_the_name_of_the_head(name):
    model, _ = load(trained(MODELS[name]))
    Path("saved").mkdir()
    save_model(model, "saved/model.safetensors")
    assert "model.embed_tokens.weight" not in load_file("saved/model.safetensors")
    check_imports_unchanged()


def test_import_pickles_by_the_command_in_the_message():
    model, _ = load(trained(MODELS["qwen3"]))
    model.config.save_pretrained("saved")
    torch.save(model.state_dict(), "saved/pytorch_model.bin")
    message = run(f"{TRAINER} --init saved", status=1).stderr
    run(re.search("`python3(.*)`", message).expand(rf"{sys.executable}\1"), "saved")
    check_imports_unchanged()


@pytest.mark.parametrize("edit", [{"num_key_value_heads": None}, {"rope_scaling": {"rope_theta": 5.0}}])
def test_import_reads_the_config_as_transformers_does(edit):
    path = Path(trained(f"{MODELS['qwen3']} --kv-heads 4"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    train_moe("--init run --steps 0 --val-data text --out imported")
    assert their_loss(*load("run/latest")) == pytest.approx(our_loss("imported"), rel=1e-6)


def test_fresh_fixtures():
    run([sys.executable, ROOT / "dev/tools/make_fixtures.py", "fixtures"])
    run([PROGRAMS / "test_moe", "transformers"], ROOT, FIXTURES=Path("fixtures").resolve())
