"""Prompts from files and chat templates, stop strings, and text on a terminal."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from dsa_compile import DsaError
from dsa_compile.cli.prompts import Codec, Prompt, read_prompts
from dsa_compile.cli.stream import Output
from dsa_compile.model.checkpoints.load_model import Source
from tests import checkpoints

TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[bot]' * add_generation_prompt }}"
QUICK = "--backend", "eager", "--layers", 1, "--ignore-eos"
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder(folders, tmp_path_factory):
    """With a byte-level tokenizer that is declared as Llama's, as DeepSeek's is."""
    folder = checkpoints.variant(folders["deepseek"], tmp_path_factory.mktemp("text"))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = {c for piece, _ in split.pre_tokenize_str("é€\x1b" + bytes(range(32, 127)).decode()) for c in piece}
    words = ["<s>", *sorted(letters), *(f"w{i}" for i in range(199 - len(letters)))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def codec(folder):
    return Codec(Source.open(folder))


def test_prompts_encode_as_in_transformers(folder, codec):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert codec.encode(Prompt("", "prompt", "a café"), chat=False) == theirs("a café").input_ids
    want = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert codec.encode(Prompt("", "messages", CHAT), chat=False) == want
    assert codec.decode(codec.encode(Prompt("", "prompt", "a café"), chat=True), special=True) == "<s>[user]a café[bot]"


def test_a_file_gives_what_the_flags_do(command, folder, tmp_path):
    def result(*args):
        sampling = "--temperature", 1, "--seed", 4, "--top-k", 50, "--top-p", 0.9, "--prompt-logprobs"
        return json.loads(
            command("generate", folder, *args, "--chat", *sampling, *QUICK, "--max-new-tokens", 3, "--json")[1]
        )

    records = "a café", {"messages": [{"role": "user", "content": " two"}], "id": 7}, {"prompt": " two", "seed": 5}
    (tmp_path / "a.txt").write_bytes("a café\r\n\r\n two\r\n".encode("utf-8-sig"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    want, lines = result("--prompt", "a café", "--prompt", " two"), result("--prompt-file", tmp_path / "a.jsonl")
    assert result("--prompt-file", tmp_path / "a.txt") == want and len(want["prompt_logprobs"][1]) == 15
    assert lines["text"][:2] == want["text"] and lines["text"][2] != lines["text"][1]


def test_json_lines_are_known_by_their_first_line_too(tmp_path):
    (tmp_path / "p").write_text('{"prompt_ids": [1, 2]}\n[3]\n' + json.dumps({"prompt": CHAT}))
    assert [p[1:3] for p in read_prompts(tmp_path / "p")] == [
        ("prompt_ids", [1, 2]),
        ("prompt_ids", [3]),
        ("messages", CHAT),
    ]
    (tmp_path / "p").write_text('{"a": 1} is JSON\u2028or not\n[3]', "utf-8")
    assert [p.value for p in read_prompts(tmp_path / "p")] == ['{"a": 1} is JSON\u2028or not', "[3]"]


def test_json_as_other_tools_write_it(tmp_path):
    records = [{"prompt": "a", "prompt_ids": None, "seed": 12.0}, {"prompt": None, "prompt_ids": [1.0], "seed": None}]
    want = [("prompt", "a", 12), ("prompt_ids", [1], None)]
    for saved, prompts in (records, want), (records[0], want[:1]), (CHAT, [("messages", CHAT, None)]):
        (tmp_path / "p.json").write_text(json.dumps(saved, indent=2))
        assert repr([p[1:4] for p in read_prompts(tmp_path / "p.json")]) == repr(prompts)


def test_a_message_that_the_template_would_drop_is_refused(codec, monkeypatch):
    monkeypatch.setattr(
        codec.tokenizer, "chat_template", "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(DsaError, match="line 4: the chat template leaves out the role 'User'"):
        codec.encode(Prompt("line 4", "messages", [{"role": "User", "content": "Hi"}]), chat=False)


CALLS = "{% for m in messages %}{{ m.content or '' }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"
TOOLS = "{% for t in tools or [] %}{{ t.name }}:{% endfor %}{{ mood }}" + CALLS.replace("CALL", "")
ASK = {"role": "user", "content": "Hi"}


def calling(arguments):
    return {"messages": [ASK, {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}]}


def text_of(record, template, codec, monkeypatch, tmp_path):
    monkeypatch.setattr(codec.tokenizer, "chat_template", template)
    (tmp_path / "p.jsonl").write_text(json.dumps(record))
    return codec.decode(codec.encode(*read_prompts(tmp_path / "p.jsonl"), chat=False))


@pytest.mark.parametrize(
    ("record", "template", "want"),
    [
        ({"messages": [ASK], "tools": [{"name": "add"}], "chat_template_kwargs": {"mood": "!"}}, TOOLS, "add:!Hi"),
        ({"messages": [ASK], "tools": '[{"name": "add"}]'}, TOOLS, "add:Hi"),
        (calling('{"x": 1.0}'), CALLS.replace("CALL", "{{ c.function.arguments.x }}"), "Hi1.0"),
        (calling({"x": 1.0}), CALLS.replace("CALL", "{{ c.function.arguments.x }}"), "Hi1.0"),
        (calling('{"x":1}'), CALLS.replace("CALL", "{{ '>' + c.function.arguments }}"), 'Hi>{"x":1}'),
        ({"messages": [ASK | {"content": [{"type": "text", "text": "Hi"}]}]}, CALLS, "Hi"),
    ],
)
def test_tools_and_their_calls_reach_the_template(codec, monkeypatch, tmp_path, record, template, want):
    assert text_of(record, template, codec, monkeypatch, tmp_path) == want


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [ASK], "tools": [{"name": "add"}]}, "leaves out the tools"),
        ({"messages": [ASK, {"role": "tool", "content": "Hi"}]}, "leaves out the role 'tool'"),
        ({"messages": [ASK | {"content": [{"type": "image_url", "image_url": {}}]}]}, "not text"),
        ({"prompt": "Hi", "tools": [{"name": "add"}]}, "need messages, or text with --chat"),
        ({"prompt": "a" * 16_000_001}, "but the limit is 16000000"),
        ({"prompt": "a " * 500_000}, "past the model's limit of 256 tokens"),
    ],
    ids=range(6),
)
def test_what_would_not_reach_the_model_is_refused(codec, monkeypatch, tmp_path, record, message):
    with pytest.raises(DsaError, match=message):
        text_of(
            record,
            "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
            codec,
            monkeypatch,
            tmp_path,
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n\n{"prompt": "b",', "line 3 is not a whole JSON value"),
        (b'[\n"a",\n"b" "c"\n]', "line 3 is not valid JSON"),
        (b'{"question": "a"}', "line 1 needs one of the keys prompt, prompt_ids, messages, but has question"),
        (b'{"prompt": "a", "prompt_ids": [1]}', "but has prompt, prompt_ids"),
        (b'{"prompt_ids": "1,2"}', "prompt_ids must be a list of token ids"),
        (b'["a", "b"]\n"c"', "line 1: prompt must be text"),
        (b'["a",\n{"prompt": null, "id": 1}]', "entry 2 needs one of the keys .* but has id"),
        (b'{"prompt": "a", "seed": 1.5}', "seed must be an integer"),
        (b'"caf\xe9"', "not UTF-8 text, at byte 4"),
        ('"a"'.encode("utf-16-le"), "not UTF-8 text"),
        (b"\n \n", "holds no prompt"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(DsaError, match=message):
        list(read_prompts(tmp_path / "p.jsonl"))


def test_a_stop_string_ends_a_request_and_is_left_out(command, folder, codec):
    args = "generate", folder, "--prompt", "Hello", "--prompt", "Bye", *QUICK, "--max-new-tokens", 10, "--json"
    free = json.loads(command(*args)[1])
    before, stop = codec.decode(free["tokens"][0][:4]), codec.decode(free["tokens"][0][4:6])
    stopped = json.loads(command(*args, "--stop", "never", "--stop", stop)[1])
    assert stopped["tokens"] == [free["tokens"][0][:6], free["tokens"][1]]
    assert stopped["text"] == [before, free["text"][1]] and len(stopped["logprobs"][0]) == 6


@pytest.mark.parametrize(
    ("stop", "kept", "length"),
    [("<s>", "ab", 3), ("b<s>c", "a", 4), ("c<s>é", "ab", 7), ("bc", "a", 4), ("éd", "abc", 8)],
)
def test_a_stop_string_may_hold_or_span_a_special_token(codec, stop, kept, length):
    output, tokens = Output(codec, [stop], as_text=True), codec.encode(Prompt("", "prompt", "ab<s>c<s>éde"), False)[1:]
    assert (output.stop(tokens, 0), output.line(tokens[:length])) == (length, kept)
    assert "<" not in stop or all(kept.startswith(output.line(tokens[:n], done=False)) for n in range(length))


def test_only_settled_text_is_shown_and_escapes_stay_text(codec):
    pieces, output = [], Output(codec, ["END"], as_text=True)
    output.stream_to(SimpleNamespace(write=pieces.append, flush=lambda: None), lambda: None)
    tokens = codec.encode(Prompt("", "prompt", "é\x1b[2J EN€END!"), chat=False)[1:]
    length = output.stop(tokens, 3)
    for count in range(1, length + 1):
        output.show(1, tokens, done=True)
        output.show(0, tokens[:count], done=count == length)
    assert length == len(tokens) - 1
    assert list(filter(None, pieces)) == ["é", r"\x1b", "[", "2", "J", " ", "EN€", "\n"]


def test_text_streams_to_a_terminal_and_is_followed_by_its_rate(command, folder, monkeypatch):
    args = "generate", folder, "--prompt", "Hello", "--prompt", "Bye", *QUICK, "--max-new-tokens", 6
    piped, calls, show = command(*args)[1], [], Output.show
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(
        Output, "show", lambda self, *args, **more: calls.append(len(args[1])) or show(self, *args, **more)
    )
    *lines, rate = command(*args)[1].splitlines(keepends=True)
    assert "".join(lines) == piped.replace("\x1b", r"\x1b") and set(calls) == {1, 2, 3, 4, 5, 6}
    assert re.fullmatch(r"12 tokens in [\d.]+ s, [\d.]+ tokens/s once running\n", rate)
