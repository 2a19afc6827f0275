"""What `altopt compare` reads from `--data`, and which tokens it scores."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from altopt.cli import text
from altopt.cli.corpus import NOTHING, Corpus
from altopt.cli.errors import UsageError
from altopt.cli.examples import Encoder
from altopt.cli.text import byte_tokens, read_rows

TEXT = "Où est le café?\nIci.\n"
CPU = torch.device("cpu")
ASKING = "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATE = "{% for t in messages %}[{{ t.role }}]{{ t.content }}</s>{% endfor %}" + ASKING
THINKS_LAST = TEMPLATE.replace("{{ t.content }}", "{{ '<hm>' * (loop.last and t.role != 'user') }}{{ t.content }}")
Q1, A1, Q2, A2 = ({"role": role, "content": f"{role[0]}{n}"} for n in "12" for role in ("user", "assistant"))


def tokenizer(template=TEMPLATE):
    """Its tokens are bytes, `</s>` and `ab`."""
    vocabulary = {token: number for number, token in enumerate([*pre_tokenizers.ByteLevel.alphabet(), "ab"])}
    letters = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>", chat_template=template)


@pytest.fixture
def read(tmp_path):
    def rows_and_source(content, name="data.jsonl", encoding=None, rows=1, length=None, tokenizer=None):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, encoding, rows, Encoder(tokenizer, length or 1024), length or 1)

    return rows_and_source


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("written", "named"), [("utf-8", None), ("utf-8-sig", None), ("utf-16", "utf-16"), ("cp1252", "cp1252")]
)
def test_utf8_or_the_named_encoding_is_read_with_any_line_ends(read, written, named, newline):
    rows, _ = read(TEXT.replace("\n", newline).encode(written), "text.txt", named)
    assert rows[:, 0, 0].tolist() == byte_tokens(TEXT).tolist()


def test_bytes_are_numbered_among_those_that_occur():
    assert byte_tokens("cabé").tolist() == [2, 0, 1, 4, 3]


@pytest.mark.parametrize(
    ("record", "template", "whole", "scored"),
    [
        ({"text": "one"}, TEMPLATE, "one</s>", "one</s>"),
        ({"text": "one</s>", "prompt": None, "id": 3}, TEMPLATE, "one</s>", "one</s>"),
        ({"prompt": "2+2=", "completion": "4"}, TEMPLATE, "2+2=4</s>", "4</s>"),
        ({"prompt": "ca", "completion": "bs"}, TEMPLATE, "cabs</s>", "abs</s>"),
        ({"messages": [Q1, A1], "prompt": "u1"}, TEMPLATE, "[user]u1</s>[assistant]a1</s>", "a1</s>"),
        ({"messages": [Q1, A1, Q2, A2]}, TEMPLATE, None, "a1</s>a2</s>"),
        ({"messages": [Q1, A1, Q2]}, TEMPLATE, None, "a1</s>"),
        ({"messages": [Q1, A1, Q2, A2]}, THINKS_LAST, None, "a1</s><hm>a2</s>"),
        ({"prompt": [Q1, A1, Q2], "completion": [A2]}, TEMPLATE, None, "a2</s>"),
        ({"messages": [Q1, A1]}, None, "user: u1\nassistant: a1</s>", " a1</s>"),
        (
            {"messages": [Q1, A1], "tools": '[{"name": "f"}]', "chat_template_kwargs": {"mood": "!"}},
            "{{ tools[0].name }}{{ mood }}" + TEMPLATE,
            "f![user]u1</s>[assistant]a1</s>",
            "a1</s>",
        ),
    ],
)
def test_only_the_answers_are_scored(read, record, template, whole, scored):
    words, turns = tokenizer(template), record.get("messages", [Q1, A1, Q2, A2])
    ((ids, labels),), source = read(json.dumps(record), tokenizer=words)
    assert words.decode(ids) == (whole or words.apply_chat_template(turns, tokenize=False))
    assert words.decode(labels[labels != NOTHING]) == scored
    assert torch.equal(labels[labels != NOTHING], ids[labels != NOTHING])
    assert ("for want of a chat template" in source) == (template is None)


def test_jsonl_is_known_by_its_first_line_whatever_its_name(read):
    rows, _ = read('\ufeff\r\n{"prompt": "a\u2028", "completion": "b"}\r\n\r\n', "data.txt")
    assert rows.tolist() == [[[*"a\u2028b\n".encode()], [NOTHING] * 4 + [*b"b\n"]]]


def test_an_example_is_cut_at_the_length_and_left_out_if_its_answer_is_lost(read):
    lines = '{"prompt": "long", "completion": "a"}\n{"prompt": "s", "completion": "answer"}'
    rows, source = read(lines, length=3)
    assert rows.tolist() == [[[*b"san"], [NOTHING, *b"an"]]]
    assert "1 left out, with no answer within 3 tokens" in source
    with pytest.raises(UsageError, match="raise --length"):
        read(lines.partition("\n")[0], length=3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "Unterminated string"),
        ('[{"text": "a"}]', "must be a JSON object"),
        ('{"instruction": "a", "output": "b"}', "it has 'instruction'"),
        ('{"prompt": "a"}', "'prompt' and 'completion'"),
        ('{"prompt": "a", "completion": 4}', r"'completion' \(int\)"),
        (json.dumps({"prompt": [Q1], "completion": "a"}), r"'prompt' \(list\), 'completion' \(str\)"),
        ('{"messages": [{"from": "human", "value": "a"}]}', "a 'role' and a 'content'"),
        (json.dumps({"messages": [Q1, A1 | {"role": "gpt"}]}), "the role 'assistant'"),
        (json.dumps({"messages": [Q1, A1 | {"content": None}]}), "'content'"),
        (json.dumps({"messages": [Q1, {"role": "assistant", "text": "a"}]}), "'content'"),
        (r'{"text": "\ud83d"}', "surrogates"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(read, line, cause):
    with pytest.raises(UsageError, match=f"data.jsonl, line 3: .*{cause}"):
        read('{"text": "good"}\n\n' + line, tokenizer=tokenizer())


@pytest.mark.parametrize(("name", "line"), [("text.txt", b"word "), ("data.jsonl", b'{"text": "word"}\n')])
def test_no_more_is_read_than_the_run_needs(read, monkeypatch, name, line):
    monkeypatch.setattr(text, "_CHARACTERS", 100)
    content = line * 50_000 + b"\xff is not UTF-8"
    for wanted in (10, 300):
        rows, source = read(content, name, rows=wanted, length=4)
        assert wanted <= len(rows) < 10 * wanted
        assert source.startswith("the first ")
    with pytest.raises(UsageError, match="--encoding"):
        read(content, name, rows=10**6, length=4)


def test_held_out_rows_are_never_trained_on():
    corpus = Corpus.drawn(torch.arange(20_000).view(-1, 1, 8).expand(-1, 2, -1), (500, 2, 4), seed=1)
    held_out, trained = (corpus.batch(rows, CPU).ids for rows in (corpus.held_out, corpus.steps.flatten()))
    assert (held_out.shape, trained.shape) == ((32, 8), (4000, 8))
    assert held_out.max() > 17_000
    assert not torch.isin(held_out, trained).any()


def test_a_batch_is_as_long_as_its_longest_row_backwards_too(read):
    rows, _ = read("\n".join(json.dumps({"prompt": "q", "completion": answer}) for answer in ("a", "bc", "longest")))
    corpus, both = Corpus(rows, None, None), torch.arange(2)
    batch = corpus.batch(both, CPU)
    assert batch.ids.tolist() == [[*b"qa\n\0"], [*b"qbc\n"]]
    assert (batch.scored, batch.mask.sum(1).tolist()) == (5, [3, 4])
    assert corpus.backwards().batch(both, CPU).ids.tolist() == [[*b"\naq\0"], [*b"\ncbq"]]
