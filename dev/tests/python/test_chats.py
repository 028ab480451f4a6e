"""Chats and other examples, against transformers: their ids, what counts, and the loss and gradients of a packed run.

Needs `make all MPI=1`, transformers, pyarrow, and the hub for two tokenizers.
"""

import datetime
import gzip
import json
import random
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import MOE_DATA, MPIRUN, ROOT, TEXT, TRAINER, log_records, run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

moe_data = SimpleNamespace(**runpy.run_path(str(MOE_DATA)))

SMALL = "--device cpu --peak-tflops 1 --layers 2 --dim 16 --heads 2 --experts 4 --sample-tokens 0"
STARTS_EXAMPLE, COUNTS, ID_BITS = 1 << 30, 1 << 29, (1 << 28) - 1  # as in moe/data/example_encoding.h
SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags, status=0, launcher="", **variables):
    return run(f"{launcher} {TRAINER} {SMALL} {flags}", status=status, **variables)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def cached_examples(out, files=1):
    """Returns each example's ids and labels. The cache starts with two counts of records, and one for each file."""
    (cache,) = Path(out, "tokens").glob("*.cache")
    tokens = np.fromfile(cache, "<u4", offset=16 + 8 * files).astype(int)
    examples = np.split(tokens, np.flatnonzero(tokens & STARTS_EXAMPLE)[1:])
    return [((e & ID_BITS).tolist(), np.where(e & COUNTS, e & ID_BITS, -100).tolist()) for e in examples]


def counted_texts(tokenizer, labels):
    stretches = "".join(f"{label} " if label != -100 else "|" for label in labels).split("|")
    return [tokenizer.decode([int(id) for id in stretch.split()]) for stretch in stretches if stretch]


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


# ----------------------------------------------------------------------------------------------------------------------
# Real templates, through the trainer

CHATS = [
    chat("Say yes.", "yes"),
    chat("assistant", "assistant", "Again: assistant", "assistant"),
    [{"role": "system", "content": "Be brief."}, *chat("é 中文 😀?", "Oui: 2025, é 😀.\n\nDone. ", "And?", "")],
    chat("A question", "An answer", "and one that has none"),
]


@pytest.mark.parametrize(("name", "end"), [(SMOLLM2, "<|im_end|>"), (GRANITE, "<|end_of_text|>")])
def test_real_template(name, end):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    tokenizer.save_pretrained("tokenizer")
    write_lines("a.jsonl", ({"messages": messages} for messages in CHATS))
    banner = train("--tokenizer tokenizer --data a.jsonl --steps 1 --out run").stdout
    assert f"[[yes{end}]]" in banner
    today = datetime.date.fromisoformat(json.loads(Path("run/settings.json").read_text())["chat_date"])
    assert abs(datetime.date.today() - today).days <= 1

    for messages, (ids, labels) in zip(CHATS, cached_examples("run"), strict=True):
        assert ids == template_ids(tokenizer, messages, strftime_now=today.strftime)
        assert counted_texts(tokenizer, labels) == [m["content"] + end for m in messages if m["role"] == "assistant"]
    stops = transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained("run/latest"))
    assert tokenizer.convert_tokens_to_ids(end) in np.atleast_1d(stops.eos_token_id)


# ----------------------------------------------------------------------------------------------------------------------
# Templates of our own, each with a trap


