"""Hashes one function's code, the same on every Python, and lists the names that it uses.

The hash is of the syntax tree, so comments and layout do not count. The file may have been
edited since it was imported, so a tree is used only if it compiles to the code that is running.
Without one (`exec`, a bare prompt) the hash is of the bytecode, which holds for one Python only.
"""

import __future__

import ast
import bisect
import collections
import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

# The way from a variable to a method that is called on it: `log.lines[i].add(x)` is
# ("lines", ANY_ITEM, "add").
Call = tuple[str, ...]
ANY_ITEM = "[]"

_RECORDING_METHODS = {"append", "add", "extend", "put"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple"}
_HEADER_FIELDS = {"name", "decorator_list", "defaults", "kw_defaults"}
_PADDING_OPS = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}
# From Python 3.14, the last stands for the second in a class's annotations.
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR
_MAGIC_CALLS = ("run_cell_magic", "run_line_magic")
_PARSING_ATTEMPTS = 5

_one_at_a_time = threading.RLock()
# The thread that holds it does not exist in a child.
os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]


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
    phrases: frozenset[str]
    # The members that it takes from modules, by `from module import member`.
    imported_names: frozenset[str]
    # For these four, see the functions of the same names.
    passed_on: frozenset[str]
    write_only: dict[str, list[Call]]
    only_records: bool
    calls: frozenset[str]


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Two threads that overlapped in this would leave every warning off for good."""
    with _one_at_a_time, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def parsed(text: str) -> ast.Module:
    """Python 3.11's parser fails if another thread parses meanwhile, and that may not be ours."""
    with without_warnings():
        for _ in range(_PARSING_ATTEMPTS - 1):
            with contextlib.suppress(SystemError):
                return ast.parse(text)
        return ast.parse(text)


def short_hash(data: str | bytes) -> str:
    data = data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data
    return hashlib.sha256(data).hexdigest()[:32]


