"""The parts of `math_answer`: find a response's one final answer, and compare it with the expected one."""
