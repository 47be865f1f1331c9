"""The parts of `math_answer`: find a response's one final answer, and compare it with the expected one.

In the order in which a response meets them:

- `extraction` finds the passage that holds the answer, in the one notation that `notation` brings all maths to.
- `words` compares it if the expected answer is words or an option's letter. If not, `prose` picks out its formula.
- `structures` takes lists, intervals, matrices and equations apart, and `values` compares the parts.
- `quantities` reads a part that is a plain number. For any other, `algebra` asks SymPy, which runs in `symbolic`.
"""
