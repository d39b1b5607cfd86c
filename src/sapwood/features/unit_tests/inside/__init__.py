"""Programs that run inside the sandbox. They import only each other and the standard library."""

import marshal
from functools import cache
from pathlib import Path

_LOADER = """\
def load():
    import marshal, sys
    for name, code in {modules!r}:
        module = sys.modules[name] = type(sys)(name)
        exec(marshal.loads(code), vars(module))
    for name in {names!r}:
        del sys.modules[name]
    return module
globals().pop("load")()"""


@cache
def _loader(*modules: str) -> str:
    """Returns code that loads these modules from bytecode. Its last line evaluates to the last module."""
    names = [f"{__name__}.{module}" for module in modules]
    sources = [(Path(__file__).parent / f"{module}.py").read_text() for module in modules]
    codes = [marshal.dumps(compile(source, "<sapwood>", "exec")) for source in sources]
    return _LOADER.format(modules=list(zip(names, codes, strict=True)), names=names)


def program(modules: tuple[str, ...], function: str, *arguments: object) -> str:
    """Returns a program for the sandbox that loads `modules`, and calls `function` of the last one.

    The sandbox cannot import Sapwood, so the modules are embedded in the program. The arguments are embedded
    by their repr.
    """
    return f"{_loader(*modules)}.{function}(*{arguments!r})"
