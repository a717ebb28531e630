"""Read option files and `--force_yml` entries as plain data."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from .errors import UserError

Options = dict[str, Any]

MAX_BYTES, MAX_VALUES = 2**18, 50_000
TEXT_KEY = re.compile(
    r"name|suffix|filename_tmpl|meta_info_file|resume_state|dataroot_\w+|pretrain_network_\w+"
)
TAG = "tag:yaml.org,2002:"


class Loader(yaml.SafeLoader):
    """Safe YAML in which 2e-4 is a number, 010 is ten, names stay text and keys are unique."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # which says what is wrong
        seen = set()
        for key, value in node.value:
            if key.tag != f"{TAG}merge":
                if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                    problem = f"duplicate key '{key.value}'" if key.id == "scalar" else "bad key"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = f"{TAG}str"
                if TEXT_KEY.fullmatch(key.value) and value.tag[len(TAG) :] in ("int", "float"):
                    value.tag = f"{TAG}str"
        # Merged keys come first, so that the mapping's own replace them.
        own = [(k, v) for k, v in node.value if k.tag != f"{TAG}merge"]
        merged: dict = {}
        for value in (v for k, v in node.value if k.tag == f"{TAG}merge"):
            bases = value.value if value.id == "sequence" else [value]
            for base in reversed(bases):
                merged.update(self.construct_object(base, deep=True))
        return merged | super().construct_mapping(yaml.MappingNode(node.tag, own), deep=True)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?\d[\d_]*",
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": r"<<",
}.items():
    Loader.add_implicit_resolver(f"{TAG}{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
Loader.add_constructor(f"{TAG}int", lambda _, node: int(node.value.replace("_", "")))
Loader.add_constructor(f"{TAG}map", Loader.construct_mapping)


def parse(text: str | bytes, source: str) -> Any:
    """YAML text as a tree in which no two places share a list or a mapping."""
    budget = MAX_VALUES

    def unshare(value: Any) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise ValueError(f"more than {MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {key: unshare(item) for key, item in value.items()}
        if isinstance(value, list):
            return [unshare(item) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        raise ValueError(f"a value of type {type(value).__name__} is not allowed")

    try:
        return unshare(yaml.load(text, Loader))
    except yaml.MarkedYAMLError as error:
        mark, where, near = error.problem_mark, "", ""
        if mark and mark.buffer and mark.pointer is not None:  # a repr shows tabs and odd spaces
            where = f", line {mark.line + 1}"
            near = f", near {mark.buffer[max(mark.pointer - 50, 0) : mark.pointer + 10]!r}"
        raise UserError(f"{source}{where}: {error.problem}{near}") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"{source}: not UTF-8 text, at position {error.position}") from error
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{source}: {error}") from error


def read_options(path: Path, overrides: list[str]) -> Options:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the option file: {error.strerror}") from error
    if len(text) > MAX_BYTES:
        raise UserError(f"{path}: an option file may have at most {MAX_BYTES:,} bytes")
    opt = parse(text, str(path))
    if not isinstance(opt, dict):
        raise UserError(f"{path}: expected 'key: value' lines")
    for entry in overrides:
        _override(opt, entry)
    return opt


def _override(opt: Options, entry: str) -> None:
    keys, equals, text = (part.strip() for part in entry.partition("="))
    *parents, key = (part.strip() for part in keys.split(":"))
    if not equals or not key:
        raise UserError(f"--force_yml {entry}: expected key:key=value")
    for parent in parents:
        if opt.get(parent) is None:
            opt[parent] = {}
        if not isinstance(opt := opt[parent], dict):
            raise UserError(f"--force_yml {entry}: '{parent}' has no keys under it")
    if text.lower() in ("~", "none", "null"):
        opt[key] = None
    else:
        opt[key] = text if TEXT_KEY.fullmatch(key) else parse(text, f"--force_yml {entry}")
