"""Write the reference in docs/api.md from the docstrings: python tests/support/api_page.py"""

import ast
import copy
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

from public_api import definitions_in, exported, parameters, syntax_of, unquoted

import sidevocab

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MARKER = "<!-- The rest is written from the docstrings by: python tests/support/api_page.py -->"

GROUPS = {
    "Making packs": "build BuildConfig Pack Term Sources read_documents read_terms",
    "Running packs": "wrap from_pretrained SideVocab PackTokenizer Neighbour",
    "Mining terms": "mine Survey Finding",
    "Evaluating and exporting": "evaluate Report Figure Check TermReport mend export Comparison",
    "What a pack records": "AccountEntry Outcome Manifest BaseFingerprint Version Training "
    "Meanings Drafting Fidelity Rate "
    "CausalMeasure MaskedMeasure Neighbours ReadoutMeasure",
}
_WIDTH = 100


def updated_page():
    """Return the page with the part before the marker as it is, and the rest written afresh."""
    blocks = ["## Index", "| For | Names in `sidevocab` |\n|---|---|"]
    for title, names in GROUPS.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        blocks[-1] += f"\n| {title} | {links} |"
    blocks[-1] += "\n| Errors | [`SideVocabError`](#errors) |"

    for title, names in GROUPS.items():
        blocks.append(f"## {title}")
        for definition in map(exported, names.split()):
            blocks += _class(definition) if definition.is_class else _function(definition, "###")
    typed = re.findall(r"(?s)```python\n.*?```|- `\w+: [^`]+`", "\n".join(blocks))
    blocks += _aliases("\n".join(typed))

    errors = [found for found in definitions_in("sidevocab.errors").values() if found.is_class]
    blocks += ["## Errors", "Each says what to do next. They are all in `sidevocab.errors`."]
    blocks.append(_bullets({f"`{error.name}`": error.sections[""] for error in errors}))
    written_by_hand = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return written_by_hand + "\n\n".join([MARKER, *blocks]) + "\n"


def _class(cls):
    blocks = [f"### `{cls.name}`", *_description(cls)]
    types, attributes = cls.fields, {}
    for name, text in (cls.entries("Args") | cls.entries("Attributes")).items():
        attributes[_typed(name, types.get(name), _default(cls, name))] = text
    for member in cls.members:
        if member.is_property:
            attributes[_typed(member.node.name, member.node.returns)] = member.sections[""]
    blocks += [_bullets(attributes), *_outcomes(cls)]
    for member in cls.members:
        if not member.is_property:
            blocks += _function(member, "####")
    return blocks


def _function(function, level):
    signatures = "\n".join(_signature(function, node) for node in function.signatures)
    blocks = [f"{level} `{function.name}`", f"```python\n{signatures}\n```"]
    blocks += _description(function)
    if arguments := function.entries("Args"):
        blocks.append(_bullets({f"`{name}`": text for name, text in arguments.items()}))
    return blocks + _outcomes(function)


def _signature(function, node):
    args = copy.deepcopy(node.args)
    args.args = [arg for arg in args.args if arg.arg in parameters(node)]
    for arg in ast.walk(args):
        if isinstance(arg, ast.arg):
            arg.annotation = unquoted(arg.annotation)
    # Commas inside brackets belong to an annotation.
    listed = re.split(r", (?![^\[\]]*(?:\[[^\[\]]*\][^\[\]]*)*\])", ast.unparse(args))
    listed = [text.replace("=", " = ", 1) for text in listed]
    marks = "".join(f"@{name}\n" for name in function.decorators)
    start, end = f"def {node.name}(", f") -> {ast.unparse(unquoted(node.returns))}"
    line = start + ", ".join(listed) + end
    if len(line) > _WIDTH:
        line = "\n".join([start, *(f"    {text}," for text in listed), end])
    return marks + line


def _description(definition):
    paragraphs = definition.sections[""].strip().split("\n\n")
    return [f"```pycon\n{text}\n```" if text.startswith(">>>") else text for text in paragraphs]


def _outcomes(definition):
    sections = definition.sections
    blocks = [
        _filled(f"**{title}:** {sections[title]}")
        for title in ("Returns", "Yields")
        if title in sections
    ]
    if errors := definition.entries("Raises"):
        blocks += ["**Raises:**", _bullets({f"`{name}`": text for name, text in errors.items()})]
    return blocks


def _aliases(code):
    """Describe the type aliases that `code` uses, and those that they use."""
    declared = {}
    for module in sorted(_signature_modules()):
        for node, following in pairwise([*syntax_of(module).body, None]):
            target = getattr(node, "targets", [getattr(node, "target", None)])[0]
            if re.fullmatch("(?:[A-Z][a-z]+)+", name := getattr(target, "id", "")):
                text = following.value.value if isinstance(following, ast.Expr) else ""
                declared[name] = ast.unparse(unquoted(node.value)), inspect.cleandoc(text)
    used = set()
    while new := set(re.findall(r"\w+", code)) & set(declared) - used:
        used |= new
        code = " ".join(declared[name][0] for name in new)
    blocks = ["## Type aliases", "The signatures above use these names."]
    for name in sorted(used):
        value, text = declared[name]
        blocks.append(f"**`{name}`** is `{value}`.\n{text}".strip())
    return blocks


def _signature_modules():
    """Return the modules of the public names, and the modules that those import names from."""
    modules = {getattr(sidevocab, name).__module__ for name in sidevocab.__all__}
    statements = [node for module in modules for node in syntax_of(module).body]
    imported = {node.module for node in statements if isinstance(node, ast.ImportFrom)}
    return {name for name in modules | imported if name.startswith("sidevocab.")}


def _default(cls, name):
    """Return the default of a field that users give, as source text."""
    if cls.name == "BuildConfig":
        return repr(sidevocab.BuildConfig.model_fields[name].default)
    return repr(vars(sidevocab.Term)[name]) if cls.name == "Term" and name != "text" else None


def _typed(name, annotation, default=None):
    typed = f"{name}: {ast.unparse(unquoted(annotation))}" if annotation else name
    return f"`{typed} = {default}`" if default else f"`{typed}`"


def _bullets(entries):
    lines = (f"- {label}: {text}" if text else f"- {label}" for label, text in entries.items())
    return "\n".join(_filled(line, indent="  ") for line in lines)


def _filled(text, indent=""):
    options = {"subsequent_indent": indent, "break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(" ".join(text.split()), _WIDTH, **options)


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
