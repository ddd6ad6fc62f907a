"""The rules of CONTRIBUTING.md that ruff cannot check."""

import ast
import inspect

import pytest

import masksweep
from tests.helpers import ROOT

PACKAGES = ("benchmarks", "masksweep", "orchestrator", "tasks")


def is_sequence(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return is_text or isinstance(node, ast.JoinedStr | ast.List | ast.Tuple)


def is_condition(node):
    is_cast = isinstance(node, ast.Call) and ast.unparse(node.func) in ("bool", "isinstance", "any", "all")
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    return is_cast or is_negation or isinstance(node, ast.Compare | ast.BoolOp)


def flag_products(source):
    """Return each expression that multiplies text or a list by a condition, in place of an `if`."""
    products = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult)]
    return [
        ast.unparse(product)
        for product in products
        if any(map(is_sequence, (product.left, product.right)))
        and any(map(is_condition, (product.left, product.right)))
    ]


def test_no_text_or_list_is_multiplied_by_a_condition():
    assert flag_products("'s' * (n > 1); ' ' * width; (not a) * [b]") == ["'s' * (n > 1)", "(not a) * [b]"]
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            assert not flag_products(path.read_text()), path


@pytest.mark.parametrize("name", [name for name in masksweep.__all__ if inspect.isclass(getattr(masksweep, name))])
def test_every_method_of_a_public_class_has_a_docstring(name):
    """An override may rely on the docstring that it inherits."""
    cls = getattr(masksweep, name)
    for method, member in vars(cls).items():
        is_method = inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)
        is_field = method in inspect.get_annotations(cls)  # its default may be a function
        if is_method and not is_field and not method.startswith("_") and cls.__module__.startswith(PACKAGES):
            assert inspect.getdoc(getattr(cls, method)), method
