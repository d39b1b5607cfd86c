"""The exceptions with which a run is refused or stopped. The command line maps each to an exit status."""


class BadInput(ValueError):
    """Raised when a recipe, a data file or an argument is wrong. The message names the cause and its place.

    Example:
        >>> import sapwood
        >>> try:
        ...     sapwood.Sandbox(seconds=-1)
        ... except sapwood.BadInput as error:
        ...     print(error)
        sandbox: seconds: Input should be greater than 0 (got -1)
    """


class RunFailed(RuntimeError):
    """Raised when a run cannot safely go on, as when a service stays down. The message names the cause.

    Example:
        >>> import sapwood
        >>> def try_recipe(recipe):
        ...     try:
        ...         return sapwood.train(recipe)
        ...     except sapwood.RunFailed as error:
        ...         print(f"{recipe} failed: {error}")
    """


class Diverged(RunFailed):
    """Raised when the weights give numbers that are not finite. Those weights must not be saved."""


class BudgetReached(Exception):
    """Raised before work that could exceed a cap in `[budget]`. Never swallow it: it is how a run stops."""


def missing_extra(what: str, extra: str) -> BadInput:
    """Returns the error that says which optional extra to install in order to use `what`."""
    return BadInput(f'{what} needs the `{extra}` extra: pip install "sapwood[{extra}]"')
