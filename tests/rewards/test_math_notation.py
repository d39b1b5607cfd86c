"""Answers that are not plain numbers. The labels are model-labelled, from what each notation means."""

import pytest

from sapwood.episode import Task
from support.scoring import attempt, scoring, task_with

# A reference, then other ways to write it, then answers that look like it and are wrong.
BOXED = [
    # Letter case
    ("a-A", ["-A + a"], ["A-a", "0"]),
    (r"\frac{V}{v}", ["V/v"], [r"\frac{v}{V}", "1"]),
    (r"\pi R^2", [r"R^2\pi", "πR²"], [r"\pi r^2"]),
    ("N", ["N", r"\text{N}"], ["n"]),
    ("E", ["E", "(E)"], ["e"]),
    ("R_1", ["R_{1}"], ["r_1", "R_2"]),
    (r"\Omega", [r"\Omega"], [r"\omega"]),
    (r"2\Delta", [r"\Delta \cdot 2"], [r"2\delta"]),
    ("F(x)+1", ["1+F(x)"], ["f(x)+1"]),
    ("(M, m)", [r"\left(M,m\right)"], ["(m, M)"]),
    ("y = Kx", ["y = xK"], ["y = kx"]),
    ("x'+1", ["1+x'"], ["x+1", "x''+1"]),
    (r"\Gamma + 1", [r"1 + \Gamma"], [r"\gamma + 1"]),
    ("2^T", ["2^{T}"], ["2", "2^t"]),
    # Words and products
    ("d = west", ["d = West"], ["d = stew"]),
    ("PV = nRT", ["nRT = VP"], ["PV = nrT"]),
    (r"n \text{ for odd } n", [], [r"n \text{ for even } n"]),
    ("listen", [r"\text{listen}", "Listen"], ["silent", r"\text{silent}"]),
    (r"\text{Amy}", ["Amy", r"\textbf{amy}"], ["May", r"\text{May}"]),
    (r"\text{east}", ["East", r"\text{East}", r"\mathrm{east}"], ["teas", r"\text{west}"]),
    ("no", ["No", r"\text{NO}"], ["on"]),
    ("act", ["act"], ["cat"]),
    ("DBCA", [r"\text{DBCA}", "D B C A"], ["ABCD"]),
    ("XIV", ["XIV"], ["XVI"]),
    ("IV", [r"\text{IV}"], ["VI"]),
    ("north, east", [r"\text{east}, \text{north}", r"\text{north and east}"], ["thorn, seat"]),
    (r"\text{no solution}", [r"\text{No solution}", "no solution"], [r"\text{one solution}"]),
    (r"\text{(C)}", ["C", "(c)", r"\textbf{(C)}", r"\text{C}"], ["D", r"\text{(B)}"]),
    (r"\text{A, C}", ["C, A", r"\text{A and C}"], ["A", "A, B"]),
    (r"\angle PQR", [r"\angle RQP"], [r"\angle QPR"]),
    ("xy", ["yx", r"x \cdot y"], ["XY", "x"]),
    ("abc", ["cba", r"c \times ab"], ["ab"]),
    ("mgh", ["ghm"], ["Mgh"]),
    ("nRT", ["RTn"], ["nrt"]),
    ("ab+cd", ["dc + ba"], ["ac+bd"]),
    # Variables that are spelt like units
    ("3t", [r"t \cdot 3", "3 t"], ["3", "3s"]),
    ("2m", ["2 m", "m+m"], ["2", "2g"]),
    ("4ab", ["4ba", "4 ab"], ["4bc", "4"]),
    (r"\frac{1}{2} bh", [r"\frac{hb}{2}"], [r"\frac12"]),
    (r"2\pi r h", [r"2 h r \pi"], [r"2\pi r"]),
    ("x^2 + c", ["c + x^2"], ["x^2 + d", "x^2"]),
    ("3 g - 2 m", ["-2m + 3g"], ["1"]),
    ("2rd", ["2dr"], ["2"]),
    ("2mg", ["2gm"], ["2"]),
    ("3+2i", [r"3+2\mathrm{i}", "2i + 3"], ["5"]),
    # Bases
    ("52_8", ["52_{8}", "52", "(52)_8", "52₈", r"52_{\text{eight}}", r"52 \text{ (base 8)}"], ["52_6", "42"]),
    ("2A_{16}", [r"\text{2A}_{16}", "2a_{16}", "2A"], ["2A_{12}", "A2_{16}"]),
    ("101", ["101_{10}"], ["101_2"]),
    ("11_2, 12_3", ["12_{3}, 11_{2}"], ["11_3, 12_3"]),
    ("a_1", ["a_{1}"], ["a_2", "A_1"]),
    # Times and ratios
    (
        r"4:30 \text{ p.m.}",
        [r"\text{4:30 p.m.}", "4:30 PM", "4:30pm", "16:30", "4:30", r"04\!:\!30\ \text{pm}"],
        [r"4:30 \text{ a.m.}", "4:30 AM", r"2:15 \text{ p.m.}", r"\frac{2}{15}"],
    ),
    ("7 pm", [r"7:00 \text{ p.m.}", "19:00", "7"], ["7 am", r"7 \text{ A.M.}"]),
    ("12:05 a.m.", ["0:05"], ["12:05 p.m."]),
    ("10:20", ["10:20"], ["5:10", "22:20"]),
    ("2:3", ["2 : 3", r"\frac{2}{3}"], ["3:2"]),
    ("1:2:5", ["1 : 2 : 5"], ["1:5:2", "1:10"]),
    # Units and other words after a number
    (r"5 \text{ cm}", ["5", "5cm", r"5\,\mathrm{cm}", "5 centimetres"], [r"5 \text{ m}", "5 kg", "5 cm^2"]),
    ("8 m", ["8m", r"8 \text{ meters}"], ["8 km", "8 s"]),
    (
        r"12 \text{ ft}^2",
        [r"12 \text{ square feet}", "12 sq. ft.", r"12 \text{ square units}", "12 ft²"],
        [r"12 \text{ ft}^3", "12 feet"],
    ),
    ("60 mph", [r"60 \text{ miles per hour}", r"60\,\mathrm{mi/h}"], [r"60 \text{ km/h}"]),
    (r"3\sqrt{2} \text{ inches}", [r"\sqrt{18}", r"3\sqrt2 \text{ in}"], [r"3\sqrt{2} \text{ feet}"]),
    (r"3 \text{ km east}", [r"3 \text{ km}"], [r"3 \text{ km west}"]),
    (r"20\% \text{ increase}", [r"20\%", "20 percent increase"], [r"20\% \text{ decrease}"]),
    (r"\$40", ["40 dollars", "40", r"\$40 \text{ per day}"], ["40 cents", "€40"]),
    (r"30^\circ \text{C}", ["30°C", r"30 \text{ degrees Celsius}", "30"], [r"30^\circ F"]),
    (r"45^\circ", [r"45^{\circ}", "45 degrees"], [r"45 \text{ radians}"]),
    (r"44 \text{ BC}", ["44 BCE"], ["44 AD"]),
    (r"N 30^\circ E", [], [r"N 30^\circ W", r"S 30^\circ E"]),
    ("2 red balls", ["2 balls"], ["2 blue balls"]),
    ("16 GB", ["16", "16 gigabytes"], ["16 MB"]),
    (r"30\%", [r"30\% \text{ per year}"], [r"30^\circ", r"\$30", "30 cm"]),
    ("15", ["15 TVs", r"15 \text{ girls' hats}"], [r"15 \text{ is wrong}", "15 xy"]),
    ("6 apples", ["6 red apples", "6"], ["6 oranges"]),
    (
        r"2 \text{ hours } 30 \text{ minutes}",
        [r"2\text{ h } 30\text{ min}", "2 hours 30 minutes"],
        ["2", r"2 \text{ hours } 45 \text{ minutes}", r"3 \text{ hours } 20 \text{ minutes}"],
    ),
    (
        "9",
        [r"9 \text{ people}", r"9\text{th}", r"9^{\text{th}}", "9 kg", r"9 \text{ (apples)}", r"\mathbf{9}"],
        [r"9 \text{ or more}", r"9 \text{ or } 10 \text{ cm}", "9 dozen", "9 squared", "9t", r"x \not= 9"],
    ),
    (r"\frac{3}{2}", [r"\frac{3}{2} \text{ cups}", "1.5 hours"], [r"\frac{3}{2} \text{ million}"]),
    ("2000000", [r"2 \text{ million dollars}"], ["2 dollars"]),
    ("1, 2, 3", [r"1, 2, \text{ and } 3", r"3\text{ cm}, 2\text{ cm}, 1\text{ cm}"], [r"1, 2, 3, \ldots"]),
]
# In the style of MATH: a reference, and other spellings of the same value.
SPELLINGS = [
    (r"\dfrac{7}{12}", r"\frac7{12}", "7/12", r"\tfrac{7}{12}"),
    (r"-\frac{3}{8}", r"\frac{-3}{8}", "-0.375", "-.375"),
    (r"1\frac{4}{5}", r"\frac95", "1.8", r"1 \frac{4}{5}"),
    (r"10,\!080", "10080", "10{,}080", r"10\,080"),
    (r"\$18.90", "18.9", r"\$18.9"),
    (r"12.5\%", "12.5", r"12.5 \%", "0.125", r"12.5 \text{ percent}"),
    (r"3\sqrt{13}", r"\sqrt{117}", r"3 \sqrt {13}", "3√13"),
    (r"\frac{\sqrt3}{3}", r"\frac{1}{\sqrt{3}}", "sqrt(3)/3"),
    (r"\sqrt[3]{4}", "2^{2/3}", r"4^{\frac13}"),
    (r"18+2\pi", r"2\pi + 18", r"2(\pi+9)", r"(18 + 2\pi) \text{ cm}"),
    (r"\frac{\pi}{6}", r"\pi/6", r"\frac16\pi", r"\frac{\pi}{6} \text{ radians}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", r"\left(3,\ \dfrac{\pi}{2}\right)"),
    ("(1,-16,-4)", "(1, -16, -4)", r"\left( 1, -16, -4 \right)"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(3,\infty)\cup(-\infty,2)", r"(-\infty,2) \cup (3,+\infty)"),
    (r"x \in [-2,7]", "[-2, 7]", r"x\in\left[-2,7\right]"),
    (r"-2 \le x < 5", r"-2 \leq x < 5", "[-2, 5)"),
    (r"\{1, 2, 5\}", r"\{5,2,1\}", "1, 2, 5"),
    ("-2, 1", r"1 \text{ and } -2", r"x = 1 \text{ or } x = -2", "1,-2"),
    (r"1 \pm \sqrt{19}", r"1+\sqrt{19}, 1-\sqrt{19}"),
    ("6 - 5i", "-5i+6", "6-5 i"),
    ("x^3+3x-6", "3x + x^3 - 6", "x^{3} + 3 x - 6", "f(x) = x^3+3x-6"),
    ("(a+5)(b+2)", "(b+2)(a+5)", "ab+2a+5b+10"),
    ("6r^2-4r-24", "2(3r^2-2r-12)"),
    (r"\frac{11+9a}{20}", r"\frac{9a+11}{20}", r"0.45a + 0.55"),
    ("p - q", "-q+p"),
    ("5x - 7y + 11z + 4 = 0", "5x-7y+11z=-4"),
    ("y = -2x + 3", "y=3-2x", "-2x+3"),
    (r"\cot x", r"\frac{\cos x}{\sin x}", r"\cot(x)"),
    (r"2\sec x", r"\frac{2}{\cos x}", "2 sec x"),
    (r"\log_2 3", r"\frac{\ln 3}{\ln 2}", r"\log_{2}(3)"),
    ("e^2", r"\mathrm{e}^2", "e^{2}", r"\exp(2)"),
    ("2^{n-1}", r"\frac{2^n}{2}"),
    (r"\binom{n}{2}", r"\dbinom{n}{2}"),
    (r"4.5 \times 10^{-3}", "0.0045", r"4.5\cdot10^{-3}"),
    (r"864 \mbox{ inches}^2", "864", r"864 \text{ square inches}", r"864\text{ in}^2"),
    (r"\frac{270}7\text{ degrees}", r"\frac{270}{7}", r"\frac{270}{7}^\circ"),
    (r"36^\circ, 72^\circ", "72, 36", r"72^{\circ}, 36^{\circ}"),
    (r"9.8 \text{ m/s}^2", r"9.8\,\mathrm{m\,s^{-2}}", r"9.8 \mathrm{~m} / \mathrm{s}^{2}", "9.8"),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", r"\begin{bmatrix} -\frac13 \\ 2 \end{bmatrix}"),
    (r"\begin{pmatrix} 1 & a \\ 0 & 1 \end{pmatrix}", r"\begin{pmatrix}1&a\\0&1\end{pmatrix}"),
    (r"\text{even}", "even", r"\text{Even}"),
    (r"\text{Monday}", "Monday", r"\textbf{Monday}"),
    (r"\infty", r"+\infty", r"\text{infinity}"),
    (r"\theta", "θ"),
    (r"\overline{AB}", r"\overline{AB}"),
    ("AB + CD", "CD + AB"),
]
IN_PROSE = [
    ("5 cm", "The answer is 5 centimeters.", 1),
    ("5 cm", "The answer is 5 meters.", 0),
    ("5 cm", r"It is $\boxed{5}$ km long.", 0),
    ("5 cm", r"It is $\boxed{5}$ in total.", 1),
    ("5 cm", "The answer is 5. Meters would be too long.", 1),
    ("4:30 p.m.", "The answer is 4:30 p.m.", 1),
    ("4:30 p.m.", "The answer is 4:30 a.m.", 0),
    ("4:30 p.m.", "So she arrives at 4:30 AM.", 0),
    ("Add them.\n#### 4:30 PM", r"\boxed{4:30} am", 0),
    ("500", "She needs 500g of flour.", 1),
    ("500", r"\boxed{500g}", 0),
    ("7200", "That makes $7200/year.", 1),
    ("27", "So it is a 27-liter mixture.", 1),
    ("52_8", "The answer is 52_6.", 0),
    ("east", "The answer is East.", 1),
    ("east", "The answer is seat.", 0),
    ("B", "The answer is (b).", 1),
    ("<think>\\boxed{3}</think>\\boxed{4}", "4", 1),
]
CASES = [
    *((reference, rf"\boxed{{{one}}}", 1) for reference, right, _ in BOXED for one in [reference, *right]),
    *((reference, rf"\boxed{{{one}}}", 0) for reference, _, wrong in BOXED for one in wrong),
    *((same[0], rf"\boxed{{{one}}}", 1) for same in SPELLINGS for one in same),
    *IN_PROSE,
]


@pytest.fixture(scope="module")
def grade():
    with scoring({"math": {"timeout": 60, "workers": 1}}) as score:
        yield lambda task, reply: score([attempt(reply, task)])[0][0]


@pytest.mark.parametrize(("reference", "reply", "reward"), CASES)
def test_notation(grade, reference, reply, reward):
    episode = grade(task_with(reference), reply)
    assert episode.reward == reward, episode.notes


def test_a_letter_is_a_unit_if_the_question_speaks_of_it(grade):
    task = Task("row 1", "How many grams of flour are left?", "500")
    assert [grade(task, rf"\boxed{{{one}}}").reward for one in ("500g", "500m")] == [1, 0]


def test_an_answer_may_add_the_base_that_the_question_names(grade):
    task = Task("row 1", "Write 42 in base eight.", "52")
    assert [grade(task, rf"\boxed{{{one}}}").reward for one in ("52_8", "52_7")] == [1, 0]


@pytest.mark.parametrize(
    "answer", ["1e999/7%", r"\text{}", "\ue000", "° " * 400, "9_" + "9" * 900, "²:30 pm"]
)
def test_a_strange_answer_is_wrong_and_not_unscored(grade, answer):
    for reference in (r"\sqrt{2}", "4:30 pm", "east"):
        assert grade(task_with(reference), rf"\boxed{{{answer}}}").reward == 0
