"""Checks the annotations of the package's functions at every call that a test makes in its own process.

It checks array shapes and dtypes, which must agree between the arguments and the result of one call, and plain classes.
jaxtyping's own import hook does not load on Python 3.15.
"""

import ast
import functools
import inspect
import sys
import types
import typing
from importlib import machinery

import jaxtyping

CHECKED_PACKAGES = ("numerics", "density_ratio", "sampling", "evidence", "variational", "targets.log_density")
DECORATOR_NAME = "__check_annotations__"


def matches_annotation(value, annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, typing.TypeAliasType):
        return matches_annotation(value, annotation.__value__)
    if origin is typing.Union:
        return any(matches_annotation(value, each) for each in arguments)
    if origin is tuple and ... not in arguments:
        return len(value) == len(arguments) and all(map(matches_annotation, value, arguments))
    if annotation is types.NoneType:
        return value is None
    if not isinstance(annotation, type) or typing.is_protocol(annotation):
        return True
    is_checked = issubclass(annotation, jaxtyping.AbstractArray) or annotation.__module__.startswith(("ddre", "numpy"))
    return not is_checked or isinstance(value, annotation)


def check_annotations(function):
    get_signature = functools.cache(lambda: inspect.signature(function))  # deferred, for forward references

    def check_value(name, value, annotation):
        if not matches_annotation(value, annotation):
            actual = f"{type(value).__name__} {getattr(value, 'dtype', '')}{list(getattr(value, 'shape', ()))}"
            raise AssertionError(f"{function.__qualname__}: {name} must be {annotation}, but is {actual}")

    @functools.wraps(function)
    def call_checked(*args, **kwargs):
        signature = get_signature()
        with jaxtyping.jaxtyped("context"):
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                parameter = signature.parameters[name]
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    check_value(name, value, parameter.annotation)
            result = function(*args, **kwargs)
            check_value("the result", result, signature.return_annotation)
            return result

    return call_checked


class CheckingLoader(machinery.SourceFileLoader):
    def exec_module(self, module):
        tree = ast.parse(self.get_source(module.__name__))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.decorator_list.append(ast.copy_location(ast.Name(DECORATOR_NAME, ast.Load()), node))
        vars(module)[DECORATOR_NAME] = check_annotations
        exec(compile(tree, self.path, "exec"), vars(module))


class CheckingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if not name.startswith(tuple(f"ddre_cli.{package}" for package in CHECKED_PACKAGES)):
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader = CheckingLoader(name, spec.origin)
        return spec


def install_checks():
    sys.meta_path.insert(0, CheckingFinder)
