"""transformers loads our checkpoints, and we load its. These need `make all test_moe`, and the hub for Granite.

The tests with "export" in their names pass under transformers 4 as well.
"""

import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from bench import from_hub
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from support import MPIRUN, PROGRAMS, ROOT, TEXT, TRAINER, families, log_records, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SHORT_TEXT = TEXT.read_text()[:1000] + "naïve 😀 <|endoftext|> 日本語\n"
SEQ_LEN = 24
VERSION_4 = transformers.__version__.startswith("4.")
SHAPE = "--layers 3 --dim 24 --heads 4 --kv-heads 2 --experts 6 --top-k 3 --expert-dim 12 --rope-theta 321"

# Every family in --help is tested. These flags give some of them a less usual shape.
# transformers 4 routes in groups as we do only while no biased score is negative, so deepseek_v3's bias stays at 0.
UNUSUAL = {
    "qwen3_moe": "--head-dim 10 --vocab 300",
    "mixtral": "--head-dim 8 --tie-embeddings",
    "olmoe": "--top-k 1",
    "deepseek_moe": "--shared-experts 2 --dense-dim 14",
    "glm4_moe": "--routed-scale 2 --bias-rate 0.02 --dense-layers 2 --head-dim 8",
    "granitemoe": "--tie-embeddings",
    "deepseek_v2": "--kv-heads 4 --expert-groups 3 --routed-scale 2",
    "deepseek_v3": "--kv-heads 4 --q-rank 10 --v-dim 8 --expert-groups 3 --bias-rate 0",
}
FAMILIES = {family: f"--family {family} {UNUSUAL.get(family, '')}" for family in families()}
MODELS = FAMILIES | {
    "qwen3_moe, a dense layer": "--dense-layers 1 --dense-dim 14 --heads 5 --kv-heads 1 --head-dim 4",
    "deepseek_moe, nothing shared": "--family deepseek_moe --shared-experts 0 --dense-layers 0",
    "glm4_moe, nothing shared": "--family glm4_moe --shared-experts 0 --dense-layers 0",
    "qwen3": "--experts 0 --dense-dim 14 --tie-embeddings",
    "llama": "--family mixtral --experts 0 --head-dim 8",
    "mistral": "--family mixtral --experts 0 --heads 5 --kv-heads 1 --head-dim 4",
    "qwen2": "--family qwen2_moe --experts 0",
    "granite": "--family granitemoe --experts 0",
    "qwen2_moe, no biases and nothing shared": "--family qwen2_moe --qkv-bias=false --shared-experts 0",
    "glm4_moe, its attention": "--family glm4_moe --qkv-bias --qk-norm head --rotary-fraction 0.7",
    "deepseek_v2, odd widths": "--family deepseek_v2 --kv-heads 4 --kv-rank 5 --head-dim 3",
    "deepseek_v2, nothing shared": "--family deepseek_v2 --kv-heads 4 --shared-experts 0",
    "deepseek_v3, odd widths": "--family deepseek_v3 --kv-heads 4 --kv-rank 5 --head-dim 3 --shared-experts 0",
    "train_moe": "--shared-experts 1 --shared-gate --bias-rate 0.02 --qkv-bias",
    "train_moe, tied and latent": "--tie-embeddings --kv-rank 6 --q-rank 5 --router sigmoid --expert-groups 2",
    "train_moe, dense": "--family olmoe --experts 0",
}
OWN_TYPE = [name for name in MODELS if name.startswith("train_moe")]


def train_moe(flags, launcher=""):
    return run(f"{launcher} {TRAINER} --device cpu --peak-tflops 1 {flags}").stdout


def our_loss(out):
    return log_records(out, "val_loss")[-1]["val_loss"]


def their_loss(model, tokenizer):
    tokens = torch.tensor(tokenizer(SHORT_TEXT + "<|endoftext|>")["input_ids"])
    with torch.no_grad():
        logits = torch.cat([model(inputs[None]).logits[0] for inputs in tokens[:-1].split(SEQ_LEN)])
    return torch.nn.functional.cross_entropy(logits.double(), tokens[1:]).item()


def load_model(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, trust_remote_code=True, **options
    )
    assert not any(info.values()), info
    return model


def load(folder, **options):
    return load_model(folder, **options), transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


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


