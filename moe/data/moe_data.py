#!/usr/bin/env python3
"""Reads for train_moe what it does not read itself, and makes token shards of Hugging Face data sets.

    moe_data shards HuggingFaceFW/fineweb-edu --name sample-10BT --tokenizer gpt2 --out edu

train_moe and moe_tokenize start the other commands by themselves, when they need them.
"""

from __future__ import annotations

import argparse
import bisect
import codecs
import contextlib
import csv
import datetime
import functools
import importlib
import io
import itertools
import json
import math
import os
import re
import shutil
import signal
import struct
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

MAX_RECORD = 100_000_000  # characters; the trainer has the same limit for a line of JSONL
MAX_MESSAGES = 4096  # in one chat, which is rendered again for each of its answers


def package(module: str, *companions: str) -> Any:
    """Imports a module only when it is needed, so that no command depends on another's packages."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        name = module.split(".")[0]
        command = " ".join([sys.executable, "-m pip install", name, *companions])
        sys.exit(f"this needs the Python package {name}; install it with `{command}`")


# ----------------------------------------------------------------------------------------------------------------------
# records: turns the table or the JSON on standard input into JSONL. The trainer checks the records themselves.


def text_input() -> TextIO:
    """A file is UTF-8 unless it has UTF-16's byte-order mark. Bytes that are not UTF-8 pass through unchanged."""
    source = io.BufferedReader(io.FileIO(0))
    if source.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(source, "utf-16", newline="")
    return io.TextIOWrapper(source, "utf-8-sig", "surrogateescape", newline="")


class JsonStream:
    """Parses JSON a value at a time, since json.load would hold all of a large array in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.at = 0
        self.earlier_lines = 0  # those before `text`

    def read_more(self) -> bool:
        more = self.file.read(max(1 << 20, len(self.text) - self.at))
        if more:
            self.earlier_lines += self.text.count("\n", 0, self.at)
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)

    def error(self, what: str, at: int) -> ValueError:
        line = self.earlier_lines + self.text.count("\n", 0, at) + 1
        return ValueError(f"line {line} is not valid JSON: {what}; mend it, or copy the file again if it was cut short")

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while not (found := re.compile(r"[^ \t\r\n]").search(self.text, self.at)):
            self.at = len(self.text)
            if not self.read_more():
                return ""
        self.at = found.start()
        return found[0]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def record(self) -> str:
        """Returns the next object as it is written, but on one line."""
        if self.peek() != "{":
            raise self.error("each record must be an object", self.at)
        while True:
            try:
                end = json.JSONDecoder().raw_decode(self.text, self.at)[1]
                break
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_go_on and len(self.text) - self.at > MAX_RECORD:
                    raise ValueError("it has a record of over 100 MB; each record must be one document") from None
                if not may_go_on or not self.read_more():
                    raise self.error(error.msg.removesuffix(" at").lower(), error.pos) from None
            except RecursionError:
                raise self.error("it is nested over 64 deep", self.at) from None
        written = self.text[self.at : end]
        self.at = end
        return written.replace("\r", " ").replace("\n", " ")


def json_records() -> Iterator[str]:
    """Takes arrays of objects, and objects that follow one another on any number of lines, as jq prints them."""
    stream = JsonStream(text_input())
    while stream.peek():
        if not stream.accept("["):
            yield stream.record()
        elif not stream.accept("]"):
            yield stream.record()
            while stream.accept(","):
                yield stream.record()
            if not stream.accept("]"):
                raise stream.error("expecting ',' or ']'", stream.at)


def json_line(row: dict[str, Any]) -> str:
    def as_text(value: Any) -> str:
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)

    return json.dumps(row, ensure_ascii=False, default=as_text)


class CsvLines:
    """Gives the csv module its lines, and refuses a row that is too long before all of it is in memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.number = 0  # of the last line
        self.row_size = 0  # the reader sets this to 0 after each row

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(MAX_RECORD + 1):
            self.number += 1
            self.row_size += len(line)
            if self.row_size > MAX_RECORD:
                raise ValueError(f"line {self.number} is in a row of over 100 MB; each row must be one document")
            yield line