def own_tokenizer(template):
    """Like Llama's, it puts a BOS before a prompt."""
    markers = ["<s>", "</s>", "<user>", "<assistant>", "<end>", "<return>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=markers, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT.read_text(), " one two" * 200], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def for_each_message(body):
    return "{{ bos_token }}{% for m in messages %}" + body + "{% endfor %}"


PLAIN = for_each_message("<{{ m.role }}>{{ m.content }}<end>") + "{{ '<assistant>' if add_generation_prompt }}"
THINKING = for_each_message(
    "<{{ m.role }}>{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>{{ parts[0].replace('<think>', '') if parts[1:] }}</think>{% endif %}"
    "{{ parts[-1] }}<end>"
)
TRAPS = {  # the template, the two answers, what counts of them, and a token that must be added at the end
    "trims": (PLAIN.replace("m.content", "m.content | trim"), ["  one\n", "\ntwo "], ["one<end>", "two<end>"], []),
    "thinks only in the last answer": (
        THINKING,
        ["<think>a</think>one", "<think>b</think>two"],
        ["one<end>", "b</think>two<end>"],
        [],
    ),
    "adds an empty thought": (THINKING, ["one", "two"], ["one<end>", "two<end>"], []),
    "ends the last answer otherwise": (
        PLAIN.replace("<end>", "{{ '<return>' if loop.last else '<end>' }}"),
        ["one", "two"],
        ["one<end>", "two<return>"],
        [],
    ),
    "has no end token": (PLAIN.replace("<end>", ""), ["one", "two"], ["one<user>", "two<user>"], ["<user>"]),
    "has no special token": (
        for_each_message("{{ m.role }}: {{ m.content + '\\n' }}"),
        ["one", "two"],
        [" one", " two\n</s>"],
        ["</s>"],
    ),
    "puts a space before the end": (PLAIN.replace("<end>", " </s>"), ["one", "two"], ["one </s>", "two </s>"], []),
    "has a system prompt with the answer in it": (
        "one<end>two<end>" + PLAIN,
        ["one", "two"],
        ["one<end>", "two<end>"],
        [],
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_trap(trap):
    template, answers, counted, added = TRAPS[trap]
    tokenizer = own_tokenizer(template)
    messages = chat("one", answers[0], "two", answers[1])
    example = moe_data.ChatEncoder(tokenizer, "2025-01-31").encode({}, messages, 0)
    assert example["input_ids"] == template_ids(tokenizer, messages) + tokenizer.convert_tokens_to_ids(added)
    assert example["input_ids"].count(tokenizer.bos_token_id) == 1
    assert counted_texts(tokenizer, example["labels"]) == counted


def test_tool_calls_count_and_their_results_do_not():
    tokenizer = own_tokenizer(PLAIN.replace("<end>", "{{ m.tool_calls | tojson if m.tool_calls }}<end>"))
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    record = {"messages": [*chat("q"), call, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "a"}]}
    example = moe_data.ChatEncoder(tokenizer, "2025-01-31").encode(record, *moe_data.chat_of(record))
    assert counted_texts(tokenizer, example["labels"]) == ['[{"name": "f"}]<end>', "a<end>"]


def test_tool_calls_that_the_template_drops_are_refused():
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    with pytest.raises(ValueError, match='does not write "tool_calls"'):
        moe_data.ChatEncoder(own_tokenizer(PLAIN), "2025-01-31").encode({}, *moe_data.chat_of({"messages": [call]}))


def test_the_date_does_not_change_a_resumed_run():
    """These two time zones are 26 hours apart, so they never have the same date."""
    own_tokenizer("{{ strftime_now('%d %B %Y') }}" + PLAIN).save_pretrained("tokenizer")
    write_lines("a.jsonl", ({"messages": messages} for messages in CHATS))
    train("--tokenizer tokenizer --data a.jsonl --steps 1 --out run", TZ="WEST+12")
    before = cached_examples("run")
    shutil.rmtree("run/tokens")
    train("--out run --resume --steps 2", TZ="EAST-14")
    assert cached_examples("run") == before


# ----------------------------------------------------------------------------------------------------------------------
# Forms and files


def test_every_form_in_every_kind_of_file():
    """The tokenizer has no template, so this is ChatML."""
    own_tokenizer(None).save_pretrained("tokenizer")
    messages = chat("Add.\n\n1, 2", "3")
    parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    sharegpt = {"conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]}
    Path("data").mkdir()
    Path("data/README.md").write_text("A card.")
    Path("data/a.json").write_text(json.dumps([{"instruction": "Add.", "input": "1, 2", "output": "3"}], indent=1))
    Path("data/b.jsonl.gz").write_bytes(gzip.compress(json.dumps(sharegpt).encode()))
    pq.write_table(pa.Table.from_pylist([{"prompt": "Add.", "messages": messages}]), "data/c.parquet")
    table = pa.Table.from_pylist([{"prompt": messages[:1], "completion": messages[1:]}])
    with pa.ipc.new_stream("data/d.arrow", table.schema) as writer:
        writer.write_table(table)
    answered_prompt = {"prompt": chat("a", "b", "c"), "completion": messages[1:]}
    write_lines("data/e.jsonl", [{"messages": parts}, answered_prompt, {"prompt": "one", "completion": " two"}])
    train("--tokenizer tokenizer --data data --steps 1 --out run")

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/latest")
    *same, answered, completion = cached_examples("run", files=5)
    assert [ids for ids, _ in same] == [template_ids(tokenizer, messages)] * 5
    assert tokenizer.decode(same[0][0]) == "<s><|im_start|>user\nAdd.\n\n1, 2</s>\n<|im_start|>assistant\n3</s>\n"
    assert [counted_texts(tokenizer, labels) for _, labels in [*same, answered]] == [["3</s>"]] * 6
    assert tokenizer.decode(completion[0]) == "<s>one two</s>"
    assert counted_texts(tokenizer, completion[1]) == [" two</s>"]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [{"role": "User", "content": "q"}, {"role": "Assistant ", "content": "a"}]}, chat("q", "a")),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "chatgpt", "value": "a"}]}, chat("q", "a")),
        ({"instruction": "q", "input": float("nan"), "output": "a"}, chat("q", "a")),
        ({"instruction": "q", "input": None, "output": "a", "history": [["b", "c"]]}, chat("b", "c", "q", "a")),
    ],
)
def test_other_spellings_of_a_chat(record, messages):
    assert [{key: m[key] for key in ("role", "content")} for m in moe_data.chat_of(record)[0]] == messages


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": chat("q", None)}, '"content"'),
        ({"instruction": "q", "input": 0, "output": "a"}, '"input"'),
        ({"instruction": "q", "output": "a", "history": ["bc"]}, '"history"'),
        ({"messages": chat(*["a"] * 4097)}, "over 4096 messages"),
    ],
)
def test_unclear_chats_are_refused(record, named):
    with pytest.raises(ValueError, match=named):
        moe_data.chat_of(record)


