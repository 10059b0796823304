"""Reads the schema of a built-in part from its constructor's source, since importing its module imports torch.

The constructor stays the only definition of its keys. An annotation that cannot be evaluated from `typing`, pydantic
and the package's own aliases accepts any value here, and is checked when the part is built.
"""

import ast
import builtins
import importlib
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypedDict

from pydantic import ConfigDict, TypeAdapter, with_config

PACKAGE = "specpipe"
IMPORTABLE_MODULES = ("typing", "pydantic", f"{PACKAGE}.core.schema")


class _Module(NamedTuple):
    package: str  # the anchor of its relative imports
    statements: list[ast.stmt]


@cache
def _parse_module(name: str) -> _Module:
    root, *parts = name.split(".")
    path = Path(__file__).parents[1].joinpath(*parts)
    is_package = path.is_dir()
    source = path / "__init__.py" if is_package else path.with_suffix(".py")
    if root != PACKAGE or not source.is_file():
        raise LookupError(name)
    statements = ast.parse(source.read_bytes()).body
    for statement in tuple(statements):
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING":
            statements += statement.orelse or statement.body  # the run-time definitions, or else lazy exports
    return _Module(name if is_package else name.rpartition(".")[0], statements)


def _find_assigned_value(statements: list[ast.stmt], name: str) -> ast.expr:
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                pairs = [(target, value)]
            case _:
                continue
        for target, value in pairs:
            if ast.unparse(target) == name:
                return value
    raise LookupError(name)


def _find_definition(module: str, name: str) -> tuple[str, ast.ClassDef | ast.expr] | tuple[None, Any]:
    """The defining module with the class or the assigned expression; or None with the object, if it is importable."""
    if module in IMPORTABLE_MODULES:
        return None, getattr(importlib.import_module(module), name)
    package, statements = _parse_module(module)
    for statement in statements:
        match statement:
            case ast.ClassDef() if statement.name == name:
                return module, statement
            case ast.ImportFrom(module=source, level=level, names=aliases):
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        return _find_definition(resolve_name("." * level + (source or ""), package), alias.name)
    return (None, vars(builtins)[name]) if name in vars(builtins) else (module, _find_assigned_value(statements, name))


def _evaluate_expression(module: str, expression: ast.expr) -> Any:
    """Only the package's own source is evaluated, never text from a config."""
    variables, nodes = {}, list(ast.walk(expression))
    unpacked_names = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Starred)}
    for name in {node.id for node in nodes if isinstance(node, ast.Name)}:
        owner, definition = _find_definition(module, name)
        if owner is None:
            variables[name] = definition
        elif isinstance(definition, ast.Dict) and name in unpacked_names:  # Literal[*TABLE] needs only the keys
            variables[name] = [_evaluate_expression(owner, key) for key in definition.keys if key]
        elif isinstance(definition, ast.ClassDef):
            used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == name}
            if not used:  # the class itself is the type
                raise LookupError(name)
            values = {key: _evaluate_expression(owner, _find_assigned_value(definition.body, key)) for key in used}
            variables[name] = SimpleNamespace(**values)
        else:
            variables[name] = _evaluate_expression(owner, definition)
    return eval(compile(ast.Expression(expression), module, "eval"), variables)


def _linearize_bases(module: str, name: str) -> list[tuple[str, ast.ClassDef]]:
    """Return the class and its bases, each with its module: depth first, with a shared base at its last position."""
    owner, definition = _find_definition(module, name)
    if owner is None or not isinstance(definition, ast.ClassDef):
        raise LookupError(name)
    classes = [(owner, definition)]
    for base in definition.bases:
        base_name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
        if base_name not in ("ABC", "Protocol"):
            inherited = _linearize_bases(owner, base_name)
            classes = [entry for entry in classes if entry not in inherited] + inherited
    return classes


def _find_constructor(module: str, name: str) -> tuple[str, ast.arguments] | None:
    """Return the module and the parameters of the class's `__init__`, or None if it inherits `object.__init__`."""
    for owner, definition in _linearize_bases(module, name):
        for statement in definition.body:
            if isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
                return owner, statement.args
    return None


@cache
def read_constructor_schema(target: str) -> TypeAdapter[Any] | None:
    """None unless `target` is the dotted path of a class of this package. Missing keys are not reported."""
    module, _, name = target.rpartition(".")
    if not all(part.isidentifier() for part in target.split(".")):
        return None
    try:
        module, arguments = _find_constructor(module, name) or (module, ast.arguments([], [], None, [], [], None, []))
    except (LookupError, AttributeError):
        return None
    annotations: dict[str, Any] = {}
    for parameter in arguments.args[1:] + arguments.kwonlyargs:
        try:
            annotations[parameter.arg] = _evaluate_expression(module, parameter.annotation or ast.Name("Any"))
        except LookupError:
            annotations[parameter.arg] = Any
    config = ConfigDict(strict=True, extra="allow" if arguments.kwarg else "forbid")
    return TypeAdapter(with_config(config)(TypedDict(name, annotations, total=False)))  # type: ignore[operator]