def csv_records(key: str) -> Iterator[str]:
    """The first line names the columns. The delimiter is the one that makes `key` a column of the widest table."""
    csv.field_size_limit(MAX_RECORD)
    lines = CsvLines(text_input())
    header = next((line for line in lines if line.strip()), "")
    tables = {d: [name.strip() for name in next(csv.reader([header], delimiter=d))] for d in ",\t;|"}
    delimiter = max(tables, key=lambda d: (key in tables[d], len(tables[d])))
    columns = tables[delimiter]
    if columns.count(key) != 1:
        names = ", ".join(columns)
        raise ValueError(f'it has {columns.count(key)} columns named "{key}"; give --text-key one of: {names}')

    # If the header has a space after a delimiter, such a space is no part of any field.
    spaced = any(name.startswith(" ") for name in next(csv.reader([header], delimiter=delimiter))[1:])
    try:
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True):
            lines.row_size = 0
            if len(row) == len(columns):
                yield json_line({key: row[columns.index(key)]})
            elif any(field.strip() for field in row):
                raise csv.Error(f"it has {len(row)} fields, and the first line has {len(columns)}")
    except csv.Error as error:
        raise ValueError(f"line {lines.number} is not valid CSV: {error}; mend it, or export it again") from None


def parquet_batches(key: str) -> Iterator[Any]:
    """With a buffer, pyarrow reads a page at a time, and not a whole row group, which may have gigabytes."""
    file = package("pyarrow.parquet").ParquetFile(sys.stdin.buffer, buffer_size=1 << 20, pre_buffer=False)
    yield from file.iter_batches(256, columns=[key] if key in file.schema_arrow.names else None, use_threads=False)


def arrow_batches() -> Iterator[Any]:
    """Takes Arrow's file format, and its stream format, which the datasets library saves."""
    ipc = package("pyarrow.ipc")
    if os.pread(0, 6, 0) == b"ARROW1":
        file = ipc.open_file(sys.stdin.buffer)
        yield from (file.get_batch(i) for i in range(file.num_record_batches))
    elif os.pread(0, 8, max(os.fstat(0).st_size - 8, 0)) == b"\xff\xff\xff\xff\0\0\0\0":
        yield from ipc.open_stream(sys.stdin.buffer)
    else:  # pyarrow would take a stream that is cut between two batches for a shorter one
        raise OSError("it lacks Arrow's end-of-stream marker")


def table_records(batches: Iterable[Any], key: str) -> Iterator[str]:
    try:
        for batch in batches:
            wanted = batch.select([key]) if key in batch.schema.names else batch
            for first in range(0, len(wanted), 256):
                yield from map(json_line, wanted.slice(first, 256).to_pylist())
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}; if the file is cut or damaged, copy it again") from None


def write_records(a: argparse.Namespace) -> None:
    if a.kind == "JSON":
        lines = json_records()
    elif a.kind == "CSV":
        lines = csv_records(a.text_key)
    else:
        lines = table_records(parquet_batches(a.text_key) if a.kind == "Parquet" else arrow_batches(), a.text_key)
    with open(1, "w", 1 << 16, "utf-8", "surrogateescape", closefd=False) as output:
        for line in lines:
            print(line, file=output)


# ----------------------------------------------------------------------------------------------------------------------
# Tokenizing with transformers


def load_tokenizer(name: str) -> Any:
    """A tokenizer.json is taken as it is, since the class that a model names may put its own pipeline in its place."""
    transformers = package("transformers")
    if Path(name).is_file() and Path(name).name != "tokenizer.json":
        return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
    folder = str(Path(name).parent) if Path(name).is_file() else name
    has_json = transformers.utils.cached_file(folder, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    loader = transformers.PreTrainedTokenizerFast if has_json else transformers.AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=False)


