"""Made-up graphs about people, and a small new masked model, for the recipe `diffusion`.

As in real data of this kind, the writer of a reference knew more than the graph holds, and often says it.
"""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

_PEOPLE = """Ada Aziz Bea Boris Carla Chen Dara Diego Elif Emil Farah Femi Greta Hana Hugo Ines Ivan Jonas
Kofi Lena Luca Maya Mei Nils Noor Olga Omar Priya Quinn Rosa Sami Tara Uma Vera Wim Yara Yuki Zane Zoe Theo"""
_CITIES = """Accra Bern Cairo Delhi Dublin Hanoi Kyoto Lagos Lima Lisbon Lyon Milan Nairobi Oslo Perth Porto
Prague Quito Riga Seoul Sofia Turin Vienna Warsaw"""
_JOBS = "baker banker chemist dentist farmer judge lawyer nurse painter pilot plumber sailor tailor welder"
_INSTRUMENTS = "banjo cello clarinet flute guitar harp horn oboe organ piano trumpet tuba violin zither"
PEOPLE = _PEOPLE.split()
# Each relation has its values, and the ways to say it.
RELATIONS = {
    "born in": (_CITIES.split(), ("{} was born in {}.",)),
    "lives in": (_CITIES.split(), ("{} now lives in {}.", "{} lives in {} today.")),
    "works as": (_JOBS.split(), ("{} works as a {}.",)),
    "plays": (_INSTRUMENTS.split(), ("{} often plays the {}.", "{} plays the {} well.")),
    "studied under": (PEOPLE, ("{} once studied under {}.", "{} first studied under {}.")),
    "retired in": ([str(year) for year in range(2001, 2021)], ("{} finally retired in {}.",)),
}
_SAYS_MORE = 0.5


def graphs(count: int, seed: str) -> Iterator[dict[str, Any]]:
    draw = random.Random(seed)
    for _ in range(count):
        person = draw.choice(PEOPLE)
        facts: list[list[str]] = []
        for relation in draw.sample([*RELATIONS], draw.randint(3, 4)):
            taken = [person, *(value for _, _, value in facts)]
            facts.append(
                [person, relation, draw.choice([one for one in RELATIONS[relation][0] if one not in taken])]
            )
        said = facts if draw.random() < _SAYS_MORE else facts[:-1]
        sentences = [draw.choice(RELATIONS[relation][1]).format(person, value) for _, relation, value in said]
        yield {"triples": facts[:-1], "reference": " ".join(sentences)}


held_out = partial(graphs, 200, "held out")


def train() -> Iterator[dict[str, Any]]:
    unseen = {frozenset(map(tuple, row["triples"])) for row in held_out()}
    return (row for row in graphs(20_000, "train") if frozenset(map(tuple, row["triples"])) not in unseen)


def new_model() -> tuple[Any, Any]:
    """Each word of these texts is one token, and any other text is spelt in bytes."""
    import transformers

    from sapwood.recipes.words import word_tokenizer

    texts = [" ".join([*values, *wordings]).replace("{}", "a") for values, wordings in RELATIONS.values()]
    tokenizer = word_tokenizer([*texts, "| ;"], prefix_space=True, eos_token="<end>", mask_token="<mask>")
    config = transformers.AutoConfig.for_model(
        "modernbert",
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        global_attn_every_n_layers=1,
        max_position_embeddings=128,
        initializer_range=0.1,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "cls_token_id", "sep_token_id")),
        eos_token_id=0,
    )
    return transformers.AutoModelForMaskedLM.from_config(config), tokenizer
