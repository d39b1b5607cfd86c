import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood.errors import BadInput
from sapwood.rewards.math.answers import final_answer, plain_number
from sapwood.rewards.math.pool import WorkerPool
from support.scoring import attempt, make_scorer, scored, scoring, task_with

RIGHT = [
    ("18", "She sells 9.\n9 * 2 = <<9*2=18>>18\n#### 18"),
    ("3 and 4 make 7, so\n#### 1,200", "The total is $1200."),
    (840, r"$\boxed{840}$. Once more: \boxed{840}"),
    (840, r"\boxed{840} \boxed{840}"),
    (4, r"\boxed{004}"),
    ("007", "7"),
    (42, r"\boxed{42}. " + "Note that 7 of the 13 steps were easy. " * 13),
    (42, "The answer is 42. " + "Note that 7 of the 13 steps were easy. " * 13),
    (42, "#### 42\n" + "Note that 7 of the 13 steps were easy. " * 13),
    (42, "<think>maybe 41</think><answer>42</answer> in 3 steps"),
    (42, "**Final Answer:** **42** apples (6 * 7)"),
    (42, "**Answer**: 42 (6 * 7)"),
    (42, "#### Step 1\nTake 6.\n#### 2. Multiply by 7\nThat gives 42."),
    (42, "The answer is:\n\\[\n42\n\\]\nfor all 3."),
    (42, "The answer is 6 * 7 = 42"),
    (42, r"First \boxed{41}, but that is wrong: \boxed{42}"),
    (42, r"Put it in \boxed{}. We get x = 42"),
    (42, "It costs $5 a day and $37 once, so $42."),
    (42, "He has **42** left."),
    (42, "The area is 42 cm^2."),
    (42, "答案是42。"),
    (42, r"\boxed{\text{42 apples}}"),
    (-3, "It is \u22123 degrees"),
    (-3, "The balance is -$3."),
    (18, "To find the answer:\n1. Add 9 and 9.\n2. So we get 18."),
    (18, "The answer is not obvious. Take 3 times 6. So 18."),
    (18, "The answer is found by doubling 9, which gives 18. That took 2 steps."),
    (18, "#### Pay for 3 days\nWe get \\(18\\) for \\(x\\)"),
    (18, '{"answer": 18}'),
    (18, "The answer is 18 😀"),
    (18, r"\boxed{18\text{ cm}^2}"),
    (18, r"\boxed 18 in 2 steps"),
    ("\uff11\uff12", "12"),
    ("1\xa0203", "1203"),
    ("1.234,5", "1234.5"),
    ("4,5", "4.5"),
    ("4,5", r"\boxed{5, 4}"),
    (float("inf"), r"\boxed{\infty}"),
    (0, "0"),
    (1234567.5, r"\boxed{\$1{,}234{,}567.50}"),
    (2500000, "The answer is 2.5 million dollars"),
    ("0.25", "25%"),
    ("25", r"\boxed{25\%}"),
    (90, r"\boxed{90^\circ}"),
    ("1/2", r"\boxed{0.5}"),
    (1e-7, r"\boxed{10^{-7}}"),
    (1 / 3, r"\boxed{\frac13}"),
    (1.5, "The answer is 1 1/2"),
    (["3", "5"], "5"),
    ("2^{10}", "2**10"),
    ("4/2", "4/2"),
    (42, r"\boxed{\frac{84}{2}}"),
    (1024, r"\boxed{2^{10}}"),
    (7, r"\boxed{\sqrt{49}}"),
    (3000, r"\boxed{3 \times 10^{3}}"),
    (-0.5, r"\boxed{-\frac{2}{4}}"),
    (2**-0.5, r"\boxed{\frac{\sqrt{2}}{2}}"),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"),
    (r"2\sqrt{3}", "The answer is sqrt(12)."),
    (r"2\pi", "The answer is 2π"),
    (r"$x^2+2x+1$", r"So we get $(x+1)^2$."),
    ("x^2+1", "1 + x^2"),
    (r"0.5x", r"\boxed{\frac{x}{2}}"),
    (r"(1, 2]", r"\boxed{\left(1,2\right]}"),
    (r"(0.5, 2)", r"The answer is (1/2, 2)."),
    ("1, 2", r"\boxed{2} and \boxed{1}"),
    ("x = 3", r"\boxed{3}"),
    ("y = 2x + 1", r"\boxed{y = 1 + 2x}"),
    (r"\infty", r"\boxed{\infty}"),
    ("3+4i", r"\boxed{4i+3}"),
    ("B", "The answer is (B)."),
    (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1/2\\2\end{pmatrix}}"),
    (r"We find that it is $\boxed{\frac{3}{4}}$.", "0.75"),
]
WRONG = [
    (42, ""),
    (42, "I do not know."),
    (42, "<think>it is 42"),
    (42, "<think>it is 42</think>No idea."),
    (42, r"It could be 42, but \boxed{41}"),
    (42, r"\boxed{41} or \boxed{42}"),
    (42, r"\boxed{41 or 42}"),
    (42, r"\boxed{x=41, x=42}"),
    (42, "40, 41, 42"),
    (42, "The answer is 42x"),
    (42, "The answer is 42 million"),
    (42, "-42"),
    (42, "4.2"),
    (42, "<python>print(6 * 7)"),
    (42, "I found that 40 + 2 equals."),
    (42, "The answer is 50 - 8"),
    (42, r"\boxed{6 \times 7}"),
    (42, "84/2"),
    (49, "The answer is 7**2"),
    (49, "The answer is 7^2"),
    (2, "1/2"),
    (2, r"\sqrt{2}"),
    (2, r"2\pi"),
    (12, "1,2"),
    (1, "1/0"),
    ("1/3", "0.333333"),
    (r"\pi", "3.14159265"),
    (r"(\frac13, 1)", r"\boxed{(0.3333333, 1)}"),
    ("0.0000001", "0.0000002"),
    (r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}"),
    (0, r"\boxed{10^{-200}}"),
    (10**20, str(10**20 + 1)),
    ("10^{70}", r"\boxed{10^{70}+1}"),
    ("(1, 2)", r"\boxed{(2, 1)}"),
    ("x^2", r"\boxed{x^3}"),
    (5, "9" * 5000),
    (5, r"\boxed{" * 3000),
]