@pytest.mark.parametrize("name", OWN_TYPE)
def test_export_of_our_own_type_pads_and_saves_again(name):
    model, tokenizer = load(trained(MODELS[name]))
    assert model.config.model_type == "train_moe"
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == ("--tie" in MODELS[name])

    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["the", "a longer prompt"]
    padded = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    together = torch.stack(model.generate(**padded, **options).logits, 1)
    for prompt, logits in zip(prompts, together, strict=True):
        alone = model.generate(**tokenizer(prompt, return_tensors="pt"), use_cache=False, **options)
        torch.testing.assert_close(logits, torch.cat(alone.logits))

    model.save_pretrained("saved")
    tokenizer.save_pretrained("saved")
    assert their_loss(*load("saved")) == pytest.approx(our_loss("run"), rel=1e-6)
    train_moe("--init saved --steps 0 --val-data text --out imported")
    assert our_loss("imported") == our_loss("run")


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
    if VERSION_4:  # version 5 ignores add_bos_token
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
    (MODELS["granitemoe"], torch.float32, {"save_original_format": False}),
    (MODELS["deepseek_v3"], torch.float32, {"save_original_format": False}),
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


# ----------------------------------------------------------------------------------------------------------------------
# The models of dev/fixtures, which have the constants that only a config.json can set


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


FIXTURES = {path.parent.name: path.parent for path in sorted(ROOT.glob("dev/fixtures/*/expected.json"))}
DENSE = [name for name, folder in FIXTURES.items() if "num_experts_per_tok" not in read_config(folder)]
IDS = torch.arange(12) * 7 % 29
EAGER = {} if VERSION_4 else {"experts_implementation": "eager"}  # for widths that are no multiples of 4

# Version 4 has no glm4_moe_lite, and its deepseek_v2 leaves YaRN's mscale_all_dim out of attention's scale.
EXPORTED = [name for name in FIXTURES if not (VERSION_4 and name in ("glm4_moe_lite", "deepseek_v2"))]


def our_loss_on_ids(flags):
    """Evaluates a model on IDS, and saves it as run/latest."""
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(IDS)
    Path("ids.bin").write_bytes(header.tobytes() + IDS.numpy().astype("<u2").tobytes())
    train_moe(f"{flags} --steps 0 --val-data ids.bin --seq-len {len(IDS) - 1} --out run")
    return our_loss("run")


def logits_on_ids(folder, **options):
    with torch.no_grad():
        return load_model(folder, **EAGER, **options)(IDS[None, :-1]).logits[0]


def their_loss_on_ids(folder):
    return torch.nn.functional.cross_entropy(logits_on_ids(folder).double(), IDS[1:]).item()


def dry_run(flags):
    return json.loads(train_moe(f"{flags} --dry-run"))


@pytest.mark.parametrize("name", EXPORTED)
def test_export_keeps_the_type_and_its_constants(name):
    loss = our_loss_on_ids(f"--init {FIXTURES[name]}")
    assert read_config("run/latest")["model_type"] == read_config(FIXTURES[name])["model_type"]
    assert their_loss_on_ids("run/latest") == pytest.approx(loss, rel=1e-6)


def test_export_of_kimi_k2_is_a_deepseek_v3():
    shutil.copytree(FIXTURES["deepseek_v3"], "kimi")
    Path("kimi/config.json").write_text(json.dumps(read_config("kimi") | {"model_type": "kimi_k2"}))
    loss = our_loss_on_ids("--init kimi")
    assert read_config("run/latest")["model_type"] == "deepseek_v3"
    assert their_loss_on_ids("run/latest") == pytest.approx(loss, rel=1e-6)


@pytest.mark.parametrize("name", [name for name in FIXTURES if not name.startswith("train_moe")])
def test_our_class_equals_theirs(name):
    """The other router makes us save the weights as our own type, and the right one is put back on loading.

    A dense model needs experts to have a router, so it is upcycled, which keeps its function.
    """
    has_sigmoid = name.startswith(("glm4", "deepseek_v3"))
    router, other = ("sigmoid", "softmax") if has_sigmoid else ("softmax", "sigmoid")
    our_loss_on_ids(f"--init {FIXTURES[name]} --router {other} {'--experts 2' if name in DENSE else ''}")
    assert read_config("run/latest")["model_type"] == "train_moe"
    torch.testing.assert_close(logits_on_ids("run/latest", router=router), logits_on_ids(FIXTURES[name]))


@pytest.mark.parametrize("slices", ["--experts 10 --expert-dim 2", "--experts 8 --expert-dim 2 --shared-experts 1"])
@pytest.mark.parametrize("name", DENSE)
def test_fine_upcycling_starts_as_the_dense_model(name, slices):
    dense_loss = their_loss_on_ids(FIXTURES[name])
    assert our_loss_on_ids(f"--init {FIXTURES[name]} {slices}") == pytest.approx(dense_loss, rel=1e-6)
    assert their_loss_on_ids("run/latest") == pytest.approx(dense_loss, rel=1e-6)

    # A token meets the dense model's weights, and beyond them only the routers and any gate of the shared expert.
    weights = load_file("run/latest/model.safetensors")
    gates = sum(w.numel() for key, w in weights.items() if re.search(r"(gate|router\.layer)\.weight", key))
    if "--shared-experts" not in slices:
        gates -= sum(w.numel() for key, w in weights.items() if "shared_expert_gate" in key)  # it is idle
    assert dry_run("--init run")["active_params"] - gates == load_model(FIXTURES[name]).num_parameters()