def test_text_in_which_no_word_ends_is_refused():
    encoder = moe_data.DocumentEncoder(own_tokenizer(PLAIN), [])
    with pytest.raises(ValueError, match="over 100 MB with no end of a word"):
        encoder.encode([("a" * 101_000_000, False)])


def test_foreign_tokenizer_and_a_bad_record():
    tokenizer = own_tokenizer(PLAIN)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.save_pretrained("tokenizer")
    records = [{"prompt": "one ", "completion": "two"}, {"messages": chat("one", "two")}]
    write_lines("a.jsonl", records)
    assert "so moe_data encodes" in train("--tokenizer tokenizer --data a.jsonl --steps 1 --out run").stdout
    examples = cached_examples("run")
    assert examples[0][0] == tokenizer("one two</s>")["input_ids"]
    assert [counted_texts(tokenizer, labels) for _, labels in examples] == [[" two</s>"], ["two<end>"]]

    write_lines("a.jsonl", records * 5000 + [{"messages": [{"role": "user", "text": "one"}]}])
    error = train("--tokenizer tokenizer --data a.jsonl --out bad", status=1).stderr
    assert 'a.jsonl: line 10001 cannot be read as a chat: each message needs a "role"' in error


def test_a_run_of_release_0_1_0_on_alpaca_resumes():
    """That release learnt the files of a folder as text."""
    shutil.copytree(ROOT / "dev/fixtures/format-1", "run", symlinks=True)
    Path("alpaca").mkdir()
    Path("alpaca/a.json").write_text(json.dumps([{"instruction": "a", "output": "b"}] * 9, indent=1))
    out = run(
        f"{TRAINER} --device cpu --out run --resume --data alpaca --seq-len 64 --steps 9 --sample-tokens 0"
    ).stdout
    assert "with its faults corrected" in out and "step 9/9" in out


# ----------------------------------------------------------------------------------------------------------------------
# Training


