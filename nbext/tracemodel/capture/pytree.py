"""Walks the user's objects, by one table of containers: `_container_of`.

`Flattened` finds the tensors in arguments and results, and writes what is around them as a form.
`replaced` and `fold` rebuild containers, and `reachable` also looks into modules and other objects.

None of the user's code runs for this. The text of what is no container comes from `texts`.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby, islice
from operator import itemgetter, setitem
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn
from torch.distributions import Distribution

from tracemodel.capture.modules import attributes_of, joined, slots_of, weakly_cached
from tracemodel.capture.texts import SCALARS, is_secret_name, is_setting, text_of
from tracemodel.log import forms
from tracemodel.log.forms import TENSOR, Entries, Form, call_form
from tracemodel.torch_private import buffer_table, children_table, parameter_table

MOST_ITEMS = 20_000
"""Items searched in one argument, which ends the search of anything endless."""
DEEPEST = 24
_MOST_PLAIN_ITEMS = 64
_SHOWN_OF_MANY = 8
_MOST_WORDS = 4
"""More strings than this in a list are taken for a sentence, or a batch of them."""
_LONGEST_KEY = 64
_MOST_SEARCHED = 1000
_NEVER_SEARCHED = (Tensor, nn.Module, int, type, ModuleType, FunctionType)
_SHORTEST_TEXT = 6
"""Anything shorter would be found in a message by chance."""
_EXCERPT = 16
_QUOTATION = re.compile(r"""(['"])([^'"]{6,})\1""")
_NUMBERS = (float, complex, np.inexact, np.ndarray)
_POSITIONS = [str(position) for position in range(_MOST_PLAIN_ITEMS)]
"""Shared by all forms, which would otherwise hold a string of their own for each."""

Items = list[tuple[Any, Any]]


class _Unlisted(NamedTuple):
    """The value of a dataclass's field with `repr=False`."""

    item: object


class Flattened:
    """The tensors of some objects by name. Only known containers are opened."""

    __slots__ = ("_hidden", "_inside", "_remaining", "cut_short", "objects", "tensors", "texts")

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.objects: list[object] = []
        """What may hide something: an object such as a KV cache, an array, a NaN or Inf."""
        self.texts: dict[str, str] = {}
        """Short reprs of the text that the form holds only as digests."""
        self._hidden = 0
        """How many texts have become digests."""
        self.cut_short = False
        self._inside: tuple[int, ...] = ()
        self._remaining = MOST_ITEMS

    @property
    def stateful(self) -> bool:
        """Whether an object among them may carry tensors from earlier calls."""
        return any(type(item).__dictoffset__ and not callable(item) for item in self.objects)

    def add_call(self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Form:
        """`names` has one name for each of `args`."""
        positional = self._add_named(zip(names, args, strict=False))
        return call_form(positional, self._add_named(kwargs.items()) if kwargs else ())

    def add(self, name: str, item: Any) -> Form:
        kind = type(item)
        if issubclass(kind, Tensor):
            while name in self.tensors:
                name += "'"
            self.tensors[name] = item
            return TENSOR
        if kind in SCALARS and (kind not in (float, complex) or item - item == 0):
            return repr(item)
        if kind is _Unlisted:
            return self._add_unlisted(name, item.item)
        opened = None if kind is int else _opened(item)
        if opened is None:
            return self._text_of(name, item)
        return self._add_container(name, item, *opened)

    def _add_named(self, items: Iterable[tuple[str, Any]]) -> Entries:
        entries = []
        for name, item in items:
            self._remaining = MOST_ITEMS
            entries.append((name, self.add(name, item)))
        return tuple(entries)

    def _add_container(self, name: str, container: object, kind: str, items: Items) -> Form:
        if id(container) in self._inside:
            return "…"
        if len(self._inside) >= DEEPEST:
            self.cut_short = True
            return "…"
        outer, found, remaining = self._inside, len(self.tensors), self._remaining
        self._inside = (*outer, id(container))
        entries: list[tuple[str, Form]] = []
        strings, hidden, label = 0, self._hidden, name
        for key, item in items:
            self._remaining -= 1
            if self._remaining < 0:
                self.cut_short |= len(self.tensors) > found or issubclass(type(item), Tensor)
                self.objects.append(container)
                entries.append(("…", "…"))
                break
            strings += type(item) is str
            entries.append(self._add_entry(label if type(item) is str else name, key, item))
            if len(entries) == 1 and type(item) is str and is_secret_name(item[:_LONGEST_KEY]):
                # A header is often given as a pair of its name and its value.
                label = f"{name}.secret" if kind in ("list", "tuple") else name
        self._inside = outer
        if len(self.tensors) > found:
            return kind, tuple(entries)
        if kind in ("list", "tuple") and max(strings, self._hidden - hidden) > _MOST_WORDS:
            return self._hide(f"{kind} of {len(entries):,} items", (kind, tuple(entries)))
        if remaining - self._remaining > _MOST_PLAIN_ITEMS and len(entries) > _SHOWN_OF_MANY:
            count = _SHOWN_OF_MANY
            if kind in ("list", "tuple"):
                # Of a table of numbers, even a few rows at every step would outgrow `memory`.
                sizes = accumulate(len(list(forms.leaves(form))) for _, form in entries[:count])
                count = max(1, sum(size <= _MOST_PLAIN_ITEMS for size in sizes))
            shown, rest = entries[:count], tuple(entries[count:])
            entries = [*shown, ("…", forms.hidden_form(f"{len(rest):,} more", (kind, rest)))]
        return kind, tuple(entries)

    def _add_entry(self, name: str, key: object, item: object) -> tuple[str, Form]:
        if type(key) is not str:
            is_position = type(key) is int and 0 <= key < len(_POSITIONS)
            label = _POSITIONS[cast(int, key)] if is_position else self._text_of(name, key)
            return label, self.add(f"{name}.{label}", item)
        # A key that names a tensor is how the user finds it, and so stays unless it is free text.
        found, label = len(self.tensors), self._hide_text(key) if _is_free_text(key) else key
        form = self.add(f"{name}.{label}", item)
        is_name = len(self.tensors) > found or is_setting(key, _LONGEST_KEY)
        return label if is_name else self._hide_text(key), form

    def _add_unlisted(self, name: str, item: object) -> Form:
        texts, self.texts = self.texts, {}
        form = _hidden_but_for_tensors(self.add(name, item))
        self.texts = texts
        return form

    def _text_of(self, name: str, item: Any) -> str:
        text = text_of(name, item)
        if type(item) is str:
            if text.startswith("<"):
                self.texts[text] = repr(item[: forms.LONGEST_ARGUMENT])
                self._hidden += 1
        elif issubclass(type(item), _NUMBERS) or not forms.is_exact(text):
            self.objects.append(item)
        return text

    def _hide_text(self, text: str) -> str:
        label = forms.hidden_text(text)
        self._hidden += 1
        self.texts[label] = repr(text[: forms.LONGEST_ARGUMENT])
        return label

    def _hide(self, what: str, form: Form) -> str:
        label, shown = forms.hidden_form(what, form), forms.short_repr(form, self.texts)
        for leaf in forms.leaves(form):
            self.texts.pop(str(leaf), None)
        if forms.is_exact(label):
            self.texts[label] = shown
        return label


def _is_free_text(key: str) -> bool:
    is_long = len(key) > 2 * _LONGEST_KEY
    return is_long or key.count(" ") > 1 or forms.GENERATED_KEY.search(key) is not None


def free_text_in(roots: Iterable[tuple[str, object]], *, is_strict: bool = False) -> set[str]:
    """All that is no setting beneath these named objects, also within those that no form opens.

    `is_strict` is for a file that is meant for others: shorter texts count too, and more keys.
    """
    texts: set[str] = set()
    seen: set[int] = set()
    waiting: deque[tuple[str, Any]] = deque(roots)
    while waiting and len(seen) < _MOST_SEARCHED:
        name, item = waiting.popleft()
        kind = type(item)
        if issubclass(kind, bytes | str):
            is_str = issubclass(kind, str)
            text = str.__str__(item) if is_str else bytes.decode(item, errors="replace")
            if is_secret_name(name) or not is_setting(text):
                texts.update((text, repr(text)[1:-1]))
        elif kind not in SCALARS and not issubclass(kind, _NEVER_SEARCHED) and id(item) not in seen:
            seen.add(id(item))
            opened, slots = _opened(item), [(slot.__name__, part) for slot, part in slots_of(item)]
            for key, part in opened[1] if opened else (*attributes_of(item).items(), *slots):
                if type(part) is _Unlisted:
                    waiting.append(("secret", part.item))
                else:
                    waiting.append((f"{name}.{key if type(key) is str else ''}"[-200:], part))
                if type(key) is str and is_strict and not key.isidentifier():
                    waiting.append((name, key))
                elif type(key) is str and _is_free_text(key):
                    waiting.append(("", key))
    return {text for text in texts if len(text) >= _SHORTEST_TEXT // (1 + is_strict)}


def redacted(
    message: str,
    texts: Collection[str],
    hide: Callable[[str], str] = forms.hidden_text,
    excerpt: int = _EXCERPT,
) -> str:
    """With a digest in place of each excerpt of `texts`, and of what looks like a key."""
    spans = [match.span() for match in forms.GENERATED_KEY.finditer(message)]
    quotations = [match.span(2) for match in _QUOTATION.finditer(message)]
    for text in texts:
        size = min(len(text), excerpt)
        places = [(start, start + size) for start in range(len(message) - size + 1)]
        spans += [(start, end) for start, end in places + quotations if message[start:end] in text]
    is_hidden = [False] * len(message)
    for start, end in spans:
        is_hidden[start:end] = [True] * (end - start)
    runs = groupby(zip(is_hidden, message, strict=True), key=itemgetter(0))
    pieces = ((hides, "".join(letter for _, letter in run)) for hides, run in runs)
    return "".join(hide(piece) if hides else piece for hides, piece in pieces)


def tensors_in(result: object) -> dict[str, Tensor]:
    """By the names they would have as a call's outputs."""
    flat = Flattened()
    flat.add("output", result)
    return flat.tensors


def unlisted_fields(kind: type) -> set[str]:
    """The fields that a dataclass keeps out of its repr, as it does with secrets."""
    if not hasattr(kind, "__dataclass_fields__"):
        return set()
    shows_any = kind.__dataclass_params__.repr  # type: ignore[attr-defined]
    return {field.name for field in dataclasses.fields(kind) if not (field.repr and shows_any)}


def _hidden_but_for_tensors(form: Form) -> Form:
    if not forms.holds_tensor(form):
        return forms.hidden_form("unlisted", form)
    if not isinstance(form, tuple):
        return form
    return form[0], tuple((key, _hidden_but_for_tensors(part)) for key, part in form[1])


class _Container(NamedTuple):
    """How the instances of one class are opened and rebuilt."""

    kind: str
    """As a form has it."""
    items: Callable[[Any, int | None], Items | None]
    """The first so many (key, item) pairs, read through the base class and past user code."""
    put: Callable[[Any, Any, object], None] | None
    """Sets one item of a copy. `None` for a tuple, which is built anew."""
    has_attributes: bool = False
    """Tensors that were set as attributes count as items too."""


@weakly_cached
def _container_of(kind: type) -> _Container | None:
    """The table of containers. Any other object is a leaf."""
    if issubclass(kind, tuple):
        fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
        return _Container(kind.__name__ if fields else "tuple", partial(_tuple_items, fields), None)
    for base in (list, deque, set, frozenset):
        if issubclass(kind, base):
            return _Container("list", partial(_list_items, base), setitem)
    if issubclass(kind, dict | UserDict) or kind is MappingProxyType:
        return _Container("dict", _dict_items, setitem, kind is not dict and issubclass(kind, dict))
    if issubclass(kind, nn.Module | type):
        return None
    if dataclasses.is_dataclass(kind):
        unlisted = unlisted_fields(kind)
        fields = {field.name: field.name in unlisted for field in dataclasses.fields(kind)}
        return _Container(kind.__name__, partial(_field_items, fields), object.__setattr__, True)
    if issubclass(kind, Distribution | SimpleNamespace):
        return _Container(kind.__name__, _public_items, object.__setattr__)
    return None


def _opened(item: object) -> tuple[str, Items] | None:
    """Returns (the kind, the items) of a container, as a form has them."""
    container = _container_of(type(item))
    if container is None or (items := container.items(item, MOST_ITEMS + 1)) is None:
        return None
    if container.has_attributes:
        known = {id(part.item if type(part) is _Unlisted else part) for _, part in items}
        for name, part in attributes_of(item).items():
            if issubclass(type(part), Tensor) and id(part) not in known:
                items.append((name, part))
    has_no_fields = container.put is None and not (items and type(items[0][0]) is str)
    return "tuple" if has_no_fields else container.kind, items


def _tuple_items(fields: Sequence[str] | None, item: tuple[Any, ...], most: int | None) -> Items:
    if fields and len(fields) == tuple.__len__(item):
        return list(zip(fields, tuple.__iter__(item), strict=True))
    return _list_items(tuple, item, most)


def _list_items(base: Any, item: object, most: int | None) -> Items:
    return list(enumerate(islice(base.__iter__(item), most)))


def _dict_items(item: Any, most: int | None) -> Items | None:
    kind = type(item)
    if issubclass(kind, dict):
        return list(islice(dict.items(item), most))
    inner = dict(item) if kind is MappingProxyType else attributes_of(item).get("data")
    return _dict_items(inner, most) if issubclass(type(inner), dict) else None


def _field_items(fields: dict[str, bool], item: object, most: int | None) -> Items:
    parts = ((name, is_unlisted, _field(item, name)) for name, is_unlisted in fields.items())
    return [(name, _Unlisted(part) if is_unlisted else part) for name, is_unlisted, part in parts]


def _public_items(item: object, most: int | None) -> Items:
    return [pair for pair in attributes_of(item).items() if not pair[0].startswith("_")]


def _field(item: object, name: str) -> object:
    """As `getattr`, but with no property and no `__getattr__`."""
    found = inspect.getattr_static(item, name, None)
    if type(found) is not MemberDescriptorType:
        return found
    try:
        return found.__get__(item)
    except AttributeError:
        return None


def replaced(whole: Any, path: str, item: object, copy: Callable[[Any], Any]) -> Any:
    """A twin of `whole` with `item` at the dotted `path`. `copy` makes a shallow copy.

    Raises `LookupError`, `AttributeError` or `TypeError` if there is no such place.
    """
    if not path:
        return item
    label, _, rest = path.partition(".")
    container = _container_of(type(whole))
    items = (container and container.items(whole, None)) or []
    labels = [key if isinstance(key, str) else repr(key) for key, _ in items]
    if container is None or label not in labels:
        twin = copy(whole)
        object.__setattr__(twin, label, replaced(getattr(whole, label), rest, item, copy))
        return twin
    position = labels.index(label)
    key, part = items[position]
    part = replaced(part.item if type(part) is _Unlisted else part, rest, item, copy)
    if container.put is None:
        parts = [*whole[:position], part, *whole[position + 1 :]]
        return getattr(whole, "_make", type(whole))(parts)
    container.put(twin := copy(whole), key, part)
    return twin


def fold(
    whole: object,
    leaf: Callable[[str, Any], object],
    node: Callable[[Any, Items], object],
    most: int | None = None,
    name: str = "",
    inside: tuple[int, ...] = (),
) -> Any:
    """Rebuild nested lists, tuples and dictionaries, each from its first `most` items.

    `leaf(name, item)` converts anything else, and `node(original, converted items)` each of them.
    """
    container = issubclass(type(whole), list | tuple | dict) and _container_of(type(whole))
    if not container:
        return leaf(name, whole)
    if id(whole) in inside or len(inside) > DEEPEST:
        return "…"
    items = [
        (key, fold(part, leaf, node, most, joined(name, _label(key)), (*inside, id(whole))))
        for key, part in container.items(whole, most) or []
    ]
    return node(whole, items)


ATOMS = frozenset({type(None), bool, int, float, str})
FOREIGN = frozenset(
    {"logging", "tracemodel", "ipykernel", "IPython", "ipywidgets", "tqdm", "_pytest"}
)
"""Packages whose objects are never looked into."""
BUILTIN_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DEEPEST_REACHED = 9
"""Levels searched beneath a module or an argument. An object and its `__dict__` are two.

The keys in transformers' `EncoderDecoderCache` lie seven beneath it, and nine beneath its holder.
"""
_DEEPEST_LIMITED = 4
_MOST_REACHED = 4096


def reachable(
    roots: Mapping[str, object],
    *,
    modules: bool = True,
    seen: set[int] | None = None,
    is_limited: Callable[[type], bool] | None = None,
) -> Iterator[tuple[str, Any]]:
    """Each tensor, container and object beneath `roots`, once and with its dotted name.

    Without `modules`, the search stops at every module. It skips and adds to the `id`s in `seen`.
    With `is_limited`, it leaves nothing out but what lies deep within objects of such types.
    """
    seen = set() if seen is None else seen
    waiting = deque((name, item, 0) for name, item in roots.items())
    while waiting:
        name, item, depth = waiting.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield name, item
        if issubclass(type(item), nn.Module):
            depth = 0 if modules else _DEEPEST_REACHED
        if is_limited is None:
            parts, depth = parts_of(item) if depth < _DEEPEST_REACHED else [], depth + 1
        else:
            depth += is_limited(type(item))
            parts = parts_of(item, None) if depth <= _DEEPEST_LIMITED else []
            name = name[-200:]
        for key, part in parts:
            if type(part) not in ATOMS:
                waiting.append((joined(name, key), part, depth))


def reachable_tensors(roots: Mapping[str, object]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, item in reachable(roots):
        if issubclass(type(item), Tensor):
            while name in found:
                name += "'"
            found[name] = item
    return found


def parts_of(item: Any, most: int | None = _MOST_REACHED) -> list[tuple[str, object]]:
    """The items, slots and `__dict__` of any object. A container of over `most` gives no items."""
    kind = type(item)
    if issubclass(kind, nn.Module):
        tables = (parameter_table, buffer_table, children_table)
        return [*(pair for table in tables for pair in table(item).items()), ("", vars(item))]
    if issubclass(kind, type | ModuleType) or str(kind.__module__).partition(".")[0] in FOREIGN:
        return []
    parts: list[tuple[str, object]] = []
    if issubclass(kind, BUILTIN_CONTAINERS) and (container := _container_of(kind)):
        items = container.items(item, most and most + 1) or []
        if most is None or len(items) <= most:
            parts = [(_label(key), part) for key, part in items]
    if kind not in BUILTIN_CONTAINERS:
        parts += [(slot.__name__, part) for slot, part in slots_of(item)]
        if has_plain_dictionary(kind) and (attributes := attributes_of(item)):
            parts.append(("", attributes))
    return parts


def has_plain_dictionary(kind: type) -> bool:
    """Whether instances have a `__dict__` that can be read without running code of the class."""
    readers = (vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base))
    return type(next(readers, None)) in (GetSetDescriptorType, MemberDescriptorType)


def _label(key: object) -> str:
    return str(key) if type(key) in ATOMS else ""
