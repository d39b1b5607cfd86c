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
    names = [f"{__name__}.{module}" for module in modules]
    sources = [(Path(__file__).parent / f"{module}.py").read_text() for module in modules]
    codes = [marshal.dumps(compile(source, "<sapwood>", "exec")) for source in sources]
    return _LOADER.format(modules=list(zip(names, codes, strict=True)), names=names)


def program(modules: tuple[str, ...], function: str, *arguments: object) -> str:
    """Code that loads the modules, compiled here once, and calls a function of the last."""
    return f"{_loader(*modules)}.{function}(*{arguments!r})"
