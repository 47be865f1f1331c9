"""Finds tags such as `<think>`, above all those with which a prompt has already begun the response."""

import re

_TAG = re.compile(r"</?\w[\w:-]*>|\[/?[A-Z_]+\]|<\|\w*(?:think|thought|answer)\w*\|>", re.IGNORECASE)
_TAIL_CHARACTERS = 100


def completion_prefix(rendered: str, prefill: str = "") -> str:
    """The start of the response that is already in the `rendered` prompt, from its first tag; empty without one.

    That is an opening tag at the very end of the prompt, and the prefill. Tags that a question mentions are not in it.
    """
    start = rendered.rfind(prefill.strip())  # a template may trim it
    if start < 0:
        start = len(rendered)
    head = rendered[:start].rstrip()
    for tag in _TAG.finditer(head, max(0, len(head) - _TAIL_CHARACTERS)):
        is_opening = not tag[0].startswith(("</", "[/"))
        if is_opening and tag.end() == len(head):
            return rendered[tag.start() :]
    first = _TAG.search(rendered, start)
    return rendered[first.start() :] if first else ""


def first_tag(text: str) -> str | None:
    found = _TAG.search(text)
    return found[0] if found else None
