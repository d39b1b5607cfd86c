"""The ways in which a run can be refused or fail. The command maps each to an exit status."""


class BadInput(ValueError):
    """Something that the user gave is wrong. The message names the cause and its place."""


class RunFailed(RuntimeError):
    """The run cannot be trusted to go on. The message names the cause."""


class BudgetReached(Exception):
    """The next piece of work could pass a cap. Never swallow it: it is how a run stops in time."""


def missing_extra(what: str, extra: str) -> BadInput:
    """pip then adds to the Sapwood that is installed, from wherever that came."""
    return BadInput(f'{what} needs the `{extra}` extra: pip install "sapwood[{extra}]"')
