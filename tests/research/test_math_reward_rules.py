"""The rules of docs/data.md, kind by kind. The cases and their verdicts are model-written."""

import pytest

from verl_ext.tasks.math.grader import is_correct

# kind: [(gold, answers that are right, answers that are wrong)]
ANSWERS = {
    "e-notation": [
        ("4.2e-7", [r"4.2 \times 10^{-7}", "0.00000042", "42E-8", "4.2*10^-7"], ["4.2e-6", "4.2", "0"]),
        ("5e2", ["500", r"5\cdot10^2"], ["5", "10e"]),
        ("1e+16", ["10^{16}"], ["10^{16}+1"]),
        ("3e - 2", ["-2 + 3e"], ["0.03"]),
    ],
    "percentages": [
        (r"12.5\%", ["12.5", "0.125", r"\frac18", "12.5%", r"12.5 \text{ percent}"], [r"0.125\%", "1250"]),
        ("0.3", [r"30\%", r"30\,\%"], [r"3\%", "30"]),
        (r"33\frac{1}{3}\%", [r"\frac13", r"\frac{100}{3}\%"], [r"33\%"]),
    ],
    "units": [
        ("7", [r"7\text{ cm}^2", r"7\,\mathrm{m/s}", "7 apples", r"\$7.00", r"\text{7 days}"], ["7x", "7 h"]),
        (
            "7",
            [r"7\,\mathrm{kg}\cdot\mathrm{m}^{-2}", r"7\,\mu\text{m}", r"7\frac{\text{m}}{\text{s}}"],
            [r"7\text{ million}", r"7 \text{ or more}", r"7\mathrm{i}"],
        ),
        (r"3 \text{ feet}", ["3", r"3\text{ ft}"], [r"3\text{ inches}"]),
        (r"45^\circ", ["45", "45°", r"45 \text{ degrees}"], [r"45\text{ radians}"]),
        ("2500000", [r"2.5 \text{ million}", r"2\,500\,000", "2,500,000"], ["2.5"]),
        (r"4:30 \text{ p.m.}", ["4:30", r"04:30\text{ PM}"], ["2:15", r"4:30 \text{ a.m.}"]),
    ],
    "no number is picked out": [
        (r"$[1, 6) \cup\{8\}$.", [r"\{8\} \cup [1,6)"], ["1", "6", "8"]),
        (r"3, 9, 27, \ldots", [r"3,9,27,\dots"], ["27", "3, 9, 27", r"1, 2, 27, \ldots"]),
        (
            "11",
            ["11.", "{11}", "sqrt(121)", r"11^{\text{th}}", r"\textbf{(11) }"],
            [r"\mystery{3} + 11", r"11 + \cdots", "11)", "5 6", "5(6)", r"x \neq 11", "x < 11"],
        ),
        (r"\frac{3}{0}", [], [r"\frac{4}{0}"]),
        ("I(0)", ["I_0"], ["0"]),
        (r"m\frac{dv}{dt} + v = 1", [r"v + m\frac{dv}{dt} - 1 = 0"], ["v = 1", "1"]),
        ("y' + y", ["y + y'"], ["2y"]),
    ],
    "relative comparison": [
        (r"9.1\times10^{-31}", [r"91 \times 10^{-32}"], [r"9.2\times10^{-31}", r"1.7\times10^{-27}", "0"]),
        (r"\frac{\sqrt2}{7^{90}}", [r"\frac{2}{7^{90}\sqrt2}"], [r"\frac{\sqrt3}{7^{90}}"]),
        (r"1 - 2^{-300}", [r"\frac{2^{300}-1}{2^{300}}"], ["1", "1.0", r"1 - 2^{-301}"]),
        ("(10^{-9}, 5, 0.0000001)", ["(1e-9, 5, 1e-7)"], ["(10^{-9}, 5, 0.0000003)"]),
        (r"10^{-30} x", [r"\frac{x}{10^{30}}"], [r"10^{-31} x"]),
        (r"\frac{2}{3}", ["0.666667", "0.6666666666666666", r"0.\overline{6}"], ["0.667", "0.666669"]),
        ("123456789", ["123456789.0"], ["123456788", "1.23457e8", "123456789.2"]),
        ("0.30000000000000004", ["0.3"], ["0.3001"]),
        ("0", [r"\sqrt{2}\sqrt{3}-\sqrt{6}", "-0.0"], ["10^{-80}", r"\pi \cdot 10^{-80}", "x"]),
        (r"\sqrt{3+2\sqrt2}", [r"1+\sqrt2"], ["2.41"]),
    ],
    "letters": [
        ("p q d", ["d p q", "pqd"], ["p q"]),
        ("4 t", ["t \\cdot 4"], ["4"]),
        ("DBCA", [r"\text{DBCA}"], ["ABCD"]),
        (r"\text{east}", ["East"], ["seat"]),
        (r"\frac{M}{m}", ["M/m"], ["1", r"\frac{m}{M}"]),
        ("c e^{t}", ["C e^t"], ["e^t"]),
        ("1021_3", ["1021_{3}", "1021"], ["1021_4"]),
        ("B", ["(B)", r"\textbf{(B) } 14", r"\text{B}", "B. 14"], ["C", "B, C", "(B) (C)", r"\text{B or C}"]),
    ],
    "labels and qualifiers": [
        ("g(x) = 2x", [r"g(x) = 2x \text{ for all } x \in \mathbb{R}"], [r"g(x) = 2x \text{ for all } x > 0"]),
        (r"2k\pi", [r"2k\pi, \quad k \in \mathbb{Z}", r"2k\pi (k \in \mathbb{Z})"], [r"2k\pi, k \in \mathbb{N}"]),
        (r"\frac{3}{8}", [r"P(A \cap B) = \frac{3}{8}", r"\color{blue}{\frac38}"], [r"P(A \cap B) = \frac{3}{7}"]),
        ("3", [r"3^{\text{rd}} \text{ row}"], []),
        ("2, 9", [r"\text{Min: } 2, \text{ max: } 9", r"2 \text{或} 9"], [r"\text{Min: } 2"]),
        (r"\text{min: } 2, \text{max: } 9", ["2, 9"], [r"\text{min: } 9, \text{max: } 2"]),
        ("S_1:S_2 = 2:3", ["2:3"], ["3:2"]),
        ("14", [r"\textbf{(B)}\ 14", "B) 14"], [r"\textbf{(B)}\ 15", "B", r"\text{(B) 14 or (C) 15}"]),
        (r"\textbf{(B) } 14", ["14", "B", "(B) 14"], ["15", "C", "(C) 14", "(B) 15"]),
        ("ACD", ["A, C, D"], ["A", "A, C", "A, B, C, D"]),
    ],
    "forms": [
        ("a = 1, b = 2", [r"\begin{cases} a = 1, \\ b = 2 \end{cases}"], [r"\begin{cases} a=2 \\ b=1 \end{cases}"]),
        (r"\frac{1+a}b", [r"\frac{a+1}{b}"], ["1 + a"]),
        (r"[2, \infty)", [r"x \geq 2", r"2 \le t", r"x \in [2, +\infty)", r"\{x \mid x \ge 2\}"], ["x > 2", "2"]),
        (r"(-\infty, 1) \cup (4, \infty)", [r"x < 1 \text{ or } x > 4"], ["1 < x < 4", "x < 1"]),
        ("1 < x < 4", ["(1, 4)", "4 > x > 1", "x > 1 and x < 4"], ["[1, 4]", "x < 4 or x > 1"]),
        (r"1 - \sqrt7, 1 + \sqrt7", [r"x = 1 \pm \sqrt{7}", r"\frac{2\pm\sqrt{28}}{2}"], [r"1+\sqrt7"]),
        ("(3, 1)", ["x = 3, y = 1", "(x, y) = (3, 1)", r"\begin{pmatrix}3\\1\end{pmatrix}"], ["(1, 3)", "1, 3"]),
        ("y = 3x + 1", ["3x + 1", "3x - y + 1 = 0", "2y = 6x + 2"], ["x = 3y + 1", "y = 3x"]),
        ("x = 4", ["4", "4 = x"], ["y = 4"]),
        ("2, 2, 5", ["5, 2, 2"], ["2, 5", "2, 5, 5"]),
        (r"\{1, 2\}", ["2, 1", r"x \in \{2, 1\}"], ["1", "1, 2, 3"]),
        ("1000, 20", ["20, 1,000"], ["1, 0, 20"]),
        ("(1,100)", ["(1, 100)"], ["1100"]),
        ("2i", ["(1+i)^2"], ["2"]),
        (r"\frac52", [r"2\frac12", "2 1/2", r"\frac{5}{2} \approx 2.5", r"5\sin 30^\circ"], ["1"]),
        (r"\emptyset", [r"\varnothing", r"\{\}"], ["0"]),
    ],
}

