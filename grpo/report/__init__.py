"""`grpo report`: one HTML page about runs and evaluations.

`runs` reads their folders, and `page` puts the page together. Each other module builds one section of it, from the
parts in `views`. Nothing here imports torch, so the command starts at once.
"""