def end_of_text(tokenizer: Any) -> int:
    """As train_moe chooses it: a chat model's eos_token ends a turn, so the usual names come before it."""
    vocab = tokenizer.get_vocab()
    for name in ("<|endoftext|>", "<|end_of_text|>", tokenizer.eos_token, "</s>", "<eos>"):
        if name in vocab:
            return int(vocab[name])
    raise ValueError("the tokenizer has no end-of-text token; give it an eos_token in tokenizer_config.json")


def prompt_prefix(tokenizer: Any) -> list[int]:
    """Returns the ids, such as Llama's BOS, that the tokenizer puts before a prompt."""
    prompt = tokenizer("a", return_special_tokens_mask=True)
    return list(prompt["input_ids"][: (*prompt["special_tokens_mask"], 0).index(0)])


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    context: str  # the text just before it, which is "" at the start of a document
    text: str
    ends_document: bool


class DocumentEncoder:
    """Turns documents into ids, however they are split into passages, and in bounded memory however long they are.

    Text cannot be tokenized in arbitrary parts: a token may span a cut, and many tokenizers add a space to the start
    of their input. So a document is cut only at a seam, where the text that follows is seen to change no token before
    it. Each piece is then tokenized after some context, whose ids are dropped.
    """

    PIECE = 1 << 14  # characters, after which the search for a seam starts
    CONTEXT = 256

    def __init__(self, tokenizer: Any, prefix: list[int]) -> None:
        self.tokenizer = tokenizer
        self.prefix = prefix
        self.end = end_of_text(tokenizer)
        self.context = ""
        self.pending = ""  # the document's text since its last seam
        self.searched = 0  # how much of that is known to have no seam

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def find_seam(self, first: int) -> int | None:
        """Tries the first few ends of words from `first` on."""
        word_ends = re.compile(r"(?<=\w)\W").finditer(self.pending, first, first + self.PIECE)
        for at in (end.start() for end in itertools.islice(word_ends, 16)):
            around = self.pending[at - self.CONTEXT : at + self.CONTEXT]
            before, both = self.tokenize([around[: self.CONTEXT], around])
            if both[: len(before)] == before:
                return at
        return None

    def cut(self, passage: str, ends_document: bool) -> Iterator[Piece]:
        self.pending += passage
        start = 0
        while self.searched + 2 * self.PIECE + self.CONTEXT < len(self.pending):
            self.searched += self.PIECE
            if seam := self.find_seam(self.searched):
                yield Piece(self.context, self.pending[start:seam], False)
                self.context = self.pending[seam - self.CONTEXT : seam]
                start = self.searched = seam
        self.pending = self.pending[start:]
        self.searched -= start
        if len(self.pending) > MAX_RECORD:
            raise ValueError("a document has a stretch of over 100 MB with no end of a word; is it text?")
        if ends_document:
            yield Piece(self.context, self.pending, True)
            self.context = self.pending = ""
            self.searched = 0

    def encode(self, passages: Iterable[tuple[str, bool]]) -> list[int]:
        """Each passage comes with whether it ends its document. The ids of one that does not may come later."""
        pieces = [piece for passage in passages for piece in self.cut(*passage)]
        encoded = self.tokenize([piece.context + piece.text for piece in pieces])
        ids: list[int] = []
        for i, piece in enumerate(pieces):
            if piece.context:
                ids += encoded[i][len(self.tokenize([piece.context])[0]) :]
            else:
                ids += self.prefix + encoded[i]
            if piece.ends_document:
                ids.append(self.end)
        return ids


# ----------------------------------------------------------------------------------------------------------------------
# encode: answers the trainer's messages, which moe/data/encoding.h describes.


def unpack_passages(message: bytes, decoder: codecs.IncrementalDecoder) -> Iterator[tuple[str, bool]]:
    at = 0
    while at < len(message):
        size, ends_document = struct.unpack_from("<II", message, at)
        at += 8 + size
        yield decoder.decode(message[at - size : at], final=bool(ends_document)), bool(ends_document)


