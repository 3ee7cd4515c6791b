"""The text that stands in a log for an argument or a setting that is no container.

None of the user's code runs for this, not even a `__repr__`: it may take a lock, or print a
password. And since a log ends up in files, free text enters it only as its length and a digest.
"""

from __future__ import annotations

import re
from enum import Enum
from functools import lru_cache
from pathlib import PosixPath, WindowsPath
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
import xxhash

from tracemodel.log import forms

SCALARS = frozenset(
    {type(None), bool, float, complex, type(...), range, torch.dtype, torch.device, torch.Size}
    | {torch.layout, torch.memory_format, torch.qscheme}
)
"""The types whose own repr is safe and exact."""
_LARGEST_HASHED_ARRAY = 64 << 20
_LONGEST_SETTING = 32
_MOST_DIGITS = 3
_SYLLABLE = r"(?:[a-z]{1,16}|[A-Z]{1,12}|(?:[A-Z][a-z]{1,12}){1,4}[A-Z]{0,3})(?![A-Za-z])"
_SETTING = re.compile(rf"(?:[\d_.:<>-]|{_SYLLABLE})*|(?s:.{{,5}})")
"""`mean`, `flash_attention_2`, `cuda:0`, `Content-Type`. Generated keys mix their cases."""
_EQUATION = re.compile(r"(?=.*->)(?:[\d ,.()>-]|[a-zA-Z]{1,8}(?![a-zA-Z])){,64}")
"""As `einsum` and einops take: `bij,bjk->bik`."""
_WORDS_OF_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|passcode|credential|cookie|bearer|\b(auth|jwt|pw|pwd|apikey)"
    r"|\b(api|access|private|license) (key|token)"
    r"|(key|token|\b(pass|pin|header|prompt|text|word|query|message|content|user|username))s?"
    r"( (value|id|str|string|data|template))?$"
)
"""For the words of a name in lower case. `key_norm` and `token_pooling` are settings."""
_SECRET_NUMBER = re.compile(r"(?:^|[._])(?:password|passcode|passwd|pin|secret)$", re.IGNORECASE)


class Verbatim(str):
    """Text of our own among a call's arguments, which is recorded as it is."""


def text_of(name: str, item: Any) -> str:
    """The text for an item that is no container. `name` is its dotted name in the call."""
    kind = type(item)
    if kind in SCALARS:
        return repr(item)
    if kind is Verbatim:
        return str.__str__(item)
    if issubclass(kind, Enum):
        return _enum_text(name, item)
    if issubclass(kind, str):
        text = str.__str__(item)
        is_shown = kind is str and is_setting(text) and not is_secret_name(name)
        return repr(text) if is_shown else forms.hidden_text(text)
    if issubclass(kind, np.generic) and kind.__module__ == "numpy" and item.dtype.kind in "biufc":
        return repr(item)
    if issubclass(kind, int) and is_secret_number(name):
        return forms.hidden("number", hex(int.__index__(item)).encode())
    if issubclass(kind, int):
        return int.__repr__(item) if int.bit_length(item) < 1024 else "int(…)"
    if issubclass(kind, float):
        return float.__repr__(item)
    return _object_text(name, item)


def is_setting(text: str, longest: int = _LONGEST_SETTING) -> bool:
    """Whether it is a short word of the kind that chooses a behaviour, and so no free text."""
    if len(text) > 2 * longest:
        return False
    is_word = len(text) <= longest and sum(map(str.isdigit, text)) <= _MOST_DIGITS
    return bool((is_word and _SETTING.fullmatch(text)) or _EQUATION.fullmatch(text))


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """Whether any part of a dotted name, such as `headers.Accept` or `apiKey`, marks a secret."""
    parts = (" ".join(_WORDS_OF_NAME.findall(part)).lower() for part in name.split("."))
    return any(map(_SECRET_NAME.search, parts))


@lru_cache(maxsize=1024)
def is_secret_number(name: str) -> bool:
    return _SECRET_NUMBER.search(name) is not None


def _enum_text(name: str, member: Enum) -> str:
    label, value = vars(member).get("_name_"), vars(member).get("_value_")
    shown = text_of(name, value) if type(value) in (int, float, str) else label
    return f"<{type(member).__name__}.{label}: {shown}>"


def _object_text(name: str, item: Any) -> str:
    kind = type(item)
    if kind is slice:
        parts = (text_of(name, part) for part in (item.start, item.stop, item.step))
        return f"slice({', '.join(parts)})"
    if kind in (bytes, bytearray):
        return forms.hidden(f"{len(item):,} bytes", item)
    if kind in (PosixPath, WindowsPath):
        return forms.hidden_text(str(item))
    if kind is np.ndarray and not item.dtype.hasobject and item.nbytes <= _LARGEST_HASHED_ARRAY:
        # The quick hash comes first, since the digest's own is slow for an array.
        what = f"ndarray {item.dtype}{list(item.shape)}"
        return forms.hidden(what, xxhash.xxh3_128_digest(item.tobytes()))
    if kind in (FunctionType, BuiltinFunctionType):
        return f"<function {item.__qualname__}>"
    if issubclass(kind, type):
        return type.__repr__(item)
    # torch's enumerations, such as `ReduceOp.SUM`, are written in C++. A KV cache of transformers
    # lists the classes of its layers, and its debugger's files have that text.
    is_enumeration, home = "__entries" in vars(kind), getattr(kind.__repr__, "__module__", None)
    is_trusted = is_enumeration or home == "transformers.cache_utils"
    return repr(item) if is_trusted else f"{kind.__name__}(…)"
