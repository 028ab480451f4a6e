"""The kinds of data that go through other programs: compressed files, tables, JSON arrays, and foreign tokenizers.

Needs `make all MPI=1`, the four decompressors, pyarrow, datasets and transformers.
"""

import csv
import gzip
import json
import os
import pty
import random
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MOE_DATA, MPIRUN, ROOT, TEXT, TOKENIZER, TRAINER, log_records, run, write_executable
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

SMALL = "--device cpu --peak-tflops 1 --layers 1 --dim 16 --heads 2 --experts 4 --seq-len 16 --batch 4"
SMALL += " --sample-tokens 0 --eval-tokens 500 --steps 2 --warmup 0 --schedule constant"
AWKWARD = [
    'quotes ", commas; and\ttabs',
    "CRLF\r\nand a lone\rCR",
    "é 中文 😀 \u2028 \\n",
    " ",
    "123",
    "null",
    "x" * 300_000,
]
DOCUMENTS = (TEXT.read_text().split("\n\n") + AWKWARD) * 5  # over a megabyte, so that moe_data reads it in parts


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags, status=0, launcher="", **variables):
    return run(f"{launcher} {TRAINER} {SMALL} {flags}", status=status, **variables)


def cached_ids(out, kind="<u2"):
    """Returns the tokens of a run on one file. They follow two counts of records, and one of tokens."""
    (cache,) = Path(out, "tokens").glob("*.cache")
    return np.fromfile(cache, kind, offset=24).tolist()


def write_corpus(name, documents):
    """Writes the documents in the format that `name` says, with other fields around them, and one empty record."""
    rows = [{"id": i, "text": text, "tag": "a, b"} for i, text in enumerate([*documents, None])]
    path = Path(name)
    compressors = {".gz": "gzip", ".zst": "zstd", ".xz": "xz", ".bz2": "bzip2"}
    if path.suffix in compressors:
        unpacked = write_corpus(path.with_suffix(""), documents)
        path.write_bytes(subprocess.check_output([compressors[path.suffix], "-c", unpacked]))
        unpacked.unlink()
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".json":
        values = {"array": json.dumps(rows), "jq": "\n".join(json.dumps(row, indent=2) for row in rows)}
        indented = json.dumps(rows, indent=1, ensure_ascii=False)
        path.write_text(values.get(path.stem, indented), "utf-16" if path.stem == "utf16" else "utf-8")
    elif path.suffix in (".csv", ".tsv"):
        delimiter = ";" if path.stem == "excel" else "\t" if path.suffix == ".tsv" else ","
        with path.open("w", newline="", encoding="utf-8-sig" if path.stem == "excel" else "utf-8") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=300)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_stream if path.stem == "stream" else pa.ipc.new_file)(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=300)
    else:
        datasets.Dataset.from_list(rows).save_to_disk(path)
    return path


MAIN_KINDS = ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "stream.arrow", "a.csv", "array.json"]
OTHER_KINDS = ["a.jsonl.xz", "a.jsonl.bz2", "file.arrow", "saved_dataset", "a.tsv", "excel.csv", "a.csv.gz"]
OTHER_KINDS += ["indented.json", "utf16.json", "jq.json", "array.json.zst"]


@pytest.mark.parametrize("name", MAIN_KINDS + OTHER_KINDS)
def test_every_kind_gives_the_same_tokens(name):
    write_corpus(name, DOCUMENTS)
    assert f"1 of {len(DOCUMENTS) + 1} records" in train(f"--data {name} --text-key text --out run").stdout
    want = [token for text in DOCUMENTS for token in (*text.encode(), 256)]
    assert cached_ids("run") == want

    run([TOKENIZER, "encode", "--tokenizer", "run", "--text-key", "text", "--out", "shards", name])
    assert np.fromfile("shards/shard-000000.bin", "<u2", offset=1024).tolist() == want


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_kind_resumes_to_the_same_weights(ranks):
    launcher = f"{MPIRUN} -np 2" if ranks == 2 else ""
    write_corpus("whole.jsonl", DOCUMENTS)
    train("--data whole.jsonl --out whole --steps 4", launcher=launcher)
    for i, name in enumerate(MAIN_KINDS):
        write_corpus(name, DOCUMENTS)
        train(f"--data {name} --text-key text --out {i}", launcher=launcher)
        if i % 2:
            shutil.rmtree(f"{i}/tokens")
        train(f"--out {i} --resume --steps 4", launcher=launcher)
        assert cached_ids(str(i)) == cached_ids("whole")
        assert Path(f"{i}/latest/model.safetensors").read_bytes() == Path("whole/latest/model.safetensors").read_bytes()