@pytest.fixture(scope="module")
def grade():
    with scoring({"math": {"timeout": 60}}) as score:
        yield lambda answer, reply: score([attempt(reply, task_with(answer))])[0][0]


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [(*case, 1) for case in RIGHT] + [(*case, 0) for case in WRONG],
    ids=lambda v: f"{v!s:.30}",
)
def test_replies_as_models_write_them(grade, answer, reply, reward):
    episode = grade(answer, reply)
    assert episode.reward == reward, episode.notes


@pytest.mark.parametrize(
    "form", ["{}", r"\boxed{{{}}}", r"\boxed{{\text{{{}}}}}", r"\boxed{{\text{{{}}} \in [1, 2]}}"]
)
def test_an_answer_is_never_run_as_code(grade, tmp_path, form):
    marker = tmp_path / "marker"
    assert grade(r"\sqrt{2}", form.format(f"open('{marker}', 'w')")).reward == 0
    assert not marker.exists()
    assert grade(r"\sqrt{2}", r"\boxed{2^{1/2}}").reward == 1


@pytest.mark.parametrize(
    "answer", [None, "", " ", [], float("nan"), "N/A", "?", "see the appendix for it", "####"]
)
def test_a_reference_without_an_answer_is_refused_and_never_correct(grade, answer):
    with pytest.raises(BadInput, match=r"tasks\.jsonl line 1: the reward `math`"):
        make_scorer({"math": 1}).check_tasks([task_with(answer)])
    assert scored({"math": 1}, str(answer), task=task_with(answer))[0].reward is None


def test_broken_latex_is_refused_before_training_and_never_correct(grade):
    scorer, broken = make_scorer({"math": {"workers": 1}}), r"\frac{1}{"
    with pytest.raises(BadInput, match=r"line 1: .* cannot read"):
        asyncio.run(scorer.prepare([task_with(r"\sqrt{2}"), task_with(broken)]))
    asyncio.run(scorer.close())
    assert grade(broken, broken).reward is None


