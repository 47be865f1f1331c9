"""Keeps the keys that settings hold out of all that is written or printed.

A key is told by its setting's name, by its place in a URL or a command line, or by its issuer's prefix.
`masked` hides those in a tree of settings. `redact` hides, in any text, those that this process has met.
"""

import mmap
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

MASK = "<key-not-saved>"

_SHORTEST_REDACTED = 8  # a shorter one is a placeholder such as EMPTY, and would be found inside other words
_LONGEST_WORD = 12  # that an option named `token` may mean

# These match the end of a name, as lower-case words.
_KEY_NAME = re.compile(
    r"(\b(api|access|secret|private|auth|subscription|licen[cs]e|account|app|client|master|signing|encryption) ?keys?"
    r"|\b(openai|anthropic|gemini|azure|openrouter|wandb) ?key"
    r"|\b(api|access|secret|private|auth|bearer|refresh|session|security|bot|hf|hub|github) ?token"
    r"|pass(word|wd|phrase)|\b(secret|auth|authorization|bearer|credentials?|cookies?|pwd))$"
)
_DOUBTFUL_NAME = re.compile(r"\b(keys?|token|secrets|pass|sig|signature)$")  # answer_key, eos_token, search_key
# Anywhere in a name, as in API_KEY_PROD, these mark a value that is a random string.
_KEY_WORD = re.compile(r"\b((api ?)?key|token|secret|password|pat|jwt|app ?id)\b")
_ORDINARY_NAME = re.compile(
    r"\b((answer|column|field|label|target|reference|sort|group|cache) keys?|(bos|eos|pad|stop|start|end) token)$"
)
# What a model reads is logged with its responses, and is no place for a key.
_PROMPT_SETTINGS = ("rubric", "system_prompt", "prompt_template", "chat_template", "prefill", "few_shot")

_REVISIONS = ("resolve", "blob", "raw", "tree", "commit", "revision", "ref")  # in a URL, what precedes a commit's hash

_WORDS = re.compile(
    r"[A-Za-z][a-z]{0,15}\d{0,2}(([_./-][a-z]{0,15}|[A-Z][a-z]{2,15})\d{0,2})*|[A-Z]{1,15}(_[A-Z]{1,15})+"
)
_RANDOM = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}|[\da-f]{8}(-[\da-f]{4}){3}-")
_ISSUED = re.compile(
    r"(?<![\w/.-])(?:(?:sk|xai|nvapi|pplx|tvly|glpat|xox[abp])-(?=[\w-]{0,80}(?:[A-Z]|\d{3}))[\w-]{12,}"
    r"|(?:hf|gsk|gh[opsu]|github_pat)_(?=\w{0,80}[A-Z\d])[A-Za-z\d]{20}\w*|AIza[\w-]{30,}|AKIA[A-Z\d]{16}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)|(?<=\bBearer )[\w.~+/=-]{8,}"
)
_URL = re.compile(
    r"(?<=://)(?P<login>[^\s/?#\"']*@|[\w.-]*:(?!\d+[/?#])[^\s@\"']{1,200}@)?"  # database clients take any password
    r"(?P<host>[^\s/?#\"']*)(?P<path>[^\s?#\"',}\]]*)"
)
_KEY_SEGMENT = re.compile(r"^(sk|key|token)[-_]|secret(?!s)", re.IGNORECASE)
_FILE_ENDING = re.compile(r"\.[a-z]{2,11}$")
_PARAMETER = re.compile(r"(?<=[?&])(?P<name>[\w.-]+)=(?P<value>[^\s\"'&#,}\]]+)")
_FLAG = re.compile(r"(?<!\S)(?P<name>--[\w.-]+) +[\"']?(?P<value>[^\s\"'-][^\s\"']*)")
# As in a query, a connection string, a flag, a header, or a mapping that is written out.
_ASSIGNMENT = re.compile(
    r"""(?:(?<![\w.-])(?P<left>[\w.-]+)=|(?:^|[{,]|-H) ?["']?(?P<field>[\w.-]+)["']?:(?!//) ?)"""
    r"""(?P<quote>["'])?(?:(?:Bearer|Basic|Token) )?(?P<value>(?(quote)[^"']+|[^\s"'&;,{}\[\]]+))"""
)
# As in source code: `name = "value"`, `environ["NAME"] = "value"`, `setdefault("NAME", "value")`.
_STATEMENT = re.compile(
    r"""(?:(?<![\w.-])(?P<left>[\w.-]+)["']?\]?(?:: [\w |]{1,40})? {0,40}[:=]|\(["'](?P<argument>\w+)["'],) *"""
    r"""(?P<quote>["'])?(?P<value>(?(quote)[^"']+|[\w+/=-]+$))"""
)
_DIFF_LINE = re.compile(r"^(?P<margin>[-+ ]?[ \t]*)(?P<code>[^\r\n]+)", re.MULTILINE)

