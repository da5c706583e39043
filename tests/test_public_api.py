"""What `sidevocab` exports is typed, documented and complete."""

import ast
from importlib.resources import files
from typing import get_type_hints

import pytest
from public_api import (
    INTERNAL,
    exported,
    parameters,
    project_classes,
    public_definitions,
    unquoted,
)

import sidevocab
from sidevocab.config import BuildOptions

DEFINITIONS = public_definitions()
CLASSES = [definition for definition in DEFINITIONS if definition.is_class]
FUNCTIONS = [definition for definition in DEFINITIONS if not definition.is_class]


def annotations():
    """Yield the definition, name and annotation of every field, parameter and result."""
    for cls in CLASSES:
        yield from ((cls, name, hint) for name, hint in cls.fields.items() if hint)
    for function in FUNCTIONS:
        for node in function.signatures:
            yield from ((function, name, hint) for name, hint in parameters(node).items())
            yield function, "return", node.returns


def test_type_checkers_see_the_names_that_are_exported():
    stub = ast.parse(files("sidevocab").joinpath("__init__.pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert sorted(name.asname for node in imports for name in node.names) == sidevocab.__all__
    assert all(getattr(sidevocab, name).__name__ == name for name in sidevocab.__all__)
    with pytest.raises(AttributeError, match="attribute bulid"):
        _ = sidevocab.bulid


def test_everything_public_has_a_docstring():
    assert {"build", "Pack.merge", "SideVocab.packs"} <= {found.name for found in DEFINITIONS}
    assert [found.name for found in DEFINITIONS if not found.sections[""]] == []


def test_docstrings_name_exactly_the_arguments():
    wrong = {
        function.name: set(parameters(function.node)) ^ set(function.entries("Args"))
        for function in FUNCTIONS
        if ast.unparse(function.node.returns) != "NoReturn"  # It refuses, whatever it is given.
    }
    assert {name: arguments for name, arguments in wrong.items() if arguments} == {}


def test_docstrings_name_every_field():
    missing = [
        f"{cls.name}.{name}"
        for cls in CLASSES
        for name in cls.fields
        if name not in cls.entries("Attributes") | cls.entries("Args")
    ]
    assert missing == []


def test_docstrings_describe_results():
    silent = [
        function.name
        for function in FUNCTIONS
        if not function.is_property
        and ast.unparse(function.node.returns) not in ("None", "NoReturn", "Iterator[None]")
        and not function.sections.keys() & {"Returns", "Yields"}
    ]
    assert silent == []


def test_only_keywords_that_are_passed_on_may_be_any():
    untyped = [
        f"{owner.name}: {name}"
        for owner, name, hint in annotations()
        if hint is None or (ast.unparse(unquoted(hint)) == "Any" and not name.startswith("**"))
    ]
    assert untyped == []


def test_the_types_of_results_and_fields_are_exported():
    returned = {
        cls.__name__
        for owner, name, hint in annotations()
        if (name == "return" or owner.is_class) and (owner.name, name) != ("Sources", "view")
        for cls in project_classes(hint, owner.module)
    }
    assert {"Survey", "MaskedMeasure", "Outcome"} <= returned
    assert returned - set(sidevocab.__all__) == set()


def test_the_members_that_are_listed_as_internal_exist():
    for name, members in INTERNAL.items():
        nodes = list(ast.walk(exported(name).node))
        names = {getattr(node, key, None) for node in nodes for key in ("name", "id", "attr")}
        assert members <= names


def test_build_takes_every_field_of_its_config_as_a_keyword():
    fields = sidevocab.BuildConfig.model_fields
    assert get_type_hints(BuildOptions) == {
        name: field.annotation for name, field in fields.items()
    }


def test_the_package_is_marked_as_typed():
    assert files("sidevocab").joinpath("py.typed").is_file()