# kind: (responses that are right, responses that are wrong), for the gold 42
RESPONSES = {
    "hedges": (
        [
            "The answer is 42, not 24.",
            "It is 42, not 24.",
            "The answer is not 24 but 42.",
            r"\boxed{42} or $\frac{84}{2}$",
            r"It takes \boxed{42} days, or 6 weeks.",
            r"x could be 42 or 24, and only one is a multiple of 7. So x = \boxed{42}.",
            r"\boxed{42}. The other options are incorrect.",
            r"\boxed{42}. If x could be 24, the sum would be odd.",
            r"\boxed{42}. This answer is 3 more than the last.",
            r"So $2x = 84$, or $x = \boxed{42}$.",
            r"$7 \cdot 3!=\boxed{42}$",
        ],
        [
            "Answer: 42 or 24",
            "The answer is either 24 or 42.",
            "The answer is 42 pens or 24 pens.",
            "The answer is 42, or maybe 24.",
            "The answer is $24$ or $42$.",
            "Answer: 24\nAnswer: 42",
            "Answer: 40, 41, 42",
            "The answer isn't 42.",
            "The answer is not 42.",
            "The answer is definitely not 42.",
            "It might be 42.",
            "I don't think the answer is 42.",
            "Is it 42?",
            "40 41 42",
            "40\n41\n42",
            "It is 24 or 42.",
            r"So $x = 24$ or $x = \boxed{42}$.",
            r"The answer is not \boxed{42}.",
            r"It is 24 or $\boxed{42}$.",
            r"\boxed{42} (or possibly 24)",
            r"The answer is \boxed{42}. However, it could also be 24.",
            r"\boxed{42 \text{ or } 24}",
            r"\boxed{42 \text{ is wrong}}",
            r"\boxed{42 \text{ (maybe 24)}}",
        ],
    ),
    "several boxes": (
        [
            r"\boxed{42}. To repeat, \boxed{42}.",
            r"\boxed{42} or \boxed{42.0}",
            r"Half of it is \boxed{21}, so the whole is \boxed{42}.",
            "Step 1: a side is \\boxed{6}.\n\nStep 2: the area is \\boxed{42}.",
            r"\boxed{42}, within \boxed{} as you asked.",
        ],
        [
            r"\boxed{24} \boxed{42}",
            "\\[\\boxed{24}\\]\n\n\\[\\boxed{42}\\]",
            r"\boxed{24} or \boxed{42}",
            r"It is \boxed{24}. Alternatively, it is \boxed{42}.",
            r"The answer is \boxed{24}. The answer is \boxed{42}.",
            r"\boxed{24}. Wait, or maybe \boxed{42}.",
            r"\boxed{24} if n is odd, and \boxed{42} if it is even.",
        ],
    ),
    "corrections": (
        [
            r"\boxed{24}. Wait, I swapped the digits: \boxed{42}.",
            r"\boxed{24} or rather \boxed{42}",
            r"\boxed{24}. That is wrong. The answer is 42.",
            "The answer is 24. Actually, the answer is 42.",
            "The answer is 24. I made a mistake: it is 42.",
            r"\boxed{42}. Wait, let me check: 6 * 7 = 42. Yes.",
        ],
        [
            r"\boxed{42}. No, that is wrong.",
            r"\boxed{42}. Oops, the answer is 24.",
            r"\boxed{42}. I made a mistake. It is \boxed{24}.",
        ],
    ),
    "whatever follows the answer": (
        [
            r"Perhaps \boxed{24}?</think>It is \boxed{42}",
            r"$\boxed{42}$ square units",
            "\\boxed{42}\n\nCheck:\n* 6 * 7 = 42\n* so that holds",
            "\\boxed{42}\n\nLet me know if you need more",
            "\\boxed{42} ✅",
            "\\boxed{42}, as follows from\n\\[ a = b^2 \\]",
            "\\[\n\\boxed{42}\n\\]<|im_end|>",
            "\\[\\boxed{42}\\]\n\nAnswer: 42",
            "He has \\boxed{42} pens.\n#### 42",
            "$\\boxed{42}$.\n<answer>42</answer>",
            "$\\boxed{42}$.\n\n**Answer:** $\\frac{84}{2}$",
            r"We get $\boxed{42}$. $\square$",
            "So it is \\boxed{42}.\nCertainty: 95",
            r"<final>\boxed{42}</final>",
            r"Hence \boxed{42}, which is how many paths lead from the gate to the pond",
        ],
        [
            "\\boxed{42}\n\nAnswer: 43",
            "\\boxed{42}\n\nAnswer: -42",
            "\\boxed{24}\n\nAnswer: 42",
            r"It is \boxed{42}.</think>",
            r"It is \boxed{42}.</think>The answer is \boxed{4",
            r"<think>It is \boxed{42}.",
        ],
    ),
    "Chinese": (
        [
            "答案为\uff1a$\\boxed{42}$\uff0e",
            "结果等于\\boxed{42}\uff01",
            "每行 $\\boxed{6}$ 棵。所以共有 $\\boxed{42}$ 棵。",
            "得到 $\\boxed{24}$。不对\uff0c应为 $\\boxed{42}$。",
            "答案\uff1a42",
            "答案是42个。",
            "\\boxed{42千米}",
            "\\boxed{42\\text{个}}",
        ],
        [
            "答案为 $\\boxed{24}$ 或者 $\\boxed{42}$。",
            "\\boxed{42}或24",
            "答案不是\\boxed{42}。",
            "\\boxed{42}。我算错了。",
            "\\boxed{42万}",
            "\\boxed{42以上}",
            "\\boxed{42或24}",
            "6行共有42棵。",
        ],
    ),
    "no number is picked out of prose": (
        [
            "A crate holds 6, and 6 * 7 = 42.\n\nSo Ann packs 42 jars.",
            "6 * 7 = 42, so she packs 42 jars.",
            "3 + 4 = 7. 6 * 7 = 42",
            "We go on. " * 200 + "So x = 42",
        ],
        [
            "Ann needs 7 crates to pack 42 jars.",
            "Ann packs 42 jars in 7 crates.",
            "Ann needs 7 crates. She packs 42 jars.",
            "6 * 7 = 42.\n\nAnswer:\nIn those 42 days she sold **90**.",
            "Answer: in 7 days she sold 42.",
            "He pays $40 and $2, so he pays $42.",
        ],
    ),
    "without a box": (
        [
            "42",
            "6 * 7 = 42",
            "6 \u00d7 7 = 42.",
            "In all, 40 + 2 = 42cm.",
            "6 * 7 = 42 nuts/day",
            "6 bags * 7 nuts = 42 nuts",
            "She has 40 and gets 2.\n40 + 2 = 42",
            "She is left with $42 after lunch.",
            "There are 42 apples. I hope this helps!",
            "40 + 2 = 42\n#### 42",
            "Answer: 42 m\n\n---",
            "<answer>42</answer>",
            "**Final Answer**\n\n42",
            "Answer:\n\\[\n\\frac{84}{2}\n\\]",
            "The answer is 42 because 6 * 7 is that, and 5 is too small.",
            "The answer is 42 (six times seven).",
            "The answer is: x = 42.",
            r"\boxed 42",
        ],
        [
            "The answer is 42x.",
            r"The answer is $\mystery + 42$.",
            "Answer: 1 + 42",
            "6 nuts + 42",
            "42 - 6 = 36",
            "6 * 7 = 42 +",
        ],
    ),
}


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [pytest.param(*case, id=f"{kind}: {case[0]}") for kind, cases in ANSWERS.items() for case in cases],
)
def test_answers(gold, right, wrong):
    assert [each for each in right + wrong if is_correct(f"So it is $\\boxed{{{each}}}$.", gold)] == right


@pytest.mark.parametrize("kind", RESPONSES)
def test_responses(kind):
    right, wrong = RESPONSES[kind]
    assert [each for each in right if not is_correct(each, "42")] == []
    assert [each for each in wrong if is_correct(each, "42")] == []


@pytest.mark.parametrize(
    ("response", "gold"),
    [
        (r"$x = \boxed{5}$ or $x = \boxed{-1}$", "-1, 5"),
        ("1. \\boxed{5}\n2. \\boxed{-1}", "-1, 5"),
        (r"The largest is \boxed{5}. The smallest is \boxed{-1}.", "-1, 5"),
        (r"\boxed{4} and \boxed{-1}. That is wrong. They are \boxed{5} and \boxed{-1}.", "-1, 5"),
        ("The answer is 5 and -1.", "-1, 5"),
        ("The answer is (C).", "C"),
        ("Answer: A", "A"),
        ("The correct answer is **B) 14 apples**.", "B"),
        ("The answer is Evelyn.", r"\text{Evelyn}"),
        ("Answer: yes", "Yes"),
    ],
)
def test_answers_with_several_parts_or_in_words(response, gold):
    assert is_correct(response, gold)
