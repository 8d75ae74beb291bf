"""Turns a user's rows into one of the layouts that SFTTrainer takes."""

from dataclasses import dataclass, field
from typing import Any

from data_loading import Row, cells, column_key, columns_of, texts

# For a tokenizer without a chat template. It is saved with the adapter, which is then prompted as it was trained.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '### Response: ' + message.content + eos_token }}"
    "{% elif message.role == 'user' %}{{ '### Instruction:\\n' + message.content + '\\n' }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Response:' }}{% endif %}"
)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")


@dataclass
class Columns:
    """By default, the layout is told from the columns' names."""

    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    text_column: str | None = field(default=None, metadata={"help": "Text to learn whole, with no chat template."})


def training_rows(rows: list[Row], columns: Columns) -> list[Row]:
    """Rows of `text`, of `messages`, or of `prompt` and `completion` as conversations."""
    layout = _layout(columns_of(rows), columns)
    if "text" in layout:
        return [{"text": text} for text in texts(rows, layout["text"])]
    if "messages" in layout:
        found = {"messages": _conversations(rows, layout["messages"], None)}
    else:
        found = {name: _conversations(rows, layout[name], role) for name, role in ROLES.items()}
    if column_key(layout.get("prompt", "")) == "instruction" and column_key(layout["completion"]) != "input":
        for prompt, text in zip(found["prompt"], texts(rows, "input", is_required=False), strict=True):
            prompt[-1]["content"] += f"\n\n{text}" if text else ""
    found |= {name: cells(rows, name, is_required=False) for name in TEMPLATE_COLUMNS if name in columns_of(rows)}
    return [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]


ROLES = {"prompt": "user", "completion": "assistant"}
LAYOUTS = [
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "instruction", "completion": "output"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"text": "text"},
]


def _layout(present: list[str], columns: Columns) -> dict[str, str]:
    chosen = {name.removesuffix("_column"): value for name, value in vars(columns).items() if value is not None}
    if chosen and chosen.keys() <= ROLES.keys():
        return {**LAYOUTS[0], **chosen}
    if len(chosen) > 1:
        raise ValueError(f"--{' and --'.join(name + '_column' for name in chosen)} do not go together.")
    fitting = [chosen] if chosen else [layout for layout in LAYOUTS if set(layout.values()) <= set(present)]
    if len(fitting) != 1:
        cause = "more than one layout fits" if fitting else "there is no text, messages, or prompt and completion"
        raise ValueError(
            f"{cause} among the columns {present}. Choose with --prompt_column and --completion_column, "
            "--messages_column or --text_column."
        )
    return fitting[0]


def _conversations(rows: list[Row], column: str, role: str | None) -> list[list[Row]]:
    """A cell of text becomes one message, if a role is given for it."""
    found = cells(rows, column)
    if role is not None and not any(isinstance(cell, list) for cell in found):
        return [[{"role": role, "content": text}] for text in texts(rows, column)]
    for number, cell in enumerate(found, start=1):
        if not isinstance(cell, list) or not cell or not all(map(_as_message, cell)):
            raise ValueError(
                f"row {number} of {column!r} is not a list of messages, each with a role and text content."
            )
    return [list(map(_as_message, cell)) for cell in found]


def _as_message(value: Any) -> Row:
    """Empty if it is none."""
    fields = {column_key(name): each for name, each in value.items()} if isinstance(value, dict) else {}
    fields = {name: each for name, each in fields.items() if each is not None}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    content = "" if content is None and "tool_calls" in fields else content
    if not isinstance(role, str) or not isinstance(content, (str, int)):
        return {}
    return {"role": SHAREGPT_ROLES.get(column_key(role), column_key(role)), "content": str(content), **fields}


def give_chat_template(tokenizer: Any) -> None:
    if tokenizer.chat_template is None:
        starts_with_bos = tokenizer("text").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{ bos_token }}" * starts_with_bos + PLAIN_TEMPLATE


def opening(row: Row) -> str | list[Row]:
    """What to show the model, for it to go on from."""
    if "text" in row:
        return str(row["text"][: len(row["text"]) // 2].rsplit(" ", 1)[0])
    messages: list[Row] = row.get("prompt") or row["messages"]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
    return messages[: answers[0]] if answers and "messages" in row else messages