def serve(respond: Callable[[bytes], bytes]) -> None:
    """Answers the trainer's requests, as moe/data/programs.h describes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get into the answers
    while header := sys.stdin.buffer.read(8):
        answer = respond(sys.stdin.buffer.read(int.from_bytes(header, "little")))
        answers.write(len(answer).to_bytes(8, "little") + answer)
        answers.flush()


def serve_encoding(a: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        tokenizer = load_tokenizer(a.tokenizer)
    encoder = DocumentEncoder(tokenizer, prompt_prefix(tokenizer) if a.prefix is None else json.loads(a.prefix))
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a passage may end inside a character
    serve(lambda request: array("I", encoder.encode(unpack_passages(request, decoder))).tobytes())


# ----------------------------------------------------------------------------------------------------------------------
# examples: turns chats into input_ids with labels. moe/data/chats.h starts this, and example_encoding.h reads them.

Record = dict[str, Any]

IGNORED_LABEL = -100
PLACEHOLDER = "\U0010fffd"  # a private character, which no template writes
ROLES = {  # transformers' roles, with the names that ShareGPT's many versions and Gemini have for them
    "system": ["system"],
    "user": ["user", "human"],
    "assistant": ["assistant", "gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"],
    "tool": ["tool", "observation"],
}
ROLE_OF_NAME = {name: role for role, names in ROLES.items() for name in names}


def as_message(turn: Any) -> Record:
    """Takes transformers' form or ShareGPT's. A table gives a null for each key that only other turns have."""
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value", ""))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    has_content = "content" in message or "value" in message or message.get("tool_calls")
    if not isinstance(role, str) or not isinstance(content, str) or not has_content:
        raise ValueError('each message needs a "role" and a "content" of text, or a "from" and a "value"')
    return {**message, "role": ROLE_OF_NAME.get(role.strip().lower(), role), "content": content}


def alpaca_turns(record: Record) -> list[Record]:
    """The "history" of earlier questions and answers is LLaMA-Factory's addition to the form."""
    given = record.get("input")
    if given is None or (isinstance(given, float) and math.isnan(given)):  # pandas has NaN for an empty cell
        given = ""
    if not isinstance(given, str):
        raise ValueError('its "input" must be text, in quotes')
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError('its "history" must be a list of [question, answer] pairs')
    last = [record["instruction"] + (f"\n\n{given}" if given else ""), record["output"]]
    texts = itertools.chain(*history, last)
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def chat_of(record: Record) -> tuple[list[Record], int] | None:
    """Returns a chat's messages, and how many of them are only its prompt. moe/data/records.h has the same order."""

    def has(kind: type, *keys: str) -> bool:
        return all(isinstance(record.get(key), kind) for key in keys)

    prompt_turns = 0
    if has(list, "messages") or has(list, "conversations"):
        turns = record["messages" if has(list, "messages") else "conversations"]
    elif has(str, "prompt", "completion"):
        return None
    elif has(list, "prompt", "completion"):
        turns = record["prompt"] + record["completion"]
        prompt_turns = len(record["prompt"])
    elif has(str, "instruction", "output"):
        turns = alpaca_turns(record)
    else:
        return None
    if len(turns) > MAX_MESSAGES:
        raise ValueError(f"it has over {MAX_MESSAGES} messages")
    messages = [as_message(turn) for turn in turns]
    if has(str, "system") and record["system"] and all(message["role"] != "system" for message in messages):
        return [{"role": "system", "content": record["system"]}, *messages], prompt_turns + 1
    return messages, prompt_turns


