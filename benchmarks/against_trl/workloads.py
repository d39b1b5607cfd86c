"""The prompts and models of the comparison."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

TASKS_PER_STEP, ATTEMPTS = 2, 8


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    # For models with random weights, the usual size of a real prompt: its shared part, and the rest.
    shared_tokens: int
    own_tokens: int
    tasks: int = TASKS_PER_STEP
    trl_rows: int | None = None  # The most rows that TRL can update at once. It accumulates over the rest.


WORKLOADS = {
    "tool": Workload(new_tokens=16, shared_tokens=55, own_tokens=26),
    "passage": Workload(new_tokens=16, shared_tokens=24, own_tokens=129),
    "reasoning": Workload(new_tokens=96, shared_tokens=24, own_tokens=42),
    "document": Workload(new_tokens=32, shared_tokens=24, own_tokens=2976, tasks=1, trl_rows=2),
    "hybrid": Workload(new_tokens=16, shared_tokens=24, own_tokens=129),  # Always on random weights.
}

# Llama-like shapes: width, MLP width, layers, heads, key heads, vocabulary.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135M": (576, 1536, 30, 9, 3, 49152),
    "0.5B": (896, 4864, 24, 14, 2, 151936),
    "1.5B": (1536, 8960, 28, 12, 2, 151936),
    "3B": (2048, 11008, 36, 16, 2, 151936),
}


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _documents(data: Path, model: str, count: int) -> list[str]:
    """Returns runs of XQuAD's passages that are cut to the length of the workload `document`."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer.encode(
        "\n\n".join(row["text"] for row in _lines(data / "xquad/corpus.jsonl")), verbose=False
    )
    length = WORKLOADS["document"].own_tokens - 10
    starts = range(0, len(ids) - length, (len(ids) - length) // count)
    return [f"{tokenizer.decode(ids[start : start + length])}\n\nSum this up." for start in starts]


def real_prompts(name: str, data: Path, model: str, count: int) -> list[list[dict]]:
    opening = []
    if name == "tool":
        from sapwood.recipes.quickstart import problems

        opening = [
            {"role": "system", "content": "Write one calculator call that solves the problem."},
            {"role": "user", "content": "Kim has 9 pens and loses 4. How many pens does Kim have?"},
            {"role": "assistant", "content": "calc(9 - 4)"},
        ]
        texts = [row["question"] for row in problems()]
    elif name == "document":
        texts = _documents(data, model, count)
    elif name == "passage":
        passages = {row["id"]: row["text"] for row in _lines(data / "xquad/corpus.jsonl")}
        # One question for each passage, so that the tasks of a step share none.
        questions = {row["gold_ids"][0]: row["question"] for row in _lines(data / "xquad/questions.jsonl")}
        texts = [f"{passages[key]}\n\nQuestion: {question}" for key, question in questions.items()]
    else:
        texts = [row["question"] for row in _lines(data / "gsm8k/train.jsonl")]
    return [[*opening, {"role": "user", "content": text}] for text in random.Random(0).sample(texts, count)]


def random_prompts(name: str, count: int) -> list[list[dict]]:
    draw, workload = random.Random(0), WORKLOADS[name]

    def words(length: int) -> str:
        return " ".join(f"w{draw.randrange(1, 500)}" for _ in range(length))

    shared = words(workload.shared_tokens)
    # Real passages differ in length, which matters most for a model with recurrent layers.
    spread = workload.own_tokens // 3 if name == "hybrid" else 0
    lengths = [workload.own_tokens + draw.randint(-spread, spread) for _ in range(count)]
    return [[{"role": "user", "content": f"{shared} {words(length)}"}] for length in lengths]


def save_random_model(shape: str, folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    width, mlp_width, layers, heads, key_heads, vocabulary = SHAPES[shape]
    core = Tokenizer(models.WordLevel({"<end>": 0} | {f"w{i}": i for i in range(1, vocabulary)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
