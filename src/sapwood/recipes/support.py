"""A shop whose orders the model changes with tools, and generated tickets that each need one change."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import sapwood

# Of every five wordings, three are for training, one is for validation and one is held out.
WORDINGS = {
    "damaged": [
        "The {item} arrived broken.",
        "My {item} came with a big crack in it.",
        "I opened the box and the {item} was in pieces.",
        "The {item} you sent is badly scratched.",
        "The {item} was smashed when I unpacked it.",
        "I got the {item} today, but it does not work.",
        "There is a dent in the {item} that was delivered.",
        "The parcel was crushed and the {item} is ruined.",
        "My new {item} is faulty.",
        "The {item} turned up with a corner chipped off.",
        "The {item} fell apart as soon as I took it out.",
        "You sent me a defective {item}.",
        "The {item} got damaged on its way here.",
        "Part of the {item} had snapped off in the box.",
        "I received a {item} that is bent out of shape.",
        "The {item} is here, but it is torn on one side.",
        "What a state the {item} came in. It is unusable.",
        "The {item} stopped working on the first day.",
        "The courier handed me a shattered {item}.",
        "My {item} was delivered split down the middle.",
        "The {item} reached me soaked and stained.",
        "There is a hole in the {item} I just received.",
        "Something is wrong with the {item}: it rattles and has a loose part.",
        "The {item} showed up wrecked.",
        "I have the {item}, but it is cracked and I cannot use it.",
        "The {item} was already broken when it got to me.",
        "I unwrapped the {item} and found it covered in scuffs and dents.",
        "The {item} came on time, but in terrible condition.",
        "This {item} has a flaw that makes it useless.",
        "The box looked fine, but the {item} inside is damaged.",
    ],
    "unwanted": [
        "I have changed my mind about the {item}.",
        "I no longer need the {item}.",
        "I ordered the {item} by mistake.",
        "Please do not send the {item} after all.",
        "I do not want the {item} any more.",
        "I found a cheaper {item} elsewhere.",
        "Please cancel the {item}.",
        "My child bought the {item} without asking me.",
        "On second thoughts, I can do without the {item}.",
        "I have decided against buying the {item}.",
        "A friend gave me a {item}, so I will not need yours.",
        "I cannot afford the {item} right now, so please stop it.",
        "I clicked on the {item} by accident.",
        "I would like to call off my purchase of the {item}.",
        "It turns out that I already own a {item}, so drop this one.",
        "Forget about the {item}, I am not interested now.",
        "I regret ordering the {item}.",
        "I wish to withdraw my order for the {item}.",
        "The {item} is not needed now, as my plans have changed.",
        "I did not mean to buy the {item}.",
        "Keep the {item}, I have gone off the idea.",
        "I placed the order for the {item} twice, and this one is not wanted.",
        "I would rather not have the {item} after all.",
        "Is it too late to back out of buying the {item}?",
        "I bought a {item} in town today, so please stop this order.",
        "We have no use for the {item} now.",
        "Scrap my order for the {item}, please.",
        "I picked the wrong {item} and do not want it sent.",
        "I have thought it over, and I will pass on the {item}.",
        "Please take the {item} off my account, I was too hasty.",
    ],
    "moved": [
        "I have moved to {city}, so the {item} should go there.",
        "Please send the {item} to {city} instead.",
        "I gave the wrong address for the {item}. I live in {city}.",
        "Can the {item} be delivered to {city}?",
        "My new home is in {city}, and I need the {item} there.",
        "I will be in {city} when the {item} is due.",
        "The {item} needs to come to my office in {city}.",
        "We are relocating to {city} before the {item} ships.",
        "Redirect the {item} to {city}, please.",
        "The {item} is going to my old place, but I am in {city} now.",
        "I typed the wrong town for the {item}. It should be {city}.",
        "The {item} is a gift for my sister, who lives in {city}.",
        "Ship the {item} to {city} rather than to my usual address.",
        "I am staying in {city} for a while and would like the {item} here.",
        "Could you have the {item} brought to {city}?",
        "My address is out of date. The {item} belongs in {city}.",
        "I now live in {city}. Please update that for the {item}.",
        "I want to receive the {item} in {city}.",
        "The destination of the {item} ought to be {city}.",
        "Since ordering the {item} I have settled in {city}.",
        "My job has taken me to {city}, so the {item} must follow.",
        "Nobody is at home for the {item}, so use my flat in {city}.",
        "Forward the {item} to {city}.",
        "I made a slip at checkout: the {item} is meant for {city}.",
        "Please get the {item} to my parents in {city}, not to me.",
        "From next week you will find me in {city}, which is where the {item} should arrive.",
        "The delivery city for the {item} has changed to {city}.",
        "I left for {city} and cannot collect the {item} at the old address.",
        "Make it {city} for the {item}, please.",
        "The {item} has to be sent on to {city}, where I have just moved.",
    ],
}
STATUS_AFTER = {"damaged": "refunded", "unwanted": "cancelled"}
ITEMS = ["lamp", "kettle", "chair", "clock", "mirror", "toaster", "vase", "radio", "backpack", "keyboard"]
CITIES = ["Leeds", "Lyon", "Porto", "Oslo", "Turin", "Dublin", "Boston", "Denver", "Madrid", "Vienna"]
FRAMES = [
    "Order {order}: {text}",
    "{text} It is order {order}.",
    "Hello, this is about order {order}. {text}",
]


class Shop:
    """Each episode has a shop of its own, and is paid only if it leaves the orders as the ticket needs.

    A change closes the ticket. After a call that fails, the model sees the error and may try again.
    """

    def reset(self, task: sapwood.Task) -> None:
        row = task.columns
        self.closed = False
        self.orders = {row["order"]: {"status": "open", "city": "Bristol"}}
        self.wanted = copy.deepcopy(self.orders)
        self.wanted[row["order"]].update(row["change"])
        self.tools = [self.refund_order, self.cancel_order, self.change_address]

    def refund_order(self, order_id: int) -> sapwood.Step:
        """Refunds an order that arrived damaged.

        Args:
            order_id: The order's number.
        """
        return self._change(order_id, status="refunded")

    def cancel_order(self, order_id: int) -> sapwood.Step:
        """Cancels an order that is not wanted.

        Args:
            order_id: The order's number.
        """
        return self._change(order_id, status="cancelled")

    def change_address(self, order_id: int, city: str) -> sapwood.Step:
        """Sends an order to another city.

        Args:
            order_id: The order's number.
            city: The new city.
        """
        return self._change(order_id, city=city)

    def _change(self, order_id: int, **change: str) -> sapwood.Step:
        if order_id not in self.orders:
            raise ValueError(f"there is no order {order_id}")
        if self.closed:  # or a reply could try every tool, and be paid for the last
            raise ValueError("the ticket is closed")
        self.orders[order_id].update(change)
        self.closed = True
        return sapwood.Step("The ticket is closed.", done=True)

    def outcome(self) -> float:
        return float(self.orders == self.wanted)


def generate(count: int, seed: int, places: tuple[int, ...]) -> Iterator[dict[str, Any]]:
    """Tickets of each kind in turn, in the wordings that have these places among every five."""
    draw = random.Random(seed)
    for number in range(count):
        rounds, at = divmod(number, len(WORDINGS))
        kind = list(WORDINGS)[at]
        wordings = [text for place, text in enumerate(WORDINGS[kind]) if place % 5 in places]
        order, city = draw.randint(100, 999), draw.choice(CITIES)
        text = wordings[rounds % len(wordings)].format(item=draw.choice(ITEMS), city=city)
        yield {
            "prompt": draw.choice(FRAMES).format(order=order, text=text),
            "kind": kind,
            "order": order,
            "change": {"city": city} if kind == "moved" else {"status": STATUS_AFTER[kind]},
        }


def tickets() -> Iterator[dict[str, Any]]:
    return generate(1080, seed=0, places=(0, 1, 2))


def validation() -> Iterator[dict[str, Any]]:
    return generate(54, seed=1, places=(3,))


def held_out() -> Iterator[dict[str, Any]]:
    return generate(108, seed=2, places=(4,))
