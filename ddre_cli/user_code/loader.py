"""Loading of the user's Python functions, and reporting of their exceptions."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import BadInput, DdreError, format_suggestion
from ddre_cli.user_code.import_scope import ImportScope

MAX_CAUSE_LENGTH = 300  # characters of an exception's message that are reported


class _Job(NamedTuple):
    """The state of one `track_user_code` block."""

    exit_stack: ExitStack  # holds the installed scope
    input_digests: dict[Path, str | None]
    cleanup_stack: ExitStack


_current_job: ContextVar[_Job | None] = ContextVar("current_job", default=None)


@contextmanager
def wrap_user_errors(location: object) -> Iterator[None]:
    """Report an exception from user code as bad input.

    Args:
        location: The config key or function reference with which the message starts. For a function reference, the
            message also has the number of the innermost line of its file in the traceback.

    Raises:
        BadInput: If the block raises anything but a `DdreError` or an interrupt.
    """
    try:
        yield
    except DdreError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if str(location).startswith(frame.filename)]
        line_prefix = f"line {line_numbers[-1]}: " if line_numbers else ""
        cause = str(error).strip().partition("\n")[0][:MAX_CAUSE_LENGTH]
        raise BadInput(f"{location}: {line_prefix}{type(error).__name__}: {cause}") from error


@contextmanager
def track_user_code() -> Iterator[dict[Path, str | None]]:
    """Keep a user function's modules importable after it returns, for the objects and callbacks that it created.

    Yields:
        The digests, by path, of the modules and other files that functions loaded inside the block have read so far.
    """
    with ExitStack() as exit_stack, ExitStack() as cleanup_stack:
        job = _Job(exit_stack, {}, cleanup_stack)
        with _current_job.set(job):
            yield job.input_digests


def register_cleanup(callback: Callable[[], object]) -> bool:
    """Have the enclosing `track_user_code` block call `callback` on exit. Return False if there is no such block."""
    if job := _current_job.get():
        job.cleanup_stack.callback(callback)
    return job is not None


def _enter_scope(scope: ImportScope) -> AbstractContextManager[None]:
    """Install `scope` until the enclosing `track_user_code` exits or, outside one, for the returned context."""
    if scope.is_installed:
        return nullcontext()
    if (job := _current_job.get()) is None:
        return scope.install()
    job.exit_stack.close()
    job.exit_stack.enter_context(scope.install())
    return nullcontext()


def load_function(function: FunctionReference) -> Callable[..., Any]:
    """Execute a user's file, with fresh copies of the user modules that it imports.

    Args:
        function: The file and the name of a callable that it defines.

    Returns:
        The callable, wrapped so that it runs with its own modules.

    Raises:
        BadInput: If executing the file raises, or the file does not define the callable.
    """
    spec = importlib.util.spec_from_file_location(f"ddre_user_{function.file.stem}", function.file)
    if spec is None or spec.loader is None:
        raise BadInput(f"{function.file}: a function's file must end in .py.")
    job = _current_job.get()
    scope = ImportScope(function.file.parent, job.input_digests if job else {})
    with _enter_scope(scope), wrap_user_errors(function):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(scope.adopt_spec(spec))
        spec.loader.exec_module(module)
    callables = {name: value for name, value in vars(module).items() if callable(value)}
    if function.name not in callables:
        raise BadInput(
            f"{function.file}: there is no function '{function.name}'. {format_suggestion(function.name, callables)}"
        )

    @wraps(callables[function.name], updated=())
    def call_in_scope(*args: Any, **kwargs: Any) -> Any:
        with _enter_scope(scope):
            return callables[function.name](*args, **kwargs)

    return call_in_scope