def test_plain_numbers_start_no_process():
    scorer, before = make_scorer({"math": 1}), psutil.Process().children()
    asyncio.run(scorer.prepare([task_with(f"work\n#### {n:,}") for n in range(990, 1010)]))
    assert asyncio.run(scorer.score([attempt("It is 4.")]))[0].reward == 1
    assert set(psutil.Process().children()) <= set(before)


def test_one_scorer_serves_the_event_loops_of_any_thread():
    scorer = make_scorer({"math": {"timeout": 1}})

    def reward(reply):
        return asyncio.run(scorer.score([attempt(reply, task_with(r"\sqrt{16}"))]))[0]

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(reward, r"\boxed{2^2}").result().reward == reward(r"\boxed{2^2}").reward == 1
    hung = reward(r"\boxed{9^{9^{9^{9^{9}}}}}")
    (slow_reference,) = asyncio.run(scorer.score([attempt(r"\pi", task_with("9^{9^{9^{9^{9}}}}"))]))
    asyncio.run(scorer.close())
    assert hung.reward == 0 and "within 1 s" in hung.notes["math"]
    assert slow_reference.reward is None


def test_a_busy_worker_ends_when_its_parent_is_killed():
    script = r"""
import asyncio
from sapwood.episode import *
from sapwood.rewards.math.reward import *
reward = Math(MathConfig(timeout=100))
for reply in "2^2", "9^{9^{9^{9^{9}}}}":
    episode = Episode(Task("", "", "4^1"), (Turn([], {"content": reply}),))
    print(asyncio.run(reward.score([episode]))[0].value, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "1.0\n"
            (worker,) = psutil.Process(parent.pid).children()
            time.sleep(0.3)
        finally:
            parent.kill()
    deadline = time.monotonic() + 5
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)
        worker.kill()


SLEEPER = (
    "import sys, time\nprint(flush=True)\nfor n in sys.stdin: time.sleep(float(n)); print(1, flush=True)"
)


async def ask_all(workers, jobs):
    return await asyncio.gather(*map(workers.ask, jobs), return_exceptions=True)


def test_time_in_the_queue_does_not_count():
    workers = WorkerPool([sys.executable, "-c", SLEEPER], size=1, timeout=0.5)
    assert asyncio.run(ask_all(workers, [0.02] * 50)) == [1] * 50
    workers.close()


def test_workers_that_hang_are_replaced():
    workers = WorkerPool([sys.executable, "-c", SLEEPER], size=2, timeout=0.5)
    *hung, good = asyncio.run(ask_all(workers, [1000, 1000, 1000, 0]))
    assert [type(result) for result in hung] == [TimeoutError] * 3 and good == 1
    assert asyncio.run(ask_all(workers, [0.1] * 4)) == [1] * 4
    processes = list(workers.processes)
    assert [process.poll() for process in processes] == [None, None]
    workers.close()
    assert None not in [process.poll() for process in processes]


@settings(derandomize=True, deadline=None)
@given(
    st.integers(-(10**25), 10**25),
    st.integers(0, 99),
    st.sampled_from(["{}", "So {}.", "#### {}", "answer: {} kg"]),
)
def test_numbers_are_read_exactly(whole, cents, form):
    wanted = (abs(whole) + Fraction(cents, 100)) * (-1 if whole < 0 else 1)
    assert plain_number(final_answer(form.format(f"{whole:,}.{cents:02}"))) == (wanted, False)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([*"${}\\\n 1.,/%-e#", "\\boxed{", "####", "answer is ", "<answer>", "</answer>"])
    )
)
def test_no_jumble_gives_a_number_that_it_does_not_hold_or_hides_a_later_answer(pieces):
    jumble = "".join(pieces)
    answer = final_answer(jumble) or ""
    assert answer.count("1") <= jumble.count("1")
    if number := plain_number(answer):
        value, is_percentage = number
        assert "1" in answer and value != 0 and is_percentage == ("%" in answer)
    assert final_answer(f"{jumble}<answer>7</answer>") == "7"