def shared_start(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Returns the length of the longest common prefix. Bisecting leaves the comparisons to C."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[:middle] == b[:middle] else (low, middle - 1)
    return low


def without_surrogates(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer takes."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


class ChatEncoder:
    """Tokenizes a chat as apply_chat_template does, and finds the tokens of its answers.

    A template may trim an answer, or write the last one differently from the others. So neither searching for the
    answer nor rendering the chat up to it tells where it is. Instead the whole chat is rendered again, with a
    placeholder for that one answer. The answer is where the two texts differ.
    """

    def __init__(self, tokenizer: Any, date: str) -> None:
        self.tokenizer = tokenizer
        self.today = datetime.datetime.fromisoformat(date)
        self.markers = {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

        # A short chat shows what the template writes after an answer, up to the next question or to the end.
        probe = [{"role": role, "content": PLACEHOLDER} for role in ("user", "assistant") * 2]
        *_, between_turns, _, after_last = self.render(probe, {}).split(PLACEHOLDER)
        self.reach = max(len(between_turns), len(after_last))
        self.turn_ends = [id for text in (between_turns, after_last) for id in self.first_marker(text)]

    def first_marker(self, text: str) -> list[int]:
        return [id for id in self.tokenize(text)["input_ids"] if id in self.markers][:1]

    def tokenize(self, text: str) -> Any:
        """The template writes any BOS itself."""
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def render(self, messages: list[Record], options: Record) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, strftime_now=self.today.strftime, **options
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, which may fail in any way
            raise ValueError(f"the chat template fails: {error}") from None
        return without_surrogates(text)

    def find_answer(self, text: str, messages: list[Record], index: int, options: Record) -> tuple[int, int] | None:
        """Returns the answer's range in `text`, with any reasoning and tool calls; None if the template drops it."""

        def render_with(content: str) -> str:
            stand_in = {"role": "assistant", "content": content}
            return self.render([*messages[:index], stand_in, *messages[index + 1 :]], options)

        other = render_with(PLACEHOLDER)
        if other == text:
            return None
        if messages[index].get("tool_calls") and render_with(messages[index]["content"]) == text:
            # The model would learn to end its turn where it should call a tool.
            raise ValueError('the chat template does not write "tool_calls", so they must be part of the "content"')
        start = shared_start(text, other)
        return start, len(text) - shared_start(text[start:][::-1], other[start:][::-1])

    def encode(self, record: Record, messages: list[Record], prompt_turns: int) -> Record:
        options = {key: record[key] for key in ("tools", "documents") if record.get(key)}
        if isinstance(options.get("tools"), str):
            options["tools"] = json.loads(options["tools"])
        options.update(record.get("chat_template_kwargs") or {})
        answers = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
        answers = [i for i in answers if i >= prompt_turns]
        if not answers:
            return {"input_ids": []}
        text = self.render(messages, options)
        encoded = self.tokenize(text)
        ids = encoded["input_ids"]
        starts, ends = zip(*encoded["offset_mapping"])
        counted: set[int] = set()
        turn_ends: set[int] = set()

        for index in answers:
            if not (found := self.find_answer(text, messages, index, options)):
                continue
            first, after = (bisect.bisect_right(ends, at) for at in found)
            nearby = range(after, bisect.bisect_right(starts, found[1] + self.reach))
            end = next((i for i in nearby if ids[i] in self.markers), None)
            if end is None and index == len(messages) - 1:
                # The template has no end token, so the model must learn to stop at whatever opens the next turn.
                end = len(ids)
                ids.append(self.turn_ends[0] if self.turn_ends else end_of_text(self.tokenizer))
            if end is None:
                counted.update(range(first, bisect.bisect_left(starts, found[1])))
            else:
                counted.update(range(first, end + 1))
                turn_ends.add(end)
        return {
            "input_ids": ids,
            "labels": [id if i in counted else IGNORED_LABEL for i, id in enumerate(ids)],
            "moe_data_turn_ends": [int(i in turn_ends) for i in range(len(ids))],
        }

    def ask(self, question: str) -> Record:
        text = self.render([{"role": "user", "content": question}], {"add_generation_prompt": True})
        return {"input_ids": self.tokenize(text)["input_ids"], "turn_ends": self.turn_ends}


def encode_completion(encoder: DocumentEncoder, prompt: str, completion: str) -> Record:
    """This follows encode_completion in moe/data/example_encoding.h."""
    alone, joined = encoder.tokenize([without_surrogates(prompt), without_surrogates(prompt + completion)])
    shared = shared_start(alone, joined)
    ignored, counted = encoder.prefix + joined[:shared], joined[shared:]
    if counted[-1:] != [encoder.end]:
        counted.append(encoder.end)
    return {"input_ids": ignored + counted, "labels": [IGNORED_LABEL] * len(ignored) + counted}


class ExampleConverter:
    """The first request has the tokenizer's files. Each later one has lines of JSONL, and gets as many back."""

    def __init__(self) -> None:
        self.setup: Record = {}

    @functools.cached_property
    def tokenizer(self) -> Any:
        package("transformers", "jinja2")  # transformers renders chats with jinja2, but does not install it
        files = self.setup["files"]
        if "folder" in self.setup:  # it has no tokenizer.json, so only transformers knows which files it needs
            tokenizer = load_tokenizer(self.setup["folder"])
            tokenizer.chat_template = files.get("chat_template.jinja", tokenizer.chat_template)
            return tokenizer
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content.encode())
            return load_tokenizer(folder)

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.setup["date"])

    @functools.cached_property
    def documents(self) -> DocumentEncoder:
        return DocumentEncoder(self.tokenizer, prompt_prefix(self.tokenizer))

    def convert(self, record: Any) -> Record | None:
        """Returns None for a record that the trainer reads, or refuses, by itself."""
        is_example = isinstance(record, dict) and not isinstance(record.get("text", 0), (str, type(None)))
        if not is_example or isinstance(record.get("input_ids"), list):
            return None
        if chat := chat_of(record):
            return self.chats.encode(record, *chat)
        if self.setup["encodes_completions"] and all(isinstance(record.get(k), str) for k in ("prompt", "completion")):
            return encode_completion(self.documents, record["prompt"], record["completion"])
        return None

    def convert_line(self, line: bytes) -> bytes:
        try:
            record = json.loads(line.decode(errors="replace").removeprefix("\ufeff"))
        except (ValueError, RecursionError):
            return line
        try:
            converted = self.convert(record)
        except (ValueError, TypeError, KeyError) as error:
            converted = {"moe_data_problem": f"cannot be read as a chat: {error}; mend or remove it"}
        return line if converted is None else json.dumps(converted).encode()

    def respond(self, request: bytes) -> bytes:
        if self.setup:
            return b"\n".join(map(self.convert_line, request.split(b"\n")))
        self.setup = json.loads(request)
        end_of_text(self.tokenizer)  # a tokenizer that cannot serve is no fault of a record
        return json.dumps(self.chats.ask(self.setup["question"]) if "question" in self.setup else {}).encode()


# ----------------------------------------------------------------------------------------------------------------------
# shards: streams a data set through a tokenizer, into llm.c's shards.


def batches_of_ids(a: argparse.Namespace, tokenizer: Any) -> Iterator[list[int]]:
    rows = package("datasets").load_dataset(a.dataset, a.name, data_files=a.data_files, split=a.split, streaming=True)
    encoder = DocumentEncoder(tokenizer, prompt_prefix(tokenizer))
    for batch in rows.iter(1000):
        if not all(text is None or isinstance(text, str) for text in batch.get(a.text_key, [0])):
            sys.exit(f"{a.dataset} has no column of strings {a.text_key!r}; give --text-key one of: {', '.join(batch)}")
        yield encoder.encode((text, True) for text in batch[a.text_key] if text)


def write_shards(a: argparse.Namespace, tokenizer: Any, folder: Path) -> int:
    wide = max(tokenizer.get_vocab().values()) >= 1 << 16
    magic_and_version = (20240801, 7) if wide else (20240520, 1)
    total = 0
    for batch in batches_of_ids(a, tokenizer):
        ids = array("I" if wide else "H", batch[: a.tokens - total])
        while ids:
            number, filled = divmod(total, a.shard_tokens)
            part, ids = ids[: a.shard_tokens - filled], ids[a.shard_tokens - filled :]
            with (folder / f"shard-{number:06d}.bin").open("r+b" if filled else "wb") as shard:
                shard.write(struct.pack("<3i", *magic_and_version, filled + len(part)).ljust(1024, b"\0"))
                shard.seek(0, os.SEEK_END)
                shard.write(part.tobytes())
            total += len(part)
        if sys.stderr.isatty():
            print(f"{total:,} tokens", end="\r", file=sys.stderr)
        if total == a.tokens:
            break
    return total


def make_shards(a: argparse.Namespace) -> None:
    if a.tokens < 1 or not 0 < a.shard_tokens < 1 << 31:
        sys.exit("--tokens must be positive, and --shard-tokens from 1 to 2^31 - 1.")
    if a.out.exists() and (not a.out.is_dir() or any(a.out.iterdir())):
        sys.exit(f"{a.out} is there already; remove it, or choose another --out.")

    a.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{a.out.name}-", dir=a.out.parent) as aside:
        folder = Path(aside, "shards")
        tokenizer = load_tokenizer(a.tokenizer)
        tokenizer.save_pretrained(folder)
        total = write_shards(a, tokenizer, folder)
        if not total:
            sys.exit(f"{a.dataset} has no text in {a.text_key!r}.")
        kept = ("shard-", "tokenizer", "special_tokens_map", "chat_template", "additional_chat_templates")
        for path in folder.iterdir():  # train_moe would take any other file there for text
            if not path.name.startswith(kept):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        folder.replace(a.out)
    print(f"{a.out}: {total} tokens")


# ----------------------------------------------------------------------------------------------------------------------
# The command line


def count(written: str) -> int:
    return int(float(written))  # so that 1e9 works


def add_shards_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Streams a Hugging Face data set through any Hugging Face tokenizer, into token shards for train_moe --data. "
        "The tokenizer is saved beside the shards, and the folder appears once it is whole. "
        "This needs `pip install datasets transformers`."
    )
    parser.add_argument("dataset", help="a name on the hub, a folder, or a format such as parquet with --data-files")
    parser.add_argument("--name", help="the data set's configuration")
    parser.add_argument("--data-files", nargs="+")
    parser.add_argument("--split", default="train")
    parser.add_argument("--text-key", default="text")
    parser.add_argument("--tokenizer", required=True, help="a name on the hub, a folder, or a tokenizer.json")
    parser.add_argument("--out", required=True, type=Path, help="a new folder")
    parser.add_argument("--tokens", type=count, default=sys.maxsize, help="stop after this many")
    parser.add_argument("--shard-tokens", type=count, default=10**8)
    parser.set_defaults(run=make_shards)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    add_shards_arguments(commands.add_parser("shards", help="tokenize a Hugging Face data set into shards"))

    records = commands.add_parser("records", help="turn the file on standard input into JSONL")
    records.add_argument("kind", choices=["JSON", "CSV", "Parquet", "Arrow"])
    records.add_argument("--text-key", default="text", help="the column to keep")
    records.set_defaults(run=write_records)

    encode = commands.add_parser("encode", help="tokenize the passages that the trainer sends")
    encode.add_argument("--tokenizer", required=True, help="a folder, or a tokenizer.json")
    encode.add_argument("--prefix", help="the ids that start a document, as a JSON list; else those of a prompt")
    encode.set_defaults(run=serve_encoding)

    examples = commands.add_parser("examples", help="tokenize the chats that the trainer sends")
    examples.set_defaults(run=lambda _: serve(ExampleConverter().respond))
    return parser


def main(parser: argparse.ArgumentParser) -> None:
    """An error is one line, since the trainer quotes the last line of ours."""
    a = parser.parse_args()
    try:
        a.run(a)
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(128 + signal.SIGINT)  # the reader has gone, or the user has
    except (OSError, ValueError, ImportError, RecursionError) as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main(command_line())
