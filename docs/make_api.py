"""Write docs/api.md from the signatures and docstrings of the public names.

Run `python docs/make_api.py`, with the `hf` extra installed.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = (
    "fsdp_impl",
    "fsdp_impl.integrations.trainer",
    "fsdp_impl.harness",
    "fsdp_impl.harness.ranks",
)
_HEAD = """\
# API reference

`python docs/make_api.py` makes this page from the docstrings, so change those and not the page."""
_WIDTH = 96
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_MODULE_PATH = re.compile(r"\b(?:fsdp_impl|torch|typing|collections|pathlib)(?:\.\w+)*\.(?=[A-Z])")
_PRIVATE_NAME = re.compile(r"\b_\w+")


class _Text(str):
    """`inspect` prints it without quotes."""

    def __repr__(self) -> str:
        return str(self)


def page() -> str:
    """The whole text of docs/api.md."""
    contents, entries = ["| Import from | Names |", "|---|---|"], []
    for module in map(importlib.import_module, MODULES):
        public = {name: getattr(module, name) for name in module.__all__}
        names = sorted(public, key=lambda name: (inspect.isclass(public[name]), name))
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        contents.append(f"| `{module.__name__}` | {links} |")
        entries += [f"## `{module.__name__}`", _prose(module)]
        for name in names:
            entries += [f"### `{name}`", *_entry(name, public[name])]
    return "\n\n".join(filter(None, [_HEAD, "\n".join(contents), *entries])) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    if value.__module__.startswith("torch."):  # its docstring changes with torch's version
        yield f"torch's own `torch.distributed.fsdp.{name}`."
    elif not inspect.isclass(value):
        yield from (_code(_signature(name, value)), _prose(value))
    else:
        if issubclass(value, BaseException):
            builtin = next(base for base in value.__mro__ if base.__module__ == "builtins")
            yield _code(f"class {name}({builtin.__name__})")
        elif "__init__" in vars(value):
            yield _code(_signature(name, value.__init__, returns=False))
        yield _prose(value)
        yield "\n".join(_methods(value))


def _methods(cls: type) -> Iterator[str]:
    """Methods with one docstring share a line. Those of transformers are documented there."""
    stock = [base for base in cls.__mro__ if base.__module__.startswith("transformers.")]
    skipped = {name for base in stock for name in vars(base)} | set(inspect.get_annotations(cls))
    groups: dict[str, dict[str, Any]] = {}
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in skipped:
            groups.setdefault(method.__doc__ or name, {})[name] = method
    for methods in groups.values():
        heads = (f"`{_call(name, method)}`" for name, method in methods.items())
        if len(methods) > 2:
            heads = (f"`{name}`" for name in methods)
        prose = _prose(next(iter(methods.values())))
        yield f"- {', '.join(heads)}: {' '.join(prose.split())}"


def _call(name: str, method: Any) -> str:
    """A method's signature without annotations."""
    _, *parameters = inspect.signature(method).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def _signature(name: str, function: Any, returns: bool = True) -> str:
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=_annotation(each.annotation), default=_default(each.default))
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    result = _annotation(signature.return_annotation)
    if inspect.isgeneratorfunction(inspect.unwrap(function)) and hasattr(function, "__wrapped__"):
        result = _Text(result.replace("Iterator", "ContextManager"))  # it is a @contextmanager
    arrow = f" -> {result}" if returns and result not in (signature.empty, "None") else ""
    listed = str(inspect.Signature(parameters))[1:-1]
    if len(line := f"{name}({listed}){arrow}") <= _WIDTH:
        return line
    lines = re.split(r", (?=[*/]|\w+(?::| =|=))", listed)
    return f"{name}(\n" + "".join(f"    {each},\n" for each in lines) + f"){arrow}"


def _annotation(annotation: Any) -> Any:
    """As it is written, less the paths of modules. One that names a private type is left out."""
    if annotation is inspect.Parameter.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = _MODULE_PATH.sub("", text).replace("'", '"').replace("~", "")
    return inspect.Parameter.empty if _PRIVATE_NAME.search(text) else _Text(text)


def _default(value: Any) -> Any:
    if value is inspect.Parameter.empty:
        return value
    if dataclasses.is_dataclass(value):
        return _Text(f"{type(value).__name__}()")
    return _Text("..." if callable(value) else repr(value).replace("'", '"'))


def _prose(value: Any) -> str:
    """Its own docstring, with sections such as "Args:" as lists."""

    def as_list(section: re.Match[str]) -> str:
        items = [" ".join(item.split()) for item in re.split(r"\n(?=    \S)", section[2])]
        bullets = [re.sub(r"^([\w*, ]+):", r"`\1`:", item) for item in items]
        return f"{section[1]}:\n\n" + "".join(f"- {bullet}\n" for bullet in bullets)

    return _SECTION.sub(as_list, inspect.cleandoc(value.__doc__ or "")).strip()


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
