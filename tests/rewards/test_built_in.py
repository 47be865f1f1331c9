import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpo.rewards import format_check, length_penalty, math_answer, math_solution, tag_count


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("12 + 34 = 46.", 46, 1),
        ("12 + 34 = 47.", 46, 0),
        ("46", "46", 1),
        ("It is **46**", 46.0, 1),
        ("146", 46, 0),
        ("-46", 46, 0),
        ("", 0, 0),
        ("No idea.", 0, 0),
        ("It leaves 0.", 0, 1),
        ("7", "007", 1),
        (r"So \boxed{42} in 3 steps.", "6 * 7 = <<6*7=42>>42\n#### 42", 1),
        ("It takes 6.", "6 * 7 = <<6*7=42>>42\n#### 42", 0),
        ("Convert the answer to weeks: 28 / 7 = 4\n#### 4", 4, 1),
        ("She pays $5 and $3, so $1,000.", "#### 1000", 1),
        ("1000", "#### 1,000", 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"\frac{2}{4}", "$0.5$", 1),
        (r"2\sqrt{2}", r"\sqrt{8}", 1),
        (r"2\sqrt{2}", 2, 0),
        (r"\boxed{1 + x^2}", "x^2+1", 1),
        (r"\boxed{2^{10}}", r"Hence \boxed{1024}.", 1),
        ("0.0000001", 1e-7, 1),
        (r"\boxed{1}. No: \boxed{2}", 2, 1),
        (r"\boxed{1}. No: \boxed{2}", 1, 0),
        (r"The roots are \boxed{1} and \boxed{2}", "1, 2", 1),
        (r"<think>\boxed{3}?</think><answer>42</answer>", 42, 1),
        (r"<think>\boxed{3}?</think><answer>42</answer>", 3, 0),
        ("The sum is 12 + 34", 46, 0),
        (r"\boxed{2 \times 23}", 46, 0),
        (r"\boxed{\frac{1}{", 1, 0),
    ],
)
def test_math_answer(completion, answer, expected):
    as_messages = [{"role": "assistant", "content": completion}]
    assert math_answer(completions=[completion, as_messages], answer=[answer] * 2) == [expected] * 2


def test_math_answer_does_not_apply_without_an_answer():
    assert math_answer(["1"] * 3, [None, "", math.nan]) == [None] * 3


def test_an_answer_that_cannot_be_read_is_a_failure_not_a_zero():
    assert math_answer(["42"], [["42"]]) == [1]
    for answer in (["1", "2"], {"value": 1}, r"\boxed{}"):
        with pytest.raises(ValueError, match="answer"):
            math_answer(["1"], [answer])


def test_math_answer_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(math_answer, ["4", "5"], [4, 4]).result() == [1, 0]


def test_gsm8k_solutions_score_against_their_own_answers_only(gsm8k):
    solutions = [json.loads(line)["answer"] for line in (gsm8k / "test.jsonl").read_text().splitlines()[:300]]
    off_by_one = [int(solution.split("#### ")[1].replace(",", "")) + 1 for solution in solutions]
    assert set(math_answer(solutions, solutions)) == {1}
    assert set(math_answer(solutions, off_by_one)) == {0}


def test_format_check():
    good = "<think>a\nb</think>\n<answer>4</answer>\n"
    completions = [good, [{"role": "assistant", "content": good}], "So " + good, good * 2, "<answer>4</answer>"]
    assert format_check(completions) == [1, 1, 0, 0, 0]
    assert format_check(["12", "12a"], pattern=r"\d+") == [1, 0]


def test_length_penalty():
    assert length_penalty([[0] * n for n in (1, 10, 15, 30, 99)], free_tokens=10, max_tokens=30) == [
        0,
        0,
        -0.25,
        -1,
        -1,
    ]


def test_tag_count():
    texts = ["<think>a</think><answer>b</answer>", "<think><think>a</think>", "a"]
    assert tag_count(texts) == [1, 0.25, 0]
    assert tag_count(texts, tags=["<answer>", "b"]) == [1, 0, 0]
    with pytest.raises(ValueError, match="list of strings"):
        tag_count(texts, tags="<think>")


def test_math_solution():
    assert math_solution(["4", "5"], solution=[r"Twice 2 is $\boxed{4}$."] * 2) == [1, 0]
