"""Turning a line of JSONL, in one of TRL's forms, into tokens and the labels of its answers."""

import json
from typing import Any

from altopt.cli.corpus import NOTHING

_FORMS = "each line must be a JSON object with 'messages', with 'prompt' and 'completion', or with 'text'"
_MOST_CHARACTERS_PER_TOKEN = 32
"""What lies far beyond the end of a row is not worth tokenizing."""


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


class Encoder:
    """Without a tokenizer, the tokens are bytes. An example is cut off after `length` tokens."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self.tokenizer, self.length, self.lacked_a_template = tokenizer, length, False
        self._end = getattr(tokenizer, "eos_token", None) or "\n"

    def tokens(self, text: str, special: bool = False) -> list[int]:
        data = text.encode()  # This also refuses half of a surrogate pair, by name.
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False) if self.tokenizer else list(data)

    def example(self, line: str) -> tuple[list[int], list[int]]:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.pos + 1}; {_FORMS}") from error
        match record:
            case {"prompt": str(prompt), "completion": str(completion)}:
                ids = self._row(prompt + completion.removesuffix(self._end) + self._end, special=True)
                answers = [range(_shared(self._row(prompt, special=True), ids), len(ids))]
            case {"prompt": list(prompt), "completion": list(completion)}:
                ids, answers = self._conversation(prompt + completion, len(prompt), record)
            case {"messages": list(turns)}:
                ids, answers = self._conversation(turns, 1, record)
            case {"text": str(text)}:
                ids = self._row(text.removesuffix(self._end) + self._end, special=True)
                answers = [range(len(ids))]
            case dict():
                found = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in record.items())
                raise ValueError(f"it has {found or 'no keys'}; {_FORMS}, as strings or as lists of turns")
            case _:
                raise ValueError(_FORMS)
        scored = set().union(*answers)
        return ids, [token if place in scored else NOTHING for place, token in enumerate(ids)]

    def _row(self, text: str, special: bool = False) -> list[int]:
        return self.tokens(text[: self.length * _MOST_CHARACTERS_PER_TOKEN], special)[: self.length]

    def _conversation(self, turns: list[Any], first: int, record: dict[str, Any]) -> tuple[list[int], list[range]]:
        """The tokens, and the places of each answer from turn `first` on. Few chat templates mark their answers."""
        if not all(map(_is_turn, turns)):
            raise ValueError("each turn must be an object with a 'role' and a 'content'")
        numbers = [number for number in range(first, len(turns)) if turns[number]["role"] == "assistant"]
        if not numbers:
            raise ValueError("it has no answer to score: no turn after the prompt has the role 'assistant'")
        ids, answers = self._row(self._written(turns, record)), []
        for number in numbers:
            start = _shared(self._row(self._written(turns[:number], record, asking=True)), ids)
            through = ids if number == len(turns) - 1 else self._row(self._written(turns[: number + 1], record))
            end = _shared(through, ids)
            if end < len(through) - 1:  # Some templates, such as Qwen3's, write the last answer unlike earlier ones.
                end = [*ids, closing := self.tokens(self._end)[-1]].index(closing, start) + 1
            answers.append(range(start, end))
        return ids, answers

    def _written(self, turns: list[Any], record: dict[str, Any], asking: bool = False) -> str:
        if getattr(self.tokenizer, "chat_template", None):
            tools = json.loads(record["tools"]) if isinstance(record.get("tools"), str) else record.get("tools")
            options = {"tools": tools or None, "add_generation_prompt": asking, "tokenize": False}
            return self.tokenizer.apply_chat_template(turns, **options, **record.get("chat_template_kwargs") or {})
        if not all(isinstance(turn.get("content"), str) for turn in turns):
            raise ValueError("without a chat template, each turn's 'content' must be a string")
        self.lacked_a_template = True
        ends = [self._end if turn["role"] == "assistant" else "\n" for turn in turns]
        lines = (f"{turn['role']}: {turn['content']}{end}" for turn, end in zip(turns, ends, strict=True))
        return "".join(lines) + "assistant:" * asking


def _is_turn(turn: Any) -> bool:
    """A template would write a missing content as nothing, or as "None"."""
    return isinstance(turn, dict) and "role" in turn and (turn.get("content") is not None or "tool_calls" in turn)


def _shared(some: list[int], others: list[int]) -> int:
    """The number of tokens with which both begin. A token may straddle the end of a prompt."""
    differences = (place for place, (one, other) in enumerate(zip(some, others, strict=False)) if one != other)
    return next(differences, min(len(some), len(others)))
