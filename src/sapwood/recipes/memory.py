"""Made-up conversations about where things were left, and a small new model, for the recipe `memory`."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

_THINGS = "key wallet phone passport ticket camera umbrella ring letter charger"
_PLACES = """attic barn basement basket bathroom bedroom boat box bucket cabin cabinet car cellar chest church
closet coat crate cupboard desk drawer freezer fridge garage garden greenhouse gym hallway hotel jacket jar
kitchen library locker loft lounge mailbox nursery office oven pantry park porch safe school shed shop sink
stable studio study suitcase taxi tent toolbox tower truck van wardrobe workshop"""
THINGS, PLACES = _THINGS.split(), _PLACES.split()
FACTS = ("I left the {} in the {}.", "The {} is in the {}.", "We put the {} in the {}.")
CORRECTIONS = ("No, the {} is in the {}.", "I moved the {} to the {}.")
ASIDES = ("The {} is not in the {}.", "I never left the {} in the {}.")
QUESTIONS = ("Where is the {}?", "Where can I find the {}?")
_QUESTIONS_EACH = 4
_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}<end>{% endfor %}"  # the roles alternate, unnamed
)


class _Talk:
    def __init__(self, draw: random.Random) -> None:
        self.draw = draw
        self.places: dict[str, str] = {}
        self.interactions: list[dict[str, Any]] = []

    def tell(self, thing: str) -> None:
        wording = self.draw.choice(CORRECTIONS if thing in self.places else FACTS)
        self.places[thing] = self.draw.choice([one for one in PLACES if one != self.places.get(thing)])
        self.interactions.append({"query": wording.format(thing, self.places[thing])})

    def mislead(self) -> None:
        thing = self.draw.choice([*self.places])
        place = self.draw.choice([one for one in PLACES if one != self.places[thing]])
        self.interactions.append({"query": self.draw.choice(ASIDES).format(thing, place)})

    def ask(self, thing: str) -> None:
        question = self.draw.choice(QUESTIONS).format(thing)
        self.interactions.append({"query": question, "answer": f"the {self.places[thing]}"})

    def record(self) -> dict[str, Any]:
        return {**self.interactions[0], "interactions": self.interactions[1:]}


def quizzes(fewest: int, most: int, asides: float, count: int, seed: str) -> Iterator[dict[str, Any]]:
    """Facts, of which some correct an earlier one and some are followed by an aside. Then questions."""
    draw = random.Random(f"{seed} {fewest} {most}")
    for _ in range(count):
        talk = _Talk(draw)
        for _ in range(draw.randint(fewest, most)):
            talk.tell(draw.choice([*talk.places] if talk.places and draw.random() < 0.2 else THINGS))
            if draw.random() < asides:
                talk.mislead()
        for thing in draw.sample([*talk.places], min(_QUESTIONS_EACH, len(talk.places))):
            talk.ask(thing)
        yield talk.record()


def recalls(between: int, count: int, seed: str) -> Iterator[dict[str, Any]]:
    """A fact, exactly so many on other things, and a question on it. A third correct an earlier one."""
    draw = random.Random(f"{seed} {between}")
    for _ in range(count):
        talk, (target, *others) = _Talk(draw), draw.sample(THINGS, len(THINGS))
        before = [target] * (draw.random() < 1 / 3) + draw.choices(others, k=draw.randint(0, 2))
        for thing in [*before, target, *draw.choices(others, k=between)]:
            talk.tell(thing)
        talk.ask(target)
        yield talk.record()


short = partial(quizzes, 1, 4, 0, 8_000, "train")
medium = partial(quizzes, 4, 7, 0, 1_000, "train")
long = partial(quizzes, 8, 12, 0.3, 2_000, "train")
held_out_short = partial(quizzes, 3, 4, 0, 200, "held out")
held_out_medium = partial(quizzes, 4, 7, 0, 200, "held out")
held_out_long = partial(quizzes, 8, 12, 0.3, 200, "held out")
after_2 = partial(recalls, 2, 250, "held out")
after_8 = partial(recalls, 8, 250, "held out")


def new_model() -> tuple[Any, Any]:
    """Each word of these conversations is one token, and any other text is spelt in bytes."""
    import transformers

    from sapwood.recipes.words import word_tokenizer

    sentences = [one.format("key", "attic") for one in (*FACTS, *CORRECTIONS, *ASIDES, *QUESTIONS)]
    texts = [*sentences, " ".join(["the", *THINGS, *PLACES])]
    tokenizer = word_tokenizer(texts, eos_token="<end>", chat_template=_TEMPLATE)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        initializer_range=0.1,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config), tokenizer
