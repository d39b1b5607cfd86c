"""Gets completions from a judge or teacher model, with retries, a deadline and a budget."""

import asyncio
import random
from collections.abc import Sequence

import tenacity

from sapwood.episode import Message
from sapwood.errors import BadInput, RunFailed
from sapwood.rewards.judge.backend import Backend, ClientConfig, Completion, RequestFailed, TooLong, Usage
from sapwood.rewards.judge.endpoint import Endpoint
from sapwood.runs.ledger import Cost, Ledger

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60.0


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, RequestFailed) and error.transient


class Client:
    """Asks a local or remote model for completions, a few at a time, and charges every try to the ledger.

    `name` is "judge" or "teacher". It appears in messages, and in the ledger's units `<name>_requests` and
    `<name>_tokens`.
    """

    def __init__(self, config: ClientConfig, ledger: Ledger, name: str) -> None:
        if "dollars" in ledger.caps and config.input_price is None:
            raise BadInput(
                f"budget.dollars cannot be kept without the {name}'s prices: "
                "give `input_price` and `output_price`, in dollars for a million tokens"
            )
        self._config = config
        self._ledger = ledger
        self._name = name
        ledger.metered |= {f"{name}_requests", f"{name}_tokens", "dollars"}
        self.backend: Backend
        if config.url is None:
            from sapwood.rewards.judge.local import LocalModel  # This imports torch.

            self.backend = LocalModel(config, name)
        else:
            self.backend = Endpoint(config, name)
        self._max_tries = 1 + config.retries if config.url else 1
        self._slots = asyncio.Semaphore(config.concurrency if config.url else 1)
        self._jitter = random.Random()  # tenacity's jitter would draw on the global random state.

    def worst_cost(self, prompt_tokens: int) -> Cost:
        """Returns the most that one call of `complete` can cost, with all its retries."""
        one_try = self._cost(Usage(prompt_tokens, self._config.max_tokens))
        return {unit: amount * self._max_tries for unit, amount in one_try.items()}

    async def complete(self, messages: Sequence[Message]) -> Completion:
        """Returns the model's completion, retrying failures that may pass.

        Raises RequestFailed once the tries are used up, and BudgetReached if the next try could exceed a cap.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(self._max_tries),
            wait=self._seconds_before_retry,
            reraise=True,
        )
        try:
            return await retrying(self._request, messages)
        except TooLong:
            raise
        except RequestFailed as failure:
            tries = retrying.statistics["attempt_number"]
            raise RequestFailed(f"{failure} (try {tries} of {self._max_tries})", transient=False) from None

    def _seconds_before_retry(self, state: tenacity.RetryCallState) -> float:
        """Returns an exponential back-off with jitter, or the wait that the server asked for if longer."""
        failure = state.outcome and state.outcome.exception()
        assert isinstance(failure, RequestFailed)
        backoff = tenacity.wait_exponential(_FIRST_WAIT_SECONDS)(state) * self._jitter.uniform(0.5, 1)
        return min(max(failure.wait, backoff), _LONGEST_WAIT_SECONDS)

    async def _request(self, messages: Sequence[Message]) -> Completion:
        """Makes one try. It reserves its worst cost first, and pays that unless the true cost is known."""
        worst_cost = self._cost(Usage(self.backend.prompt_tokens(messages), self._config.max_tokens))
        async with self._slots, self._ledger.reserve(self._name, worst_cost) as reservation:
            try:
                async with asyncio.timeout(self._config.timeout):
                    completion = await self.backend.complete(messages)
            except TimeoutError:
                raise RequestFailed(f"no answer within {self._config.timeout:g} s", transient=True) from None
            except RequestFailed as failure:
                if failure.free:
                    reservation.cost = self._cost(Usage(0, 0))
                raise
            if completion.usage:
                reservation.cost = self._cost(completion.usage)
        for unit in worst_cost.keys() & self._ledger.caps.keys():
            charged = reservation.cost[unit]
            if charged > worst_cost[unit]:
                raise RunFailed(
                    f"budget.{unit} cannot be kept: the {self._name}'s server charged {charged:g} "
                    f"for a request that should cost at most {worst_cost[unit]:g}. It may ignore "
                    f"`{self._config.max_tokens_field}` (see `max_tokens_field`), or add a prompt of its own"
                )
        if not completion.text.strip() and not completion.cut_off:
            raise RequestFailed(f"{completion.model} answered with no text", transient=True)
        return completion

    def _cost(self, usage: Usage) -> Cost:
        cost: dict[str, float] = {
            f"{self._name}_requests": 1,
            f"{self._name}_tokens": usage.prompt + usage.completion,
        }
        input_price, output_price = self._config.input_price, self._config.output_price
        if input_price is not None and output_price is not None:
            cost["dollars"] = (usage.prompt * input_price + usage.completion * output_price) / 1e6
        return cost

    async def close(self) -> None:
        await self.backend.close()