def test_a_tuned_model_answers_and_stops():
    """Its turn ends in <end>, which is not the tokenizer's eos_token."""
    own_tokenizer(PLAIN).save_pretrained("tokenizer")
    train("--tokenizer tokenizer --dim 32 --steps 0 --seq-len 64 --out base")
    Path("base/latest/generation_config.json").write_text('{"eos_token_id": 1}')
    write_lines("a.jsonl", [{"messages": chat(*pair)} for pair in [("one", "odd"), ("two", "even")]] * 50)
    flags = "--dim 32 --init base --data a.jsonl --lr 0.01 --epochs 8 --sample-tokens 20 --temperature 0 --prompt two"
    assert "\n> two\neven\n" in train(f"{flags} --out run").stdout

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/latest")
    asked = template_ids(tokenizer, chat("one"), add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained("run/latest")
    assert tokenizer.decode(model.generate(torch.tensor([asked]), max_new_tokens=20)[0, len(asked) :]) == "odd<end>"


def test_an_adapter_that_is_merged_later_still_stops():
    """The base has no generation_config.json, and does not stop at <end>."""
    tokenizer = own_tokenizer(PLAIN)
    tokenizer.save_pretrained("tokenizer")
    train("--tokenizer tokenizer --steps 0 --seq-len 64 --export base")
    write_lines("a.jsonl", [{"messages": chat("one", "two")}] * 2)
    train("--init base --data a.jsonl --lora 2 --steps 1 --out run")
    train("--init run --steps 0 --export merged")
    stops = transformers.AutoModelForCausalLM.from_pretrained("merged").generation_config.eos_token_id
    assert sorted(np.atleast_1d(stops)) == tokenizer.convert_tokens_to_ids(["</s>", "<end>"])


def raw_gradients(out):
    """With --beta1 0 and --clip 0, Adam's first moment is the raw gradient. It is laid out as a model's weights are."""
    Path(out, "gradients").mkdir()
    shutil.copy(f"{out}/latest/config.json", f"{out}/gradients")
    shutil.copy(f"{out}/latest/trainer/adam_m.bin", f"{out}/gradients/model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(f"{out}/gradients").state_dict()


def test_packed_run_equals_each_example_alone():
    generator = random.Random(1)
    examples = []
    for length in (generator.randint(3, 20) for _ in range(9)):
        ids = [generator.randrange(50) for _ in range(length)]
        labels = [id if generator.random() < 0.5 else -100 for id in ids[:-1]]
        examples.append({"input_ids": ids, "labels": [*labels, ids[-1]]})
    write_lines("a.jsonl", examples)
    write_lines("one.jsonl", examples[:1])
    train("--data a.jsonl --vocab 50 --seq-len 32 --steps 5 --lr 0.03 --out base")

    model = transformers.AutoModelForCausalLM.from_pretrained("base/latest")
    targets = [sum(label != -100 for label in e["labels"][1:]) for e in examples]
    losses = [model(**{key: torch.tensor([values]) for key, values in e.items()}).loss for e in examples]
    loss = sum(mean * count for mean, count in zip(losses, targets, strict=True)) / sum(targets)
    loss.backward()

    # The step takes all four sequences. The one that is evaluated leaves a rank with no token.
    flags = "--init base --data a.jsonl --val-data one.jsonl --seq-len 32 --batch 4 --steps 1 --lr 0 --beta1 0 --clip 0"
    layouts = [("", ""), ("", "--micro-batch 3"), (f"{MPIRUN} -np 2", "--micro-batch 1"), (f"{MPIRUN} -np 4", "--ep 2")]
    for i, (launcher, layout) in enumerate(layouts):
        banner = train(f"{flags} {layout} --out run{i}", launcher=launcher, OMP_NUM_THREADS=1).stdout
        assert "9 to train on, in 4 sequences" in banner
        (step,) = log_records(f"run{i}", "loss")
        assert step["tokens"] == sum(len(e["input_ids"]) - 1 for e in examples)
        assert step["target_tokens"] == sum(targets)
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-6)
        (evaluation,) = log_records(f"run{i}", "val_loss")
        assert evaluation["val_loss"] == pytest.approx(losses[0].item(), rel=1e-6)
        assert sum(evaluation["load"][0]) == 2 * (len(examples[0]["input_ids"]) - 1)
        ours = raw_gradients(f"run{i}")
        for name, parameter in model.named_parameters():
            assert (ours[name] - parameter.grad).abs().max() <= 1e-5 * parameter.grad.abs().max(), name
