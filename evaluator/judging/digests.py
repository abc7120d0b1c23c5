"""Digests of code and settings that an edit to a comment or a docstring does not change."""

import ast
import functools
import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_HAVE_COMMENT_LINES = re.compile(r".*\.(sh|toml)|(requirements|constraints).*\.txt")
_COMMENT_OR_BLANK_LINE = re.compile(rb"(?m)^[ \t]*(#(?!!).*)?\n")
_HAVE_DOCSTRINGS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def digest_of(data: Any) -> str:
    """Return the SHA-256 of JSON-like data. The order of a dict's keys does not count."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def code_digest(name: Path, content: bytes) -> str:
    return hashlib.sha256(without_comments(name, content)).hexdigest()


def without_comments(name: Path, content: bytes) -> bytes:
    """Return what matters of a file's content. A kind of file that is not known is kept whole."""
    if name.suffix == ".py":
        with suppress(SyntaxError, ValueError, RecursionError):
            return _python_without_comments(content)
    if _HAVE_COMMENT_LINES.fullmatch(name.name):
        return _COMMENT_OR_BLANK_LINE.sub(b"", content)
    return content


def is_docstring(node: ast.AST) -> bool:
    """Whether `node` is a statement that is only a string, such as an attribute's docstring."""
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return True
    return False


@functools.cache
def _python_without_comments(source: bytes) -> bytes:
    tree = ast.parse(source)
    pending: list[Any] = [] if b"__doc__" in source else [tree]
    while pending:
        scope = pending.pop()
        scope.body = [each for each in scope.body if not is_docstring(each)]
        pending += [each for each in scope.body if isinstance(each, _HAVE_DOCSTRINGS)]
    return ast.dump(tree, annotate_fields=False).encode()
