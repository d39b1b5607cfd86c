"""Asks a model for a completion: a few at a time, under a deadline, with every request on the ledger."""

import asyncio
import random
from collections.abc import Sequence

from sapwood.episode import Message
from sapwood.errors import BadInput, RunFailed
from sapwood.rewards.judge.backend import Backend, ClientConfig, Completion, RequestFailed, TooLong, Usage
from sapwood.rewards.judge.endpoint import Endpoint
from sapwood.runs.ledger import Cost, Ledger

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 60.0


class Client:
    """`name` is used in messages, and in the ledger's units `<name>_requests` and `<name>_tokens`."""

    def __init__(self, config: ClientConfig, ledger: Ledger, name: str) -> None:
        if "dollars" in ledger.caps and config.input_price is None:
            raise BadInput(
                f"budget.dollars cannot be kept without the {name}'s prices: "
                "give `input_price` and `output_price`, in dollars for a million tokens"
            )
        self._config, self._ledger, self._name = config, ledger, name
        ledger.metered |= {f"{name}_requests", f"{name}_tokens", "dollars"}
        self.backend: Backend
        if config.url is None:
            from sapwood.rewards.judge.local import LocalModel  # imports torch

            self.backend = LocalModel(config, name)
        else:
            self.backend = Endpoint(config, name)
        self._tries = 1 + config.retries if config.url else 1
        self._slots = asyncio.Semaphore(config.concurrency if config.url else 1)
        self._jitter = random.Random()  # its own, so that retries leave the global random state alone

    def worst_cost(self, prompt_tokens: int) -> Cost:
        """Of one call to `complete`, with all its retries."""
        once = self._cost(Usage(prompt_tokens, self._config.max_tokens))
        return {unit: amount * self._tries for unit, amount in once.items()}

    async def complete(self, messages: Sequence[Message]) -> Completion:
        """Raises Failure once the tries are used up, and BudgetReached if the next could pass a cap."""
        tries = 0
        while True:
            tries += 1
            try:
                return await self._request(messages)
            except TooLong:
                raise
            except RequestFailed as failure:
                if not failure.transient or tries == self._tries:
                    raise RequestFailed(
                        f"{failure} (try {tries} of {self._tries})", transient=False
                    ) from None
                backoff = _FIRST_WAIT_SECONDS * 2 ** (tries - 1) * self._jitter.uniform(0.5, 1)
                wait = min(max(failure.wait, backoff), _LONGEST_WAIT_SECONDS)
            await asyncio.sleep(wait)

    async def _request(self, messages: Sequence[Message]) -> Completion:
        worst = self._cost(Usage(self.backend.prompt_tokens(messages), self._config.max_tokens))
        async with self._slots, self._ledger.reserve(self._name, worst) as held:
            try:
                async with asyncio.timeout(self._config.timeout):
                    completion = await self.backend.complete(messages)
            except TimeoutError:
                raise RequestFailed(f"no answer within {self._config.timeout:g} s", transient=True) from None
            except RequestFailed as failure:
                if failure.free:
                    held.cost = self._cost(Usage(0, 0))
                raise
            if completion.usage:
                held.cost = self._cost(completion.usage)
        for unit in worst.keys() & self._ledger.caps.keys():
            if held.cost[unit] > worst[unit]:
                raise RunFailed(
                    f"budget.{unit} cannot be kept: the {self._name}'s server charged {held.cost[unit]:g} "
                    f"for a request that should cost at most {worst[unit]:g}. It may ignore "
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
