"""The public API as the source declares it: each exported name, its members and its annotations."""

import ast
import inspect
import re
import sys
import typing
from dataclasses import dataclass
from functools import cache

import sidevocab

# These have no underscore because other modules use them, but they are not for users.
INTERNAL = {
    "BaseFingerprint": {
        "of",
        "check",
        "check_tokenizer",
        "check_same_base",
        "with_samples_of",
        "with_first_samples",
    },
    "Manifest": {"after"},
    "Pack": {
        "as_loaded",
        "parts",
        "drafter",
        "edited_card",
        "state_files",
        "slots",
        "unpack",
        "fold",
        "with_weights",
    },
    "PackTokenizer": {"over", "with_active"},
    "SideVocab": {"router", "extra_repr"},
    "Sources": {"base_encoder"},
    "Term": {"cuts", "erased"},
}


@dataclass
class Definition:
    """A function, class, method or property, under a name such as "Pack.merge"."""

    name: str
    module: str
    node: ast.FunctionDef | ast.ClassDef
    overloads: list[ast.FunctionDef]

    @property
    def is_class(self):
        return isinstance(self.node, ast.ClassDef)

    @property
    def decorators(self):
        return [ast.unparse(decorator) for decorator in self.node.decorator_list]

    @property
    def is_property(self):
        return not {"property", "cached_property"}.isdisjoint(self.decorators)

    @property
    def signatures(self):
        """What a caller sees: the overloads, if the implementation leaves the types to them."""
        is_untyped = self.node.returns and ast.unparse(self.node.returns) == "Any"
        return self.overloads if is_untyped and self.overloads else [self.node]

    @property
    def members(self):
        if not self.is_class:
            return []
        methods = _definitions(self.node.body, self.module, f"{self.name}.")
        return [method for name, method in methods.items() if self._is_public(name)]

    @property
    def fields(self):
        """A class's attributes and their annotations, inherited ones first. An enum's have None."""
        fields = {}
        for cls in self._with_parents():
            for node in cls.node.body:
                if isinstance(node, ast.AnnAssign):
                    fields[node.target.id] = node.annotation
                elif isinstance(node, ast.Assign) and node.targets[0].id.isupper():
                    fields[node.targets[0].id] = None
        return {name: annotation for name, annotation in fields.items() if self._is_public(name)}

    @property
    def sections(self):
        """The docstring by Google-style section. What comes before the first is under ""."""
        parts = re.split(r"(?m)^([A-Z][a-z]+):\n", ast.get_docstring(self.node) or "")
        return dict(zip(["", *parts[1::2]], parts[::2], strict=True))

    def entries(self, section):
        """A section's "name: text" entries, with those that a class inherits."""
        found = {}
        for definition in self._with_parents():
            body = definition.sections.get(section, "")
            for name, text in re.findall(r"(?m)^    ([*\w]+): (.*(?:\n {8}.*)*)", body):
                found[name] = " ".join(text.split())
        return {name: text for name, text in found.items() if self._is_public(name)}

    def _with_parents(self):
        bases = self.node.bases if self.is_class else []
        siblings = _definitions(syntax_of(self.module).body, self.module)
        return [*(siblings[name] for name in map(ast.unparse, bases) if name in siblings), self]

    def _is_public(self, name):
        return not name.startswith("_") and name not in INTERNAL.get(self.name, ())


@cache
def syntax_of(module):
    return ast.parse(inspect.getsource(sys.modules[module]))


def definitions_in(module):
    return _definitions(syntax_of(module).body, module)


def exported(name):
    return definitions_in(getattr(sidevocab, name).__module__)[name]


def public_definitions():
    """Return every exported function and class, and every public member of those classes."""
    return [found for top in map(exported, sidevocab.__all__) for found in (top, *top.members)]


def parameters(function):
    """Return the annotation of each parameter but `self` and `cls`, by its name with any stars."""
    args = function.args
    starred = [("", arg) for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs)]
    starred += [("*", args.vararg), ("**", args.kwarg)]
    return {
        stars + arg.arg: arg.annotation
        for stars, arg in starred
        if arg and arg.arg not in ("self", "cls")
    }


def unquoted(annotation):
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return ast.parse(annotation.value, mode="eval").body if is_quoted else annotation


def project_classes(annotation, module):
    """Return the classes of sidevocab that an annotation in `module` holds, through any aliases."""
    names = (node.id for node in ast.walk(unquoted(annotation)) if isinstance(node, ast.Name))
    pending, classes = [vars(sys.modules[module]).get(name) for name in names], set()
    while pending:
        value = pending.pop()
        pending += value if isinstance(value, list) else typing.get_args(value)
        if isinstance(value, type) and value.__module__.startswith("sidevocab."):
            classes.add(value)
    return classes


def _definitions(body, module, prefix=""):
    found = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            earlier = found.get(node.name)
            overloads = [*earlier.overloads, earlier.node] if earlier else []
            found[node.name] = Definition(prefix + node.name, module, node, overloads)
    return found
