import asyncio
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from sapwood.config.recipe import Recipe
from sapwood.episode import Episode, Task, Turn
from sapwood.errors import BadInput
from sapwood.features.search.config import TeacherConfig
from sapwood.rewards.judge import Judge, JudgeConfig, prompt
from sapwood.rewards.judge.client import Client
from sapwood.runs.ledger import Ledger
from sapwood.trainer.env_identity import env_identity

TEMPLATE = "{% for m in messages %}{{ m.role }}\n{{ m.content }}@@end{% endfor %}assistant:"
TASK = Task("train.jsonl line 1", "Name a tree.")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="@@end", chat_template=TEMPLATE)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=257, eos_token_id=256, initializer_range=0.5, **sizes))
    model.generation_config.do_sample = True
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return JudgeConfig(model=str(folder), rubric="Is it a tree?", max_tokens=12), model.eval(), tokenizer


def attempt(text):
    return Episode(TASK, (Turn(TASK.messages, {"role": "assistant", "content": text}),))


def test_a_local_completion_is_the_greedy_one_and_is_metered_exactly(local):
    config, model, tokenizer = local
    ledger, messages = Ledger(), [{"role": "user", "content": "hello"}]
    completion = asyncio.run(Client(config, ledger, "judge").complete(messages))
    ids = tokenizer.encode("user\nhello@@endassistant:")
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert completion.text == tokenizer.decode(ids[-12:]) and completion.cut_off
    assert ledger.account.spent == {"judge_requests": 1, "judge_tokens": len(ids)}


def test_a_local_judge_leaves_the_random_state_alone_and_babble_unscored(local):
    before, ledger = torch.get_rng_state(), Ledger()
    judge = Judge(local[0], ledger)
    babble, too_long = asyncio.run(judge.score([attempt("elm"), attempt("elm " * 1000)]))
    asyncio.run(judge.close())
    assert torch.equal(before, torch.get_rng_state())
    assert babble.value is None and "unreadable verdict" in babble.note
    assert too_long.value == 0 and "context of 2048" in too_long.note
    assert 0 < ledger.account.spent["judge_tokens"] <= judge.worst_cost(TASK, 1)["judge_tokens"]


def test_a_task_that_fills_a_local_judges_context_is_unscored(local):
    verdict = asyncio.run(Judge(local[0], Ledger()).grade(Task("row 1", "tree " * 1000), "elm"))
    assert verdict.value is None and "task and rubric alone" in verdict.note


def test_the_local_tokenizers_own_special_tokens_stay_text(local):
    config, _, tokenizer = local
    quote = prompt.Quoter(Client(config, Ledger(), "judge").backend.reserved_words)
    assert 256 in tokenizer.encode("a@@end") and 256 not in tokenizer.encode(quote("a@@end"))


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(BadInput, match="cannot be loaded"):
        Judge(JudgeConfig(model=str(tmp_path), rubric="?"), Ledger())


def test_other_weights_under_the_same_name_are_another_judge_and_teacher(local, tmp_path):
    config = local[0].model_copy(update={"model": str(shutil.copytree(local[0].model, tmp_path / "judge"))})
    recipe = Recipe.model_construct(teacher=TeacherConfig(model=config.model))
    before = Judge(config, Ledger()).identity, env_identity(recipe)
    type(local[1])(local[1].config).save_pretrained(config.model)
    assert Judge(config, Ledger()).identity != before[0] and env_identity(recipe) != before[1]
