"""A way out names options as keyword arguments. These say it as other callers would."""

from __future__ import annotations

import re

from ..options import OPTION_NAMES

# Whatever takes flags, or accelerates a model, turns ``fullgraph`` on for padding="ignore" itself.
_OPTION = re.compile(
    rf"(?P<verb>\b[Pp]ass )?\b(?P<name>{'|'.join(OPTION_NAMES)}|fullgraph|dynamic)="
    r'(?P<value>"\w+"|True|False)(?: with fullgraph=True)?'
)


def as_flags(text: str) -> str:
    def flag(found: re.Match[str]) -> str:
        name, value = found["name"].replace("_", "-"), found["value"].strip('"').lower()
        is_switch = value == "true" and name != "dynamic"
        return f"{found['verb'] or ''}--{name}{'' if is_switch else f' {value}'}"

    return _OPTION.sub(flag, text)


def as_accelerate(text: str) -> str:
    def call(found: re.Match[str]) -> str:
        verb = {"pass ": "use ", "Pass ": "Use ", None: ""}[found["verb"]]
        return f"{verb}hf.accelerate(model, {found['name']}={found['value']})"

    return _OPTION.sub(call, text)