def facts_of(code: CodeType, in_magic: bool = False) -> CodeFacts:
    """With `in_magic`, the code's text is looked for among the arguments of IPython's magics."""
    codes = list(_nested(code))
    ops = [op for inner in codes for op in _instructions(inner)]
    global_names = {op.argval for op in ops if op.opname in _GLOBAL_LOADS}
    texts = set(_texts(constant for inner in codes for constant in inner.co_consts))
    sources = _texts_in_magics(code.co_name) if in_magic else _texts_of_file(code.co_filename)
    tree = next(filter(None, (_find(code, text) for text in sources)), None)
    text = repr(_behaviour(code)) if tree is None else _dump(tree, _HEADER_FIELDS)
    return CodeFacts(
        digest=short_hash(text),
        global_names=sorted(global_names),
        imports=sorted(set(_imports(ops))),
        names=frozenset(name for inner in codes for name in inner.co_names),
        attributes=frozenset(_attributes_read(ops)),
        words=frozenset(text for text in texts if " " not in text),
        phrases=frozenset(text for text in texts if " " in text and "/" in text),
        imported_names=frozenset(op.argval for op in ops if op.opname == "IMPORT_FROM"),
        passed_on=frozenset(_passed_on(ops)),
        write_only={} if tree is None else _write_only(tree),
        only_records=tree is not None and _only_records(tree),
        calls=frozenset(() if tree is None else _calls(tree)),
    )


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """A build walks its source twice, and this is most of the cost."""
    return [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def _imports(ops: list[dis.Instruction]) -> Iterator[Import]:
    for index, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            # The two instructions before it load the number of dots, and the names to import.
            yield Import(level=ops[index - 2].argval, module=op.argval)


def _texts(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _texts(constant)
        elif isinstance(constant, str) and constant:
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


def _texts_of_file(file: str) -> Iterator[str]:
    yield "".join(linecache.getlines(file))
    linecache.checkcache(file)
    yield "".join(linecache.getlines(file))


def is_in_magic(code: CodeType) -> bool:
    """`%%time` and its like compile their cell under a name that has no text."""
    return code.co_filename.startswith(("<timed ", "<magic-", "<string>")) and bool(_shell())


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _texts_in_magics(name: str) -> Iterator[str]:
    """The latest first. IPython has turned each magic into a call, with its code as text."""
    for file in reversed(list(linecache.cache)):
        cell = "".join(linecache.getlines(file)) if len(linecache.cache.get(file, ())) > 1 else ""
        if "_magic(" not in cell or (name.isidentifier() and name not in cell):
            continue
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(parsed(cell)):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MAGIC_CALLS:
                    texts = (one.value for one in node.args[-1:] if isinstance(one, ast.Constant))
                    yield from map(_shell().transform_cell, texts)


def _find(code: CodeType, text: str) -> ast.AST | None:
    """The tree, nearest to the code's own line, that compiles to the same code."""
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
        with without_warnings():
            tree = parsed(text)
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


def _write_only(function: ast.AST) -> dict[str, list[Call]]:
    """The variables that are only assigned to or added to, each with the methods that add to it."""
    written: set[ast.AST] = set()
    calls = collections.defaultdict(list)
    for statement in ast.walk(function):
        for target in _targets(statement):
            variable, path = _split(target)
            written.add(variable)
            if isinstance(statement, ast.Expr) and isinstance(variable, ast.Name):
                calls[variable.id].append(path)
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    read = {use.id for use in uses if use not in written}
    return {use.id: calls[use.id] for use in uses if use.id not in read}


def _only_records(method: ast.AST) -> bool:
    """Whether a method does nothing but write to its `self`."""
    if not isinstance(method, ast.FunctionDef) or not method.args.args:
        return False
    for statement in method.body:
        if _is_remark(statement):
            continue
        variables = [getattr(_split(target)[0], "id", None) for target in _targets(statement)]
        if variables != [method.args.args[0].arg]:
            return False
    return True


def _calls(function: ast.AST) -> Iterator[str]:
    """`a.b.c(d=1)` gives "b.c" and "c(d="."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            yield from (f"{method.attr}({keyword.arg}=" for keyword in node.keywords)
            if isinstance(method.value, ast.Attribute):
                yield f"{method.value.attr}.{method.attr}"


def _is_remark(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _targets(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    if isinstance(statement, ast.AugAssign):
        return [statement.target]
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = statement.value.func
        if isinstance(called, ast.Attribute) and called.attr in _RECORDING_METHODS:
            return [called]
    return []


def _split(target: ast.expr) -> tuple[ast.expr, Call]:
    """`a.b[i].c` becomes `a`, and the way on from there."""
    path: Call = ()
    while isinstance(target, ast.Subscript | ast.Attribute):
        path = (target.attr if isinstance(target, ast.Attribute) else ANY_ITEM, *path)
        target = target.value
    return target, path


def _attributes_read(ops: Sequence[dis.Instruction]) -> Iterator[str]:
    return (op.argval for op in ops if op.opname in _ATTRIBUTE_LOADS)


def _passed_on(ops: Sequence[dis.Instruction]) -> set[str]:
    """The names whose values are used whole, and not only to look up one of their attributes."""
    names: set[str] = set()
    for op, following in itertools.pairwise(ops):
        if op.opname.startswith((*_NAME_LOADS, *_ATTRIBUTE_LOADS)):
            # From Python 3.13, one instruction may load two variables.
            *others, last = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            names.update(others if op.opname.startswith("LOAD") else ())
            if following.opname not in (*_ATTRIBUTE_LOADS, "STORE_ATTR"):
                names.add(last)
    # `import config as cfg` inside the function passes `config` on if it passes `cfg` on.
    for op, following in itertools.pairwise(ops):
        if op.opname in ("IMPORT_NAME", "IMPORT_FROM") and following.opname.startswith("STORE"):
            alias = following.argval[0] if isinstance(following.argval, tuple) else following.argval
            if alias in names:
                names.add(op.argval.rpartition(".")[2])
    return names