_known: set[str] = set()

_Hide = Callable[[str], str]


def masked(settings: Any) -> Any:
    """A copy of settings, or of a command's words, with `MASK` in the place of each key."""
    return _walk(settings, "", lambda _: MASK)


def masked_diff(diff: str) -> str:
    """A diff of source files, with `MASK` in the place of each key that is remembered or that its line gives away."""

    def masked_statement(found: re.Match[str]) -> str:
        value = found["value"]
        return found[0].removesuffix(value) + MASK if _is_key(found["left"] or found["argument"], value) else found[0]

    def masked_line(line: re.Match[str]) -> str:
        return line["margin"] + masked(_STATEMENT.sub(masked_statement, line["code"]))

    return _DIFF_LINE.sub(masked_line, redact(diff))


def remember_keys(settings: Any) -> None:
    """From now on, `redact` hides the keys that these settings hold."""

    def remember(key: str) -> str:
        for part in (key, key.rpartition(" ")[2]):  # with and without a scheme such as Bearer
            if len(part) >= _SHORTEST_REDACTED and MASK not in part:
                _known.update((part, unquote(part), repr(part)[1:-1]))
        return MASK

    with suppress(RecursionError):  # validation refuses such settings
        _walk(settings, "", remember)


def redact(text: str) -> str:
    """Hides the remembered keys in text that may quote one: a server's reply, a library's error, a log."""
    for key in sorted(_known, key=len, reverse=True):
        text = text.replace(key, MASK)
    return text


def redact_log(path: Path) -> None:
    """Overwrites keys with as many asterisks, so that another program can go on appending to the file."""
    if not _known:
        return
    # An empty or missing file has nothing to hide, and cannot be mapped.
    with suppress(OSError, ValueError), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        for key in sorted(_known, key=len, reverse=True):
            for start, end in [found.span() for found in re.finditer(re.escape(key.encode()), content)]:
                content[start:end] = b"*" * (end - start)


def masks_in(settings: Any, path: str = "") -> Iterator[str]:
    """The dotted names of the settings that hold a mask."""
    if isinstance(settings, str) and MASK in settings:
        yield path
    elif isinstance(settings, Mapping | list | tuple):
        for name, value in settings.items() if isinstance(settings, Mapping) else enumerate(settings):
            yield from masks_in(value, f"{path}.{name}" if path else str(name))


def _walk(value: Any, name: str, hide: _Hide) -> Any:
    """A copy of a setting called `name`, with each key in it replaced by what `hide` makes of it."""
    if name.rpartition(".")[2] in _PROMPT_SETTINGS:
        return value
    if isinstance(value, Mapping):
        return {field: _walk(item, _name_in(value, field, name), hide) for field, item in value.items()}
    if isinstance(value, list | tuple):
        return [_walk(item, flag or name, hide) for item, flag in zip(value, _flags_over(value), strict=True)]
    if isinstance(value, str):
        return hide(value) if _is_key(name, value) else _within_text(value, hide)
    if isinstance(value, int) and value >= 100_000 and _is_key_name(name):  # YAML reads a PIN as a number
        return hide(str(value))
    return value