def test_what_libraries_derive_from_a_data_set_is_skipped():
    want = [token for text in DOCUMENTS[:99] for token in (*text.encode(), 256)]
    saved = datasets.load_from_disk(write_corpus("saved", DOCUMENTS[:99]))
    saved.map(lambda row: {"id": 0})
    assert "1 Arrow file\n" in train("--data 'saved/cache-*'").stdout  # by itself, a cache is what was meant
    saved.shuffle(seed=1)

    Path("dask").mkdir()
    part = pq.ParquetFile(write_corpus("dask/part.0.parquet", DOCUMENTS[:99]))
    pq.write_metadata(part.schema_arrow, "dask/_metadata", metadata_collector=[part.metadata])
    for folder, skipped in (("saved", 4), ("dask", 1)):
        assert f"skipped {skipped} of metadata" in train(f"--data {folder} --out {folder}-run").stdout
        assert cached_ids(f"{folder}-run") == want


def test_a_folder_of_all_kinds_keeps_its_order():
    Path("all").mkdir()
    for i, name in enumerate(MAIN_KINDS):
        write_corpus(name, DOCUMENTS[i :: i + 1]).rename(f"all/{i}-{name}")
    write_corpus("one.jsonl", [text for i in range(len(MAIN_KINDS)) for text in DOCUMENTS[i :: i + 1]])
    run([TOKENIZER, "train", "--vocab", 400, "--out", "one.json", "one.jsonl"])
    run([TOKENIZER, "train", "--vocab", 400, "--out", "all.json", "--text-key", "text", "all"], OMP_NUM_THREADS=5)
    assert Path("one.json").read_bytes() == Path("all.json").read_bytes()
    for out, source in (("a", "one.jsonl"), ("b", "all")):
        run(f"{TOKENIZER} encode --tokenizer one.json --text-key text --out {out} {source}", OMP_NUM_THREADS=5)
    assert Path("a/shard-000000.bin").read_bytes() == Path("b/shard-000000.bin").read_bytes()


