"""The names of msprobe's entries, such as `Module.fc.Linear.forward.0`, to and from sites."""

from __future__ import annotations

import re
from typing import NamedTuple

from tracemodel.log.schema import Site

_MODULE = re.compile(
    r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.([0-9]{1,12}))?",
    re.DOTALL,
)
_OPERATOR = re.compile(r"(\w+)\.(.+)\.([0-9]{1,12})\.(forward|backward)")
_NAMESPACES = {
    "Tensor": "torch.Tensor.",
    "Functional": "torch.nn.functional.",
    "Distributed": "torch.distributed.",
    "Aten": "torch.ops.aten.",
    "VF": "torch._VF.",
    "NPU": "torch_npu.",
    "Torch": "torch.",
}
_TYPES = {
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul")},
    "__truediv__": "div",
    "__itruediv__": "div_",
    "__mod__": "remainder",
}
"""Where a live trace's `Call.type` is not the method's name without its underscores."""


class Name(NamedTuple):
    kind: str
    """`Module`, or an operator's namespace such as `Tensor`."""
    path: str
    """Empty for an operator."""
    type: str
    number: int | None
    """Older versions do not number the entries of parameters' gradients."""
    phase: str = "forward"

    def __str__(self) -> str:
        if not self.is_module:
            return f"{self.kind}.{self.type}.{self.number}.{self.phase}"
        parts = (self.kind, self.path, self.type, self.phase, str(self.number))
        return ".".join(part for part in parts if part)

    @property
    def is_module(self) -> bool:
        return self.kind == "Module"

    def in_phase(self, phase: str) -> Name:
        return self._replace(phase=phase)

    def holds(self, inner: Name) -> bool:
        return inner.path.startswith(self.path + ".")


def parse_name(text: str) -> Name | None:
    if match := _MODULE.fullmatch(text):
        number = None if match[4] is None else int(match[4])
        return Name("Module", match[1] or "", match[2], number, match[3])
    match = _OPERATOR.fullmatch(text)
    return Name(match[1], "", match[2], int(match[3]), match[4]) if match else None


def site_for(name: Name, module_path: str) -> Site:
    """No dump names the model. `module_path` is that of the module around an operator."""
    if name.is_module:
        return Site("module", "", name.path, name.type)
    short = name.type.replace(".", "_")
    kind = _TYPES.get(short, short.strip("_") if short.startswith("__") else short)
    qualified = _NAMESPACES.get(name.kind, name.kind + ".") + name.type
    return Site("op", "", module_path, kind, qualified)


def operator_name(site: Site) -> Name:
    for kind, prefix in _NAMESPACES.items():
        if site.qualified_name.startswith(prefix):
            return Name(kind, "", site.qualified_name.removeprefix(prefix), None)
    return Name("Torch", "", site.qualified_name or site.type, None)
