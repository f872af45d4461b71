"""Hashes one function's code, the same on every Python, and lists the names that it uses.

The hash is of the syntax tree, so comments and layout do not count. The file may have been
edited since it was imported, so a tree is used only if it compiles to the code that is running.
Without one (`exec`, a bare prompt) the hash is of the bytecode, which holds for one Python only.
"""

import __future__

import ast
import bisect
import dis
import functools
import hashlib
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_HEADER_FIELDS = {"name", "decorator_list", "defaults", "kw_defaults"}
_PADDING_OPS = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}
_RECORDING_METHODS = {"append", "add", "extend", "put"}
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Import(NamedTuple):
    level: int
    module: str


class CodeFacts(NamedTuple):
    digest: str
    global_names: list[str]
    # Every global, attribute and imported name.
    names: frozenset[str]
    imports: list[Import]
    # Variables that the code only adds to, such as call counters. They cannot affect a sample.
    write_only: frozenset[str]


def short_hash(data: str | bytes) -> str:
    data = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()[:32]


def facts_of(code: CodeType) -> CodeFacts:
    names: set[str] = set()
    global_names, imports = set(), set()
    for inner in _nested(code):
        names.update(inner.co_names)
        ops = [op for op in dis.get_instructions(inner) if op.opname != "EXTENDED_ARG"]
        for index, op in enumerate(ops):
            if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(op.argval)
            elif op.opname == "IMPORT_NAME":
                imports.add(Import(ops[index - 2].argval, op.argval))
    node = _find(code)
    if node is None:
        linecache.checkcache(code.co_filename)
        node = _find(code)
    digest = short_hash(repr(_behaviour(code)) if node is None else _dump(node, _HEADER_FIELDS))
    write_only = frozenset() if node is None else _write_only(node)
    return CodeFacts(digest, sorted(global_names), frozenset(names), sorted(imports), write_only)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _find(code: CodeType) -> ast.AST | None:
    text = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & __future__.annotations.compiler_flag
    found = _definitions(text, flags, code.co_name.startswith("<")).get(code.co_name, [])
    wanted = _behaviour(code)
    for _, other, node in sorted(found, key=lambda entry: abs(entry[0] - code.co_firstlineno)):
        if _behaviour(other) == wanted:
            return node
    return None


@functools.lru_cache(64)
def _definitions(
    text: str, flags: int, anonymous: bool
) -> dict[str, list[tuple[int, CodeType, ast.AST]]]:
    """Each function in a file, by name: its line, its compiled code and its tree."""
    nodes: dict[int, tuple[int, ast.AST]] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            for number, node in enumerate(ast.walk(tree), text.count("\n") + 2):
                if anonymous and isinstance(node, ast.Lambda | ast.GeneratorExp):
                    # Several can share a line, so each gets a line number of its own.
                    nodes[number] = node.lineno, node
                    node.lineno = number
                    node.end_lineno = number + 1
                elif not anonymous and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    line = min(part.lineno for part in (node, *node.decorator_list))
                    nodes[line] = line, node
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, "<source>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    definitions: dict[str, list[tuple[int, CodeType, ast.AST]]] = {}
    for code in _nested(module):
        if code.co_firstlineno in nodes:
            line, node = nodes[code.co_firstlineno]
            definitions.setdefault(code.co_name, []).append((line, code, node))
    return definitions


def _behaviour(code: CodeType) -> list[Any]:
    """The bytecode, less what depends on layout or on the statements compiled along with it."""
    bytecode = dis.Bytecode(code)
    ops = [op for op in bytecode if op.opname not in _PADDING_OPS]
    place = functools.partial(bisect.bisect_left, [op.offset for op in ops])
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    out: list[Any] = [code.co_varnames, counts, code.co_flags & _KIND_FLAGS]
    for op in ops:
        value = op.argval
        if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs:
            value = place(value)
        elif isinstance(value, CodeType):
            value = _behaviour(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        out.append((op.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(value)))
    for entry in getattr(bytecode, "exception_entries", ()):
        out.append((place(entry.start), place(entry.end), place(entry.target)))
    return out


def _dump(node: Any, skipped: set[str] | frozenset[str] = frozenset()) -> str:
    """Like `ast.dump`, less docstrings, annotations and what one Python adds to another's tree."""
    if isinstance(node, list):
        return f"[{','.join(_dump(item) for item in node if not _is_remark(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Pythons differ in where they split an f-string's plain text, and in keeping empty parts.
        parts = (
            ascii(part.value.encode("utf-8", "surrogatepass").hex())[1:-1]  # type: ignore[union-attr]
            if isinstance(part, ast.Constant)
            else f"<{_dump(part)}>"
            for part in node.values
        )
        return f"f({''.join(parts)})"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_dump(value, skipped if name == 'args' else frozenset())}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IGNORED_FIELDS and name not in skipped and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_remark(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _write_only(function: ast.AST) -> frozenset[str]:
    written = set()
    for node in ast.walk(function):
        targets: list[ast.expr] = []
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, ast.AugAssign):
            targets = [node.target]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            called = node.value.func
            if isinstance(called, ast.Attribute) and called.attr in _RECORDING_METHODS:
                targets = [called.value]
        for target in targets:
            while isinstance(target, ast.Subscript | ast.Attribute):
                target = target.value
            written.add(target)
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    return frozenset({n.id for n in names} - {n.id for n in names if n not in written})