@pytest.mark.parametrize(
    "name", sorted(set(MAIN_KINDS + OTHER_KINDS) - {"a.csv", "a.tsv", "excel.csv", "saved_dataset"})
)
def test_a_cut_file_is_an_error(name):
    """Nothing in a plain CSV file says where it should end."""
    whole = write_corpus(name, DOCUMENTS).read_bytes()
    Path("folder").mkdir()
    write_corpus("folder/whole.jsonl", DOCUMENTS * 10)
    for size in (len(whole) // 2, len(whole) - 8):
        Path("folder", name).write_bytes(whole[:size])
        error = train("--data folder --text-key text --out run", status=1).stderr
        assert error.startswith(f"train_moe: folder/{name}: ") and error.count("\n") == 1
        assert not Path("run").exists()


@pytest.mark.parametrize("name", ["a.parquet", "stream.arrow", "a.csv", "array.json", "a.jsonl.gz"])
def test_a_wrong_key_lists_the_right_ones(name):
    write_corpus(name, ["a"])
    for key in ("body", "ex"):
        error = train(f"--data {name} --text-key {key}", status=1).stderr
        assert "--text-key" in error and "text, tag" in error.replace("text,tag", "text, tag")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 is not valid CSV: it has 3 fields"),
        ("a.csv", 'id,text\n1,"a"b\n', "line 2 is not valid CSV"),
        ("a.csv", "\n\nid,text\n1,a\n2,b,c\n", "line 5 is not valid CSV"),
        ("a.csv", "text,text\na,b\n", '2 columns named "text"'),
        ("a.json", '[{"text": "a"},\n"b"]', "line 2 is not valid JSON: each record must be an object"),
        ("a.json", '[{"text": "a"},\n{"text": "b",}]', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": 1}]', 'record 2 has no string "text"'),
    ],
)
def test_a_broken_record_is_named(name, content, message):
    Path(name).write_text(content)
    assert message in train(f"--data {name} --text-key text", status=1).stderr


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("a.csv.gz", "text,", "a", "line 1 is in a row of over 100 MB"),
        ("a.csv.gz", "text\n", "a", "line 2 is in a row of over 100 MB"),
        ("a.csv.gz", 'text\n"', "a" * 996 + '\n","', "is in a row of over 100 MB"),
        ("a.json.gz", '[{"text": "', "a", "record of over 100 MB"),
        ("a.json.gz", '[{"text": "a", "b": ', "[", "nested over 64 deep"),
    ],
    ids=["header", "line", "row", "record", "nesting"],
)
def test_a_record_without_an_end_is_refused_in_little_memory(name, start, repeated, message):
    """The file unpacks to 2 GB."""
    megabyte = gzip.compress(repeated.encode() * (1_000_000 // len(repeated)))
    Path(name).write_bytes(gzip.compress(start.encode()) + megabyte * 2000)
    write_executable(Path("capped/python3"), f'#!/bin/sh\nulimit -d 900000\nexec {sys.executable} "$@"\n')
    path = f"{Path('capped').resolve()}:{os.environ['PATH']}"
    assert message in train(f"--data {name} --text-key text", status=1, PATH=path).stderr


def test_a_table_has_the_same_limit_for_a_record():
    write_corpus("a.parquet", ["a" * 101_000_000])
    assert "over 100 MB" in train("--data a.parquet", status=1).stderr


@pytest.mark.parametrize(
    ("content", "want"),
    [('id, text\n1, "a, b"\n', b"a, b"), ("id,text\n1, a b\n", b" a b"), ('"size, cm",text\n1, a b\n', b" a b")],
)
def test_a_space_after_a_comma_counts_as_in_the_header(content, want):
    Path("a.csv").write_text(content)
    train("--data a.csv --text-key text --seq-len 1 --eval-every 0 --out run")
    assert cached_ids("run") == [*want, 256]


def test_a_missing_package_is_named():
    write_executable(Path("bare/python3"), f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')  # -S hides the packages
    path = f"{Path('bare').resolve()}:{os.environ['PATH']}"
    write_corpus("a.parquet", DOCUMENTS)
    assert "-m pip install pyarrow`" in train("--data a.parquet", status=1, PATH=path).stderr
    foreign_tokenizer("mixtral").save("t.json")
    assert "-m pip install transformers`" in train(f"--data {TEXT} --tokenizer t.json", status=1, PATH=path).stderr
    Path("chat.jsonl").write_text('{"messages": [{"role": "assistant", "content": "a"}]}\n')
    assert "-m pip install transformers jinja2`" in train("--data chat.jsonl", status=1, PATH=path).stderr
    for name in ("a.csv", "array.json"):  # these need no package
        train(f"--data {write_corpus(name, DOCUMENTS)} --text-key text", PATH=path)


def test_a_terminal_shows_progress():
    write_corpus("a.jsonl.gz", DOCUMENTS * 12)
    ours, theirs = pty.openpty()
    command = f"OMP_NUM_THREADS=1 {TRAINER} {SMALL} --data a.jsonl.gz"
    subprocess.run(command, shell=True, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"tokenizing" in os.read(ours, 4096)


def test_a_clone_of_this_project_is_data():
    for name in run("git ls-files" if (ROOT / ".git").exists() else "cat MANIFEST", ROOT).stdout.splitlines():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, name, follow_symlinks=False)
    banner = train("--data . --out runs/a").stdout
    assert "text files; skipped" in banner and "warning     skipped ./dev/fixtures/" in banner
    train("--out runs/a --resume --steps 3")
    assert len(log_records("runs/a", "loss")) == 3


# ----------------------------------------------------------------------------------------------------------------------
# Tokenizers that only transformers can run


def foreign_tokenizer(kind):
    """Trains a small tokenizer that is built as the named model's is."""
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, max_token_length=12, show_progress=False)
    if kind == "t5":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=300, special_tokens=special, unk_token="<unk>")
    elif kind == "mixtral":  # nothing splits its text, so here even a token may span two words
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer = Tokenizer(models.BPE())
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (r"\p{N}{1,3}", r"\s?\p{L}+")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.train_from_iterator(TEXT.read_text().split("\n\n"), trainer)
    if kind != "t5":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize("kind", ["mixtral", "deepseek", "t5"])
def test_a_foreign_tokenizer_gives_its_own_ids(kind):
    tokenizer = foreign_tokenizer(kind)
    tokenizer.save("t.json")
    words = [*TEXT.read_text().split(" "), "é中😀" * 9, "1234567", "  ", "\n\n"]
    long_text = " ".join(random.Random(1).choices(words, k=120_000)) + "9" * 50_000 + " the end"
    Path("d").mkdir()
    Path("d/a.txt").write_text(long_text)
    write_corpus("d/b.parquet", [*DOCUMENTS[:200], long_text[:100_000]])
    documents = [long_text, *DOCUMENTS[:200], long_text[:100_000]]
    want = [token for encoding in tokenizer.encode_batch(documents) for token in (*encoding.ids, 2)]

    assert "moe_data encodes" in train("--data d --tokenizer t.json --out run").stdout
    assert cached_ids("run")[4:] == want  # there is one more count of tokens
    if kind == "mixtral":
        shutil.rmtree("run/tokens")
        train("--out run --resume --steps 3")
        run([TOKENIZER, "encode", "--tokenizer", "run", "--out", "ours", "d/b.parquet"])
        shards = [MOE_DATA, "shards", "parquet", "--data-files", "d/b.parquet", "--tokenizer", "t.json", "--out", "its"]
        run(shards, HF_DATASETS_OFFLINE="1")
        assert Path("ours/shard-000000.bin").read_bytes() == Path("its/shard-000000.bin").read_bytes()


def test_documents_start_as_prompts_do():
    """Llama 3's tokenizer is one that we run ourselves, and puts a BOS before a prompt."""
    run([TOKENIZER, "train", "--vocab", 300, "--out", "t.json", TEXT])
    tokenizer = Tokenizer.from_file("t.json")
    tokenizer.add_special_tokens(["<bos>"])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 300)])
    tokenizer.save("t.json")
    end = tokenizer.token_to_id("<|endoftext|>")
    Path("long.txt").write_text(TEXT.read_text() * 40)
    for name, documents in ((write_corpus("a.jsonl", DOCUMENTS), DOCUMENTS), ("long.txt", [TEXT.read_text() * 40])):
        assert "moe_data" not in train(f"--data {name} --tokenizer t.json --out run").stdout
        assert cached_ids("run") == [token for e in tokenizer.encode_batch(documents) for token in (*e.ids, end)]
        shutil.rmtree("run")
