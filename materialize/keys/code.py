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
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from materialize.keys import usage

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_HEADER_FIELDS = {"name", "decorator_list", "defaults", "kw_defaults"}
_PADDING_OPS = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}
# From Python 3.14, the last stands for the second in a class's annotations.
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR


class Import(NamedTuple):
    level: int
    module: str


class CodeFacts(NamedTuple):
    digest: str
    global_names: list[str]
    imports: list[Import]
    # Every global, attribute and imported name.
    names: frozenset[str]
    # The attributes that it reads, and every piece of text in it that could be a name.
    attributes: frozenset[str]
    words: frozenset[str]
    # The members that it takes from modules, by `from module import member`.
    imported_names: frozenset[str]
    # For these three, see keys.usage.
    passed_on: frozenset[str]
    write_only: dict[str, list[usage.Call]]
    only_records: bool


def short_hash(data: str | bytes) -> str:
    data = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()[:32]


def facts_of(code: CodeType) -> CodeFacts:
    codes = list(_nested(code))
    instructions = (op for inner in codes for op in dis.get_instructions(inner))
    ops = [op for op in instructions if op.opname != "EXTENDED_ARG"]
    global_names = {op.argval for op in ops if op.opname in _GLOBAL_LOADS}
    constants = (constant for inner in codes for constant in inner.co_consts)
    tree = _find(code)
    if tree is None:
        linecache.checkcache(code.co_filename)
        tree = _find(code)
    text = repr(_behaviour(code)) if tree is None else _dump(tree, _HEADER_FIELDS)
    return CodeFacts(
        digest=short_hash(text),
        global_names=sorted(global_names),
        imports=sorted(set(_imports(ops))),
        names=frozenset(name for inner in codes for name in inner.co_names),
        attributes=frozenset(usage.attributes_read(ops)),
        words=frozenset(_words(constants)),
        imported_names=frozenset(op.argval for op in ops if op.opname == "IMPORT_FROM"),
        passed_on=frozenset(usage.passed_on(ops)),
        write_only={} if tree is None else usage.write_only(tree),
        only_records=tree is not None and usage.only_records(tree),
    )


def _imports(ops: list[dis.Instruction]) -> Iterator[Import]:
    for index, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            # The two instructions before it load the number of dots, and the names to import.
            yield Import(level=ops[index - 2].argval, module=op.argval)


def _words(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _words(constant)
        elif isinstance(constant, str) and constant and " " not in constant:
            yield constant


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class _Definition(NamedTuple):
    line: int
    code: CodeType
    tree: ast.AST


def _find(code: CodeType) -> ast.AST | None:
    """The tree, nearest to the code's own line, that compiles to the same code."""
    text = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & __future__.annotations.compiler_flag
    anonymous = code.co_name.startswith("<")
    candidates = _definitions(text, flags, anonymous).get(code.co_name, [])
    wanted = _behaviour(code)
    for candidate in sorted(candidates, key=lambda other: abs(other.line - code.co_firstlineno)):
        if _behaviour(candidate.code) == wanted:
            return candidate.tree
    return None


@functools.lru_cache(64)
def _definitions(text: str, flags: int, anonymous: bool) -> dict[str, list[_Definition]]:
    """A file's named functions, or else its lambdas and generator expressions, by name."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            unused_line = text.count("\n") + 2
            nodes = _renumbered_lambdas(tree, unused_line) if anonymous else _functions(tree)
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, "<source>", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    definitions: dict[str, list[_Definition]] = {}
    for code in _nested(module):
        if code.co_firstlineno in nodes:
            line, node = nodes[code.co_firstlineno]
            definitions.setdefault(code.co_name, []).append(_Definition(line, code, node))
    return definitions


def _functions(tree: ast.AST) -> dict[int, tuple[int, ast.AST]]:
    """Each function's line and tree, by the first line that its compiled code will report."""
    nodes: dict[int, tuple[int, ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = min(part.lineno for part in (node, *node.decorator_list))
            nodes[line] = line, node
    return nodes


def _renumbered_lambdas(tree: ast.AST, unused_line: int) -> dict[int, tuple[int, ast.AST]]:
    """Like `_functions`. Several can share a line, so each is moved to a line of its own."""
    nodes: dict[int, tuple[int, ast.AST]] = {}
    for new_line, node in enumerate(ast.walk(tree), unused_line):
        if isinstance(node, ast.Lambda | ast.GeneratorExp):
            nodes[new_line] = node.lineno, node
            node.lineno, node.end_lineno = new_line, new_line + 1
    return nodes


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
        return f"[{','.join(_dump(item) for item in node if not usage.is_remark(item))}]"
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
