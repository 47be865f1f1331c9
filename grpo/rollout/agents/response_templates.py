"""Response templates, as `tokenizer.parse_response` takes them, for the forms whose tokenizers may ship none.

None is tied to a model: one serves any chat template whose own rendering of a call it reads back. Each opens a call
at its first sign, so that a malformed one is an error and not a part of the answer.
"""

from typing import Any

_TEXT = {"repeats": True, "content_args": {"strip": False}}
_CALLS = {"repeats": True, "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}

# gpt-oss: to=functions.NAME, before or after the channel, and then a message of JSON.
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|> ?\w*)?<\|message\|>",
            "close": "<|end|>",
            **_TEXT,
        },
        "tool_calls": {
            "open_pattern": r"to=(?:functions\.)?(?P<name>[^\s<]*)(?:.*?<\|message\|>)?",
            "close": "<|end|>",
            "content": "json",
            **_CALLS,
        },
    },
}

# Gemma 4: call:NAME{KEY:VALUE}, with a token of its own around strings.
_GEMMA = {
    "start_anchor": ["<|turn>model\n", "<tool_response|>"],
    "fields": {
        "thinking": {"open": "<|channel>", "close": "<channel|>"},
        "content": _TEXT,
        "tool_calls": {
            "open_pattern": r"<\|tool_call>(?:call:)?(?P<name>[^\s{<]*)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_CALLS,
        },
    },
}

# GLM: NAME, and each key and value between tags. Values are text, which the tool's schema gives a type.
_GLM = {
    "start_anchor": ["<|assistant|>", "<assistant>"],
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "content": _TEXT,
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*(?P<name>[^\s<]*)",
            "close": "</tool_call>",
            "content": "xml-inline",
            # Anything else matches with no key, which the parser refuses.
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>|\S"
            },
            **_CALLS,
        },
    },
}

# Mistral: NAME[ARGS]{JSON}, in some versions with an id between them. Nothing closes a call.
_MISTRAL = {
    "start_anchor": ["[/INST]", "[/TOOL_RESULTS]"],
    "fields": {
        "thinking": {"open": "[THINK]", "close": "[/THINK]"},
        "content": _TEXT,
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]*)(?:\[CALL_ID\])?(?P<id>\w*)(?:\[ARGS\])?",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "id": "{id}", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}

RESPONSE_TEMPLATES: list[dict[str, Any]] = [_HARMONY, _GEMMA, _GLM, _MISTRAL]
