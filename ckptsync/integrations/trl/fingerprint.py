"""A hash of what a function does, which is the same on every Python that ckptsync runs on.

It leaves out layout, comments, docstrings, annotations and the wording of the errors that the function raises.
"""

import ast
import hashlib

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind"}
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def fingerprint(module: ast.Module, name: str) -> str | None:
    """Of `function` or `Class.method`, or None if the module has no such thing."""
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef = module
    for part in name.split("."):
        found = [child for child in node.body if isinstance(child, _DEFINITIONS) and child.name == part]
        if not found:
            return None
        node = found[-1]
    return hashlib.sha256(ascii(_essence(node)).encode()).hexdigest()[:12]


def _essence(node: object) -> object:
    """The syntax as nested lists. `ast.dump` will not do: each Python has its own fields, and prints other ones."""
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return ["Raise", _essence(node.exc.func)]
    if isinstance(node, ast.JoinedStr):  # some releases of Python 3.12 put empty strings into an f-string
        return ["JoinedStr", [_essence(part) for part in node.values if getattr(part, "value", None) != ""]]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    given = sorted(name for name, value in fields.items() if value is not None and value != [])
    return [type(node).__name__, *([name, _essence(fields[name])] for name in given)]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
