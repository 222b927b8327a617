"""From a conversation to its ids, and which of them are the assistant's: by a tokenizer's template, or by ours."""

import json
import os
import re
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ..configs import UserError
from .fields import BadRecord

if TYPE_CHECKING:
    from .huggingface import HuggingFace
    from .tokenizer import Tokenizer

Messages = list[dict[str, Any]]

# What `plain_turns` does, for `transformers`.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'].capitalize() + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_MARK = "\ufdd1\ufdd2"  # Stands in for an answer. Unicode keeps these for such uses.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Rendered(NamedTuple):
    """A conversation up to the token that ends its last answer, or else up to the opening of the next."""

    ids: list[int]
    answers: list[range]  # The places of each answer's ids, with the one that ends it.


def plain_turns(messages: Messages) -> list[tuple[str, str | None]]:
    """Our own template, as each answer and the text since the one before. An answer that is still due is None."""
    turns, text = [], ""
    for message in messages:
        text += f"{message['role'].capitalize()}:\n"
        if message["role"] == "assistant":
            turns.append((text, message["content"]))
            text = ""
        else:
            text += f"{message['content']}\n\n"
    return [*turns, (f"{text}Assistant:\n", None)] if text or not turns else turns


def encode_turns(tokenizer: "Tokenizer", turns: list[tuple[str, str | None]]) -> Rendered:
    """No token spans a prompt and its answer, since a model that answers has been given the prompt's."""
    ids, answers = [], []
    for prompt, answer in turns:
        ids += tokenizer.encode(prompt)
        if answer is not None:
            start = len(ids)
            ids += [*tokenizer.encode_sequel(answer), tokenizer.eos_id]
            answers.append(range(start, len(ids)))
    return Rendered(ids, answers)


class Template:
    """A tokenizer's own chat template. It is a stranger's code, so it runs only in Jinja's sandbox."""

    def __init__(self, source: str, tokenizer: "HuggingFace") -> None:
        from jinja2 import TemplateSyntaxError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self._tokenizer = tokenizer
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        given = {"raise_exception": _refuse, "strftime_now": lambda format: datetime.now().strftime(format)}
        given |= {"tools": None, "documents": None, **tokenizer.named_tokens}
        # `transformers` has a tag with which a template may mark the answers. They are found without it here.
        source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = sandbox.from_string(source, given)
        except TemplateSyntaxError as error:
            raise UserError(f"the tokenizer's chat template is invalid at line {error.lineno}: {error}") from None

    @cached_property
    def ending(self) -> str:
        """The special token that follows an answer, or nothing."""
        text = self._render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}])
        after = text.partition(_MARK)[2].lstrip()
        return max((token for token in self._tokenizer.added if after.startswith(token)), key=len, default="")

    def encode(self, messages: Messages) -> Rendered:
        messages = [message | {"content": self._tokenizer.escape(message["content"])} for message in messages]
        answered = bool(messages) and messages[-1]["role"] == "assistant"
        text = self._render(messages, opening=not answered)
        turns = [turn for turn, message in enumerate(messages) if answered and message["role"] == "assistant"]
        spans = [self._find_answer(messages, turn, text) for turn in turns]
        ids, answers = self._tokenizer.encode_spans(text[: spans[-1][1]] if answered else text, spans)
        if answered and not self.ending:
            ids.append(self._tokenizer.eos_id)
            answers[-1] = range(answers[-1].start, len(ids))
        return Rendered(ids, answers)

    def _find_answer(self, messages: Messages, turn: int, text: str) -> tuple[int, int]:
        """An answer is what changes in the text when its content does.

        Rendering ever longer beginnings would not do: some templates write a turn differently once it is past.
        """
        marked = self._render([*messages[:turn], {"role": "assistant", "content": _MARK}, *messages[turn + 1 :]])
        before, found, after = marked.partition(_MARK)
        if not found or not text.endswith(after):
            raise BadRecord(f"the chat template does not write message {turn + 1} in a place of its own")
        start, stop = len(os.path.commonprefix([before, text])), len(text) - len(after)  # noqa: RUF071 (not paths)
        if turn and text.startswith(opening := self._render(messages[:turn], opening=True)):
            start = min(start, len(opening))  # The model also has to write what comes before the content.
        if self.ending and after.lstrip().startswith(self.ending):
            stop += after.index(self.ending) + len(self.ending)
        return start, stop

    def _render(self, messages: Messages, opening: bool = False) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=opening)
        except Exception as error:  # A template can fail in all the ways that Python can.
            raise BadRecord(f"the chat template refuses these messages: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
