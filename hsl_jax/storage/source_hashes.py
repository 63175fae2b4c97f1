"""Hashes the source of the user's own algorithm and environment.

A hash covers a definition and every top-level definition that it references, transitively,
in the user's modules. Comments, docstrings, formatting and unrelated code do not affect it.
Modules are parsed, never executed.
"""

import ast
import dis
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType

from hsl_jax.config.schema import Config
from hsl_jax.registry import get_algorithm_class, get_environment_class

type _Import = ast.Import | ast.ImportFrom


def compute_source_hashes(config: Config) -> dict[str, str]:
    """SHA-256 by import path, for `algo`, `env` and `env.task` where they are the user's code."""
    env_class = get_environment_class(config.env.name)
    hashes = {
        config.algo.name: _hash_class(get_algorithm_class(config.algo.name)),
        config.env.name: _hash_class(env_class),
    }
    if isinstance(task := getattr(config.env, "task", None), str) and "." in task:
        hashes[task] = _hash_sources(_SourceCollector().collect(task.replace(":", ".")))
    return {import_path: digest for import_path, digest in hashes.items() if digest}


@cache  # the class in memory does not change when its file is edited
def _hash_class(cls: type) -> str | None:
    package = cls.__module__.partition(".")[0]
    if package == "hsl_jax":
        return None
    collector = _SourceCollector(package)
    sources = collector.collect(f"{cls.__module__}.{cls.__qualname__}")
    if not sources:  # defined in a notebook or an interactive session
        functions = filter(inspect.isfunction, vars(cls).values())
        sources = [cls.__name__, *(text for f in functions for text in _disassemble(f.__code__))]
    if isinstance(simulator := getattr(cls, "simulator", None), str):
        sources += collector.collect(simulator)
    return _hash_sources(sources)


def _hash_sources(sources: list[str]) -> str | None:
    return hashlib.sha256("\n".join(sources).encode()).hexdigest() if sources else None


class _SourceCollector:
    """Collects normalised statements from `own_package` and from modules that are not installed."""

    def __init__(self, own_package: str | None = None) -> None:
        self._own_package = own_package
        self._visited_paths: set[str] = set()
        self._statements: dict[Path, list[ast.stmt]] = {}
        self._visited_statements: set[ast.stmt] = set()

    def collect(self, import_path: str) -> list[str]:
        """The statements behind a module or a top-level name, except those already collected."""
        if import_path in self._visited_paths:
            return []
        self._visited_paths.add(import_path)
        module_name, path, name = _locate_module(import_path)
        if path is None or not self._is_user_module(module_name, path):
            return []
        if path not in self._statements:
            self._statements[path] = _parse_statements(path)
        package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
        sources = []
        for statement in self._statements[path]:
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                (origin,) = _list_imported_paths(statement, package)
                sources += self.collect(origin.replace(".*", f".{name}" if name else ""))
            elif statement not in self._visited_statements and (
                name is None or name in _list_assigned_names(statement)
            ):
                self._visited_statements.add(statement)
                sources.append(ast.unparse(statement))
                for reference in _list_references(statement, module_name, package):
                    sources += self.collect(reference)
        return sources

    def _is_user_module(self, module_name: str, path: Path) -> bool:
        package = module_name.partition(".")[0]
        if package == self._own_package:
            return True
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        return not (is_installed or package == "hsl_jax" or package in sys.stdlib_module_names)


def _locate_module(import_path: str) -> tuple[str, Path | None, str | None]:
    """The longest prefix of `import_path` that is a module, its source file, and the next name."""
    module_name, *names = import_path.split(".")
    file, search_paths = None, None
    if module := sys.modules.get(module_name):
        file, search_paths = getattr(module, "__file__", None), getattr(module, "__path__", None)
    elif module_name and (spec := importlib.util.find_spec(module_name)):
        file, search_paths = spec.origin, spec.submodule_search_locations
    while names and search_paths and (spec := PathFinder.find_spec(names[0], list(search_paths))):
        module_name += f".{names.pop(0)}"
        # A namespace package's own `submodule_search_locations` would look up its parent module.
        file, search_paths = spec.origin, [str(Path(path, spec.name)) for path in search_paths]
    is_source = file is not None and file.endswith(".py")
    return module_name, Path(file) if file and is_source else None, next(iter(names), None)


def _parse_statements(path: Path) -> list[ast.stmt]:
    """The top-level statements, without docstrings and with one name per import statement."""
    statements: list[ast.stmt] = []
    with suppress(OSError, SyntaxError):  # the bytecode is hashed instead
        for statement in _DocstringRemover().visit(ast.parse(path.read_bytes())).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                statements += [statement.__replace__(names=[alias]) for alias in statement.names]
            else:
                statements.append(statement)
    return statements


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = [value for _, value in ast.iter_fields(node) if isinstance(value, list) and value]
        super().generic_visit(node)  # edits the lists in place
        for block in blocks:
            if not block:  # an empty block does not compile
                block.append(ast.Pass(lineno=0, col_offset=0))
        return node


def _list_assigned_names(node: ast.AST) -> Iterator[str]:
    """The module-level names that `node` binds, or whose attributes or items it assigns."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _list_assigned_names(child)


def _list_references(statement: ast.stmt, module_name: str, package: str) -> list[str]:
    """The import paths of the globals that `statement` reads and of what it imports."""
    references = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            references.update(_list_imported_paths(node, package))
    code = compile(ast.Module([statement], []), module_name, "exec", dont_inherit=True)
    for instruction in _list_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            references.add(f"{module_name}.{instruction.argval}")
    return sorted(references)


def _list_imported_paths(statement: _Import, package: str) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    prefix = package.rsplit(".", statement.level - 1)[0] if statement.level else None
    return [".".join(filter(None, (prefix, statement.module, a.name))) for a in statement.names]


def _list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, with nested code objects expanded."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _list_instructions(instruction.argval)
        else:
            yield instruction


def _disassemble(code: CodeType) -> Iterator[str]:
    for instruction in _list_instructions(code):
        argument = instruction.argval
        if isinstance(argument, frozenset):  # its order differs between processes
            argument = sorted(map(repr, argument))
        yield f"{instruction.opname} {argument}"