def test_fresh_fixtures():
    run([sys.executable, ROOT / "dev/tools/make_fixtures.py", "fixtures"])
    assert sorted(path.name for path in Path("fixtures").iterdir()) == sorted(FIXTURES)
    run([PROGRAMS / "test_moe", "transformers"], ROOT, FIXTURES=Path("fixtures").resolve())


# ----------------------------------------------------------------------------------------------------------------------
# Released models


def shape(model_type, layers, dim, heads, kv_heads, width, vocab, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": dim,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocab,
        **others,
    }


def routed(experts, top_k, width, key="n_routed_experts"):
    return {key: experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


# Each gives only what differs from transformers' defaults for its type, so those that we assume are tested too.
LITE = {**routed(64, 6, 1408), "q_lora_rank": None, "first_k_dense_replace": 1}
RELEASED = {
    "DeepSeek-V2-Lite": shape("deepseek_v2", 27, 2048, 16, 16, 10944, 102400, **LITE),
    "DeepSeek-V3": shape("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, **routed(256, 8, 2048)),
    "Moonlight-16B-A3B": shape("deepseek_v3", 27, 2048, 16, 16, 11264, 163840, **LITE, n_shared_experts=2),
    "Kimi-K2": shape("kimi_k2", 61, 7168, 64, 64, 18432, 163840, **routed(384, 8, 2048), first_k_dense_replace=1),
    "GLM-4.5-Air": shape(
        "glm4_moe", 46, 4096, 96, 8, 10944, 151552, **routed(128, 8, 1408), head_dim=128, attention_bias=True
    ),
    "GLM-4.7-Flash": shape("glm4_moe_lite", 47, 2048, 20, 20, 10240, 154880, **routed(64, 4, 1536)),
    "Llama-3.1-8B": shape("llama", 32, 4096, 32, 8, 14336, 128256),
    "Mixtral-8x7B": shape("mixtral", 32, 4096, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2),
    "Qwen3-0.6B": shape("qwen3", 28, 1024, 16, 8, 3072, 151936, tie_word_embeddings=True),
    "Qwen3-30B-A3B": shape(
        "qwen3_moe", 48, 2048, 32, 4, 6144, 151936, **routed(128, 8, 768, "num_experts"), head_dim=128
    ),
    "granite-3.1-1b-a400m": shape(
        "granitemoe", 24, 1024, 16, 8, 512, 49155, num_local_experts=32, num_experts_per_tok=8, tie_word_embeddings=True
    ),
}


@pytest.mark.parametrize("name", RELEASED)
def test_released_shapes_have_their_parameter_count(name):
    Path("config.json").write_text(json.dumps(RELEASED[name]))
    settings = dict(RELEASED[name])
    model_type = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    assert dry_run("--config config.json")["params"] == model.num_parameters()


def copy_first_layers(source, folder, layers):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(read_config(source) | {"num_hidden_layers": layers}))
    kept = tuple(f"model.layers.{layer}." for layer in range(layers))
    with safe_open(f"{source}/model.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.startswith(kept) or ".layers." not in name]  # noqa: SIM118
        save_file({name: file.get_tensor(name) for name in names}, f"{folder}/model.safetensors", {"format": "pt"})


def test_granite_gives_their_loss_and_greedy_text():
    """This takes its first two layers. GRANITE_LAYERS=24 takes them all, and 6 GB of memory."""
    source = from_hub("ibm-granite/granite-3.1-1b-a400m-instruct")
    copy_first_layers(source, "granite", int(os.environ.get("GRANITE_LAYERS", "2")))
    prompt = "The capital of France is"
    flags = f"--val-data text --seq-len 64 --eval-tokens 64 --prompt '{prompt}' --temperature 0 --sample-tokens 12"
    ours = train_moe(f"--init granite --steps 0 --no-save --out run {flags}")

    model, tokenizer = load("granite", dtype=torch.float32)
    ids = tokenizer(SHORT_TEXT, return_tensors="pt")["input_ids"][:, :65]
    with torch.no_grad():
        assert model(input_ids=ids, labels=ids).loss.item() == pytest.approx(our_loss("run"), rel=1e-5)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert ours.endswith(f"\n{tokenizer.decode(ids[0], skip_special_tokens=True)}\n")
    shutil.rmtree("granite")  # pytest keeps old temporary folders