def _name_in(mapping: Mapping[Any, Any], field: Any, outer: str) -> str:
    """The name by which a field's value is judged."""
    if _is_key_name(outer):
        return outer
    if field in ("value", "from", "to"):  # a header as a name and a value, or one of a run's changes
        return str(mapping.get("name") or mapping.get("setting") or field)
    return str(field)


def _flags_over(words: Sequence[Any]) -> Iterator[str]:
    """For each word of a command, the flag whose value it is, if any."""
    flag = ""
    for word in words:
        is_flag = isinstance(word, str) and word.startswith("--")
        yield "" if is_flag else flag
        if is_flag:
            flag = word


def _as_words(name: str) -> str:
    """A name as lower-case words: "apiKey" and "API_KEY" give "api key". Empty for what is no name."""
    if not re.fullmatch(r"[\w.-]{1,200}", name):
        return ""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def _is_key_name(name: str) -> bool:
    return bool(_KEY_NAME.search(_as_words(name)))


def _is_key(name: str, value: str) -> bool:
    """Whether the whole value of a setting with this name is a key."""
    if re.fullmatch(r"|\$\{?[A-Z_][A-Z\d_]*\}?", value):  # nothing, or the name of an environment variable
        return False
    if _is_key_name(name):
        return True
    words = _as_words(name)
    if _ORDINARY_NAME.search(words):
        return False
    if not _DOUBTFUL_NAME.search(words):
        return bool(_KEY_WORD.search(words) and re.fullmatch(r"[\w-]+", value)) and _is_random(value)
    if not re.fullmatch(r"[\w.~+/=:%-]{8,}", value, re.ASCII):
        return False
    if words == "token" and len(value) > _LONGEST_WORD:
        return True
    return "secret" in value.lower() or not _WORDS.fullmatch(value) or bool(_RANDOM.search(value))


def _is_random(text: str) -> bool:
    return bool(_RANDOM.search(text)) and not _WORDS.fullmatch(text)


def _is_key_parameter(name: str, value: str) -> bool:
    return name.lower() in ("key", "token", "sig") or (name not in _REVISIONS and _is_random(value))


def _within_text(text: str, hide: _Hide) -> str:
    """Hides the keys inside a text: in URLs, flags and assignments, and those with an issuer's prefix."""

    def judged(found: re.Match[str], name: str, is_key: Callable[[str, str], bool] = _is_key) -> str:
        value = found["value"]
        return found[0].removesuffix(value) + (hide(value) if is_key(name, value) else value)

    text = _URL.sub(lambda found: _in_url(found, hide), text)
    text = _PARAMETER.sub(lambda found: judged(found, found["name"], _is_key_parameter), text)
    text = _FLAG.sub(lambda found: judged(found, found["name"]), text)
    parts = text.split("?")  # so that an assignment's value does not swallow a URL's query
    text = "?".join(_ASSIGNMENT.sub(lambda found: judged(found, found["left"] or found["field"]), one) for one in parts)
    return _ISSUED.sub(lambda found: hide(found[0]), text)


def _in_url(url: re.Match[str], hide: _Hide) -> str:
    """Hides the keys in a URL's login and path."""
    login = url["login"] or ""
    user, colon, password = login.removesuffix("@").partition(":")
    if password:
        login = f"{hide(user) if _RANDOM.search(user) else user}:{hide(password)}@"
    elif len(user) >= _SHORTEST_REDACTED:  # a token alone
        login = f"{hide(user)}{colon}@"
    segments = url["path"].split("/")
    for place in range(1, len(segments)):
        if _is_key_segment(segments[place], segments[place - 1]):
            segments[place] = hide(segments[place])
    return login + url["host"] + "/".join(segments)


def _is_key_segment(segment: str, before: str) -> bool:
    """Whether a part of a URL's path is a key, as gateways and webhooks take theirs."""
    if before in _REVISIONS or "@" in segment or _FILE_ENDING.search(segment):
        return False
    if len(segment) < _SHORTEST_REDACTED or segment == MASK:
        return False
    return bool(_is_random(segment) or _KEY_SEGMENT.search(segment) or _is_key(before, segment))
