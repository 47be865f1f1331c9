"""Reads data sets, and turns their rows into tasks or into preference examples.

A training prompt goes through four modules:

1. `sources` reads rows from a file, a folder or the Hub, with the help of `folders`, `cards` and the `*_files` readers.
2. `tables` checks the rows and finds the prompt in each. `pictures` finds and checks its images.
3. `splits` divides them into training and held-out rows, as `held_out` decides.
4. `prompts` renders and tokenizes each prompt, which gives a `Task`.

Preference data also comes from `sources`, and goes on to `preferences`.
"""
