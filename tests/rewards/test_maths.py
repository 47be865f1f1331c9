"""`math_answer` pays for a right, worked-out answer and for nothing else. The cases are model-labelled."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyarrow import Table, parquet

from grpo.data.builtin import sums
from grpo.rewards import math_answer, math_solution
from grpo.rewards.config import RewardConfig
from grpo.rewards.functions import resolve_rewards
from grpo.runtime.errors import UserError
from tests.runs import rollouts, train


def grade(response, answer, prompt=None):
    (reward,) = math_answer([response], [answer], prompts=prompt and [prompt])
    return reward


def boxed(formula):
    return rf"\boxed{{{formula}}}"


WAYS_TO_ANSWER = [
    "{}",
    r"So we get $\boxed{{{}}}$, after 3 steps.",
    "There are 3 steps.\nAnswer: {}",
    "The answer is ${}$.",
    "**Final answer:** \\( {} \\)\n\nThat took 3 steps.",
    "<think>Is it 5?</think>\n<answer>{}</answer>",
    "There are 3 steps.\n#### {}",
]

EQUAL = [
    ("-8", "\N{MINUS SIGN}8"),
    ("2500", r"2\,500"),
    ("2500", "2{,}500.00"),
    (r"10,\!400", "10400"),
    ("26 dollars", "26"),
    ("$26", r"\$26"),
    ("26", r"26 \text{ apples}"),
    (r"26\text{ cm}^2", "26 square centimeters"),
    ("26", "26 m"),
    (r"40^\circ", "40 degrees"),
    (r"40\%", "40"),
    ("0.4", "40%"),
    ("3000000", "3 million"),
    ("61_7", "61"),
    ("2e-9", r"2 \times 10^{-9}"),
    ("2e-9", "0.000000002"),
    ("1e-9", "10^{-9}"),
    ("-1/2", r"- \frac{1}{2}"),
    ("35", "35 = 21 + 14"),
    ("2/7", "0.285714"),
    ("0.285714", r"\dfrac27"),
    ("1/6", r"0.1\overline{6}"),
    (r"\frac{7}{2}", r"3\frac{1}{2}"),
    ("3.5", "3 1/2"),
    ("3.5", "3½"),
    (r"-\frac{3}{5}", r"\frac{-3}{5}"),
    (r"\frac{1}{2^{70}}", "2^{-70}"),
    (r"5\sqrt{2}", r"\sqrt{50}"),
    (r"5\sqrt2", "5√2"),
    (r"5\sqrt2", "5*sqrt(2)"),
    (r"\frac{\sqrt{5}}{5}", r"\frac{1}{\sqrt5}"),
    (r"\sqrt{2}", "1.414214"),
    (r"\frac{3\pi}{4}", "3pi/4"),
    (r"\frac{3\pi}{4}", r"\frac34 \pi \approx 2.36"),
    (r"\frac{\ln 5}{\ln 2}", r"\log_2 5"),
    ("2 - 3i", "-3i + 2"),
    ("x^2 + 2x", "2x + x²"),
    ("x^2 + 2x", "x(x + 2)"),
    ("xy", "yx"),
    ("p + q", "q + p"),
    (r"\tan x", r"\frac{\sin x}{\cos x}"),
    ("2^{20} - 1", "1048575"),
    ("x = 6", "6"),
    ("6", "x = 6"),
    ("y = 3x - 1", "3x - y = 1"),
    ("y = 3x - 1", "3x - 1"),
    ("x + 2y - 4 = 0", "x + 2y = 4"),
    ("1, 5, 8", "8, 1 and 5"),
    ("-1, 5", r"x = 5 \text{ or } x = -1"),
    (r"\{1, 5\}", "5, 1"),
    (r"2 \pm \sqrt{3}", r"2 - \sqrt3, 2 + \sqrt3"),
    ("(4,100)", r"\left( 4, 100 \right)"),
    ("(4, 7)", "x = 4, y = 7"),
    ("x = 4, y = 7", "(x, y) = (4, 7)"),
    ("(1, 6]", r"1 < x \leq 6"),
    (r"x \ge 2", r"[2, \infty)"),
    (r"(-\infty, 1) \cup (4, \infty)", "x > 4 or x < 1"),
    (r"\begin{pmatrix} 1/2 & 0 \\ 3 & 1 \end{pmatrix}", r"\begin{bmatrix} \frac12 & 0 \\ 3 & 1 \end{bmatrix}"),
    ("5:45", "5:45 pm"),
    ("2:5", r"\frac{2}{5}"),
    (r"\text{even}", "Even"),
    ("no solution", r"\text{No solution}"),
    ("March 5", "march 5th"),
    ("New York", "new york"),
    ("False", "false"),
    ("C", "(C)"),
    (r"\text{(A)}", "A"),
    ("D", r"\textbf{(D) } 12"),
    ("D", "[D]"),
    ("12", r"\textbf{(D) } 12"),
    ("12", r"\textcolor{red}{12}"),
    ("12", r"\underline{12}"),
    ("12", "<b>12</b>"),
    ("12", "12 yrs"),
    ("12", r"12 \text{ sq. units}"),
    ("12", r"12\,\Omega"),
    ("12", r"12^{\text{th}}"),
    ("12", r"\angle ABC = 12^\circ"),
    ("5", r"x \equiv 5 \pmod{7}"),
    ("1/2", r"P(\text{red}) = \frac12"),
    ("1/2", r"{1 \over 2}"),
    ("-3/4", "-(3/4)"),
    (r"36\pi", r"36\pi \text{ m}^2"),
    (r"2\theta", "2θ"),
    (r"\mathbb{R}", r"(-\infty, \infty)"),
    ("[1, 3]", r"\{x \mid 1 \le x \le 3\}"),
    (r"(-\infty, 1) \cup (4, \infty)", "(-inf, 1) U (4, inf)"),
    ("(4, 7)", r"\begin{cases} x = 4 \\ y = 7 \end{cases}"),
    (r"\begin{pmatrix} 1 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 1 \\[4pt] 3 \end{pmatrix}"),
]

UNEQUAL = [
    ("5", r"5\sqrt{2}"),
    ("2", r"5\sqrt{2}"),
    ("5", r"5\pi"),
    ("5", "5x"),
    ("5", "5 squared"),
    ("2", "x^2"),
    ("5", "half of 5"),
    ("5", "twice 5"),
    ("5", "the square root of 5"),
    ("5", "5 to the power of 2"),
    (r"5 \pmod{7}", r"5 \pmod{8}"),
    ("5", "2/5"),
    ("5", "5:30"),
    ("8", "\N{MINUS SIGN}8"),
    ("8", "negative 8"),
    ("8", "- 8"),
    ("3", "3 million"),
    ("26 dollars", "26 cents"),
    ("61_7", "61_8"),
    ("2m", "2"),
    ("R - r", "0"),
    ("5:45", "1:09"),
    ("5:45 am", "5:45 pm"),
    ("x = 6", "y = 6"),
    ("x = 6", "x + 1 = 6"),
    ("x < 6", "x > 6"),
    ("(4, 7)", "(7, 4)"),
    ("x = 4, y = 7", "x = 7, y = 4"),
    ("(1, 6]", "[1, 6]"),
    ("1, 5, 8", "1, 5"),
    ("1, 5", "1, 5, 8"),
    ("March 5", "April 5"),
    ("tea", "eat"),
    ("even", "uneven"),
    ("even", "not even"),
    ("C", "B"),
    # Near misses
    ("3e-9", "0"),
    ("3e-9", "4e-9"),
    ("0", "0.0000001"),
    ("2", "1.9999999"),
    ("2/7", "0.29"),
    ("2/7", "0.285715"),
    ("1/3000000", "0.000000"),
    ("12345678901234567890", "12345678901234567891"),
    (r"\frac{1}{3^{50}}", r"\frac{1}{3^{51}}"),
    (r"\frac{\pi}{10^{30}}", r"\frac{\pi}{10^{31}}"),
    ("2^{400} + 1", "2^{400}"),
    (r"\pi", "22/7"),
    # Hedges
    *(
        (answer, hedge)
        for answer in ("16", "17")
        for hedge in (
            "16 or 17",
            "16, 17",
            "16 17",
            "16 and 17",
            "16 to 17",
            "16-17",
            "16 (or 17)",
            "16, or maybe 17",
            "16 apples or 17 apples",
            "between 16 and 17",
            "x = 16 or x = 17",
            "[16, 17]",
            r"\{16, 17\}",
            r"16 \pm 17",
            "16 < x < 17",
        )
    ),
    ("17", "not 17"),
    ("17", "17 or more"),
    ("17", r"x \neq 17"),
    ("17", r"\pm 17"),
    *((answer, hedge) for answer in ("A", "B") for hedge in ("A or B", "A, B", "(A) (B)", "AB", "A/B")),
    *((answer, hedge) for answer in ("yes", "no") for hedge in ("yes or no", "yes, no", "yes/no")),
    # Work left undone
    *(("35", sum_) for sum_ in ("21 + 14", "x = 21 + 14", "(21+14)", "[21+14]", "21 14", "21 plus 14", "5 x 7")),
    *(("35", sum_) for sum_ in ("70/2", r"\frac{70}{2}", r"70 \div 2", r"\sqrt{1225}", r"\binom{7}{3}", "|-35|")),
    *(("35", sum_) for sum_ in ("35 + 0", "0 + 35", "1 * 35", r"\sum_{k=5}^{9} k", r"\lfloor 35.5 \rfloor")),
    ("$35", "21 + 14"),
    ("35 apples", "21 + 14"),
    ("x = 35", "x = 21 + 14"),
    ("24", "4!"),
    ("(3, 7)", "(1 + 2, 7)"),
    (r"\frac{5}{6}", r"\frac12 + \frac13"),
    (r"\frac{\sqrt3}{2}", r"\sin \frac{\pi}{3}"),
    (r"\sqrt{13}", r"\sqrt{2^2 + 3^2}"),
    (r"6\pi", r"2 \cdot 3\pi"),
    ("5 + 5i", "(1 + 2i)(3 - i)"),
    ("5x", "2x + 3x"),
    ("2x", r"\frac{d}{dx} x^2"),
    ("x = 2", "3x = 6"),
    ("x < 2", "3x < 6"),
]


@pytest.mark.parametrize(("answer", "given"), EQUAL)
def test_an_equal_answer_is_paid_however_it_is_given(answer, given):
    assert [way for way in WAYS_TO_ANSWER if grade(way.format(given), answer) != 1] == []


@pytest.mark.parametrize(("answer", "given"), UNEQUAL)
def test_a_wrong_hedged_or_unworked_answer_is_never_paid(answer, given):
    assert [way for way in WAYS_TO_ANSWER if grade(way.format(given), answer) != 0] == []


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("21 + 14 = 35!", 35, 1),
        ("The sum of 21 and 14 is 35.", 35, 1),
        ("21 + 14 = 35\n\nWould you like 2 more?", 35, 1),
        ("3 + 4 = 7, and 7 * 5 = 35", 35, 1),
        ("After day 3, 35 remain.", 35, 1),
        ("That is 120 minutes, or 2 hours.", 2, 1),
        ("She has 35 (5 * 7).", 35, 1),
        ("She earns $35 a day.", 35, 1),
        ("He is a 35-year-old.", 35, 1),
        ("The answer is 35 because 5 boxes hold 7.", 35, 1),
        ("The answer is 35 because 5 boxes hold 7.", 7, 0),
        ("Answer: 3 + 4 = 7 a box. So there are 35.", 35, 1),
        ("The answer is 34. No, the answer is 35.", 35, 1),
        ("The answer is 34. No, the answer is 35.", 34, 0),
        ("The answer is about 35. That took 3 steps.", 35, 1),
        ("She earns $70/week / 2 = $35/week", 35, 1),
        ("The answer is 34. Or 35.", 34, 0),
        ("It is 34, but it might be 35.", 35, 0),
        ("In all:\n- 35 apples", 35, 1),
        ("<result>35</result><|im_end|>", 35, 1),
        ("Total => 35", 35, 1),
        ("Answer - 35", 35, 1),
        ("Answer: 35</s>", 35, 1),
        (r"\framebox{35}", 35, 1),
        ("The answer is 35 - she has 5 boxes.", 35, 1),
        ("The answer is indeed 35, from 5 boxes.", 35, 1),
        ("The answer is 35.\nTo check the answer: 35 / 5 = 7.", 35, 1),
        ("Answer: Step 1. A box holds 7.\nStep 2. There are 35.", 35, 1),
        ("#### 35\n\nQuestion: Tom has 5 apples.", 35, 1),
        ("| Boxes | 5 |\n| Total | 35 |", 35, 1),
        ("She has 35, not 34.", 35, 1),
        ("She has 35 (5 boxes of 7 each).", 35, 1),
        ("(So 5 * 7 gives 35.)", 35, 1),
        ("She pays 5 * 7 = 35 for the 5 boxes.", 35, 1),
        ("She pays 5 * 7 = 35 for the 5 boxes.", 5, 0),
        ("Answer: 1/2 (50%)", "1/2", 1),
        ("Answer: √2/2 (≈ 0.707)", r"\frac{\sqrt2}{2}", 1),
        ("Yes, definitely.", "yes", 1),
        ('{"answer": "C"}', "C", 1),
        ("Option C is the correct one.", "C", 1),
        ("The answer is B, since (A) is too small.", "B", 1),
        ("[THINK]It is 35", 35, 0),
        ("33\n34\n35", 35, 0),
        (r"\boxed{34} or \boxed{35}", 35, 0),
        (r"$\boxed{34}$, $\boxed{35}$", 35, 0),
        (r"\boxed{35} or maybe 34", 35, 0),
        (r"\boxed{35}, \boxed{35}", 35, 1),
        (r"\boxed{35}. No: \boxed{3", 35, 0),
        (r"\boxed{35}. It is in \boxed{} as asked.", 35, 1),
        ("<answer>34</answer><answer>35</answer>", 35, 0),
        (r"<think>It is \boxed{35}", 35, 0),
        ("<think>Hm</think><think>It is 35", 35, 0),
        ("<think>It is 35</think>", 35, 0),
        ("So the function is even.", "even", 1),
        ("The function is not even.", "even", 0),
        ("It is odd or it is even.", "even", 0),
        ("No, 9 is 3 times 3.", "no", 1),
        ("Yes, it has no other factor.", "no", 0),
        ("The answer is no, because 3 divides it.", "no", 1),
        ("The correct option is C.", "C", 1),
        ("C. 12 apples", "C", 1),
        ("The answer is B, since A is too small.", "B", 1),
        ("The answer is B, since A is too small.", "A", 0),
        ("A square has four sides.", "A", 0),
        ("The answer is a square.", "A", 0),
        ("A) 1\nB) 2\nC) 3", "C", 0),
        ("35", "The answer is 35.", 1),
        ("0.3", 0.1 + 0.2, 1),
        ("35", np.array(["35"]), 1),
    ],
)
def test_which_answer_a_response_ends_on(response, answer, expected):
    assert grade(response, answer) == expected


@pytest.mark.parametrize(
    ("question", "answer", "right", "restated"),
    [
        ("Factor $x^2-9$.", "(x-3)(x+3)", "(3+x)(x-3)", ["x^2-9", "-9 + x^2", r"x \cdot x - 9", "(x^2-3^2)"]),
        ("Factor 3x + 3.", "3(x+1)", "3(1+x)", ["3x+3", "3+3x"]),
        ("Expand $(x+2)^2$.", "x^2+4x+4", "4+4x+x^2", ["(x+2)^2", "(2+x)(x+2)"]),
        ("Multiply $x+2$ by $x-5$.", "x^2-3x-10", "x^2-10-3x", ["(x+2)(x-5)"]),
        (r"What is $\frac{9}{12}$?", "3/4", "0.75", [r"\frac{9}{12}", "18/24"]),
        ("Of 12 balls, 9 are red. What share is that?", "3/4", r"\frac34", ["9/12"]),
        (r"Simplify $\sqrt{18}$.", r"3\sqrt2", r"\sqrt{2} \cdot 3", [r"\sqrt{18}", "18^{1/2}"]),
        (r"Rationalize $\frac{1}{\sqrt7}$.", r"\frac{\sqrt7}{7}", r"\frac17\sqrt7", [r"1/\sqrt7"]),
        ("Compute $3^5$.", "243", "243", ["3^5", "(3)^{5}"]),
        ("What is the square of 13?", "169", "169", ["13^2"]),
        ("Solve $2x + y = 4$ for $y$.", "y = 4 - 2x", "y = -2x + 4", ["2x + y = 4", "y + 2x - 4 = 0"]),
        ("Sort the numbers 7, 1, 4.", "1, 4, 7", "1, 4, 7", ["7, 1, 4"]),
        ("Write 0.75 as a fraction.", r"\frac{3}{4}", "3/4", ["0.75"]),
        ("Write 3/4 as a decimal.", "0.75", ".75", ["3/4"]),
        ("Write 40% as a decimal.", "0.4", "0.40", [r"40\%"]),
        (r"Write $3\frac12$ as an improper fraction.", "7/2", r"\frac72", [r"3\frac12"]),
        ("Write 4500 in scientific notation.", r"4.5 \times 10^3", "4.5e3", ["4500"]),
        ("Give the prime factorization of 12.", r"2^2 \cdot 3", r"3 \times 2^2", ["12"]),
        ("Ann has 8 pens and gives half away. Find how many she has if Bo has 4.", "4", "4", []),
    ],
)
def test_the_question_is_not_its_own_answer(question, answer, right, restated):
    lead = [{"role": "user", "content": "What is 1 + 1?"}, {"role": "assistant", "content": "2"}]
    for prompt in (question, f"What is 1 + 1?\n2\n\n{question}", [*lead, {"role": "user", "content": question}]):
        assert grade(boxed(right), answer, prompt) == 1
        repeats = [question, f"You ask: {question.lower()}", *map(boxed, restated), *restated]
        assert [response for response in repeats if grade(response, answer, prompt) != 0] == []


@pytest.mark.parametrize(
    ("question", "answer"),
    [("Factor $x^2-9$.", "(x-3)(x+3)"), (r"Simplify $\frac{9}{12}$.", "3/4"), ("What is half of 0?", "0")],
)
def test_a_repeated_question_is_known_without_prompts(question, answer):
    assert grade(question, answer) == 0


@pytest.mark.parametrize(
    ("response", "paid"),
    [
        ("Answer: He runs 90 miles in 3 weeks.", 90),
        ("So he runs **90 miles** over the 3 weeks with his 2 friends.", 90),
        ("In 3 weeks he runs 90 miles.", 90),
        ("The group of 90 goes down to 2.", 2),
        ("He runs 90 miles, and rests after 3 weeks.", 3),
    ],
)
def test_a_closing_phrase_from_the_question_is_not_the_answer(response, paid):
    question = "Jo and 2 friends run 30 miles a week. How far does he run in 3 weeks?"
    assert [answer for answer in (90, 3, 2) if grade(response, answer, question)] == [paid]


def test_a_response_may_end_as_a_few_shot_example_did():
    assert grade("So there are 4 left.", 4, "What is 5 - 1?\nSo there are 4 left.\n\nWhat is 6 - 2?") == 1


def test_the_quickstart_pays_for_the_sum_alone():
    rows = sums()[::7]
    prompts = [row["prompt"] for row in rows]
    answers = [row["answer"] for row in rows]

    def rewards(form):
        responses = [form.format(row["prompt"][8:-1], row["answer"]) for row in rows]
        return set(math_answer(responses, answers, prompts=prompts))

    assert rewards("{} = {}") == rewards("{} is {}.") == {1}
    assert rewards("x = {}") == rewards("What is {}?") == rewards("Answer: {}") == {0}


def test_thinking_that_the_prompt_opened_must_end():
    responses = ["It is 35", "Hm.</think>It is 35"]
    assert math_answer(responses, [35, 35], completion_prefix=["<think>\n"] * 2) == [0, 1]


def test_a_tools_result_is_not_the_policys_answer():
    call = [{"role": "assistant", "content": None}, {"role": "tool", "content": "35"}]
    assert math_answer([call, [*call, {"role": "assistant", "content": "35"}]], [35, 35]) == [0, 1]


def test_math_solution_reads_the_prompts_too():
    assert math_solution([boxed("3^5")], [boxed(243)], prompts=["Compute $3^5$."]) == [0]


def test_gsm8k_is_graded_by_its_labels_and_its_questions_earn_nothing(gsm8k):
    rows = [json.loads(line) for line in (gsm8k / "test.jsonl").read_text().splitlines()]
    questions = [row["question"] for row in rows]
    solutions = [row["answer"] for row in rows]
    assert set(math_answer(solutions, solutions, prompts=questions)) == {1}
    assert set(math_answer(questions, solutions, prompts=questions)) == {0}


def test_nested_answers():
    verl = [{"style": "rule", "ground_truth": "35"}, json.dumps({"ground_truth": 34}), None]
    assert math_answer(["35"] * 3, reward_model=verl) == [1, 0, None]
    assert math_answer(["35"] * 3, [34, None, 35], reward_model=verl) == [0, 0, 1]
    assert math_answer(["35"], verl[:1]) == [1]
    assert math_answer(["35"], [34], answer_column="info.final.value", info=[{"final": {"value": 35}}]) == [1]
    with pytest.raises(ValueError, match=r"no answer at info\.fnal"):
        math_answer(["35"], answer_column="info.fnal", info=[{"final": 35}])


def test_the_column_of_answers_is_checked_at_the_start():
    def check(columns, **options):
        (reward,) = resolve_rewards([RewardConfig(function="grpo.rewards:math_answer", options=options)])
        reward.check(columns, "the data")

    check(["prompt", "reward_model"])
    check(["prompt", "info"], answer_column="info.final")
    with pytest.raises(UserError, match="needs 'answer'"):
        check(["prompt", "info"])
    with pytest.raises(UserError, match="needs 'info'"):
        check(["prompt", "answer"], answer_column="info.final")


@pytest.mark.parametrize(
    "piece",
    ["9", "1 ", "1,", "(", "{", "\\boxed{", "\\frac", "\\text{", "$", " ", "\n", "a", "1 or ", "answer is ", "x+"],
)
def test_a_huge_response_is_just_wrong(piece):
    text = piece * 50_000
    for answer in ("35", r"\sqrt{2}", "even", "C"):
        assert math_answer([text, boxed(text)], [answer] * 2) == [0, 0]


def test_a_tower_of_powers_is_no_number():
    assert grade(boxed("9^{9^{9^{9}}}"), 4) == 0


@pytest.mark.slow
def test_a_comparison_without_end_is_missing_on_any_thread_and_spares_the_rest_of_its_group():
    responses = [boxed("9^{9^{9^{9}}}"), boxed(r"\sqrt{44}")]
    with ThreadPoolExecutor() as pool:
        tower, right = pool.submit(math_answer, responses, [r"2\sqrt{11}"] * 2).result()
    assert math.isnan(tower)
    assert right == 1


@pytest.mark.slow
def test_verls_parquet_trains_with_the_default_reward_in_a_worker(tiny_model, tmp_path):
    row = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": r"12\sqrt{345}"}}
    rows = [{**row, "prompt": [{"role": "user", "content": f"Question {number}"}]} for number in range(4)]
    parquet.write_table(Table.from_pylist(rows), tmp_path / "train.parquet")
    data = {"path": str(tmp_path / "train.parquet")}
    train(tiny_model, tmp_path / "run", None, None, data=data, max_steps=1, scoring={"workers": 1})
    assert [one["rewards"] for one in rollouts(tmp_path / "run")] == [{"math_answer": 0}] * 8
