"""Writes the made-up data of a shop's help desk into data/: past replies, ranked replies, and new messages."""

import json
import random
from pathlib import Path

MESSAGES = [
    "Order {order} came with {count} items missing.",
    "I paid ${count} for order {order} and it is still not here.",
    "It has been {count} days. Where is my order {order}?",
    "The box of order {order} was crushed, and {count} cups broke.",
]
COURTEOUS = [
    "Sorry about order {order}. We are on it.",
    "We are sorry. I will check order {order} now.",
    "So sorry! I will put order {order} right today.",
]
# Some are longer than the courteous ones, so that length alone cannot tell them apart.
CURT = [
    "Not our problem.",
    "Read the terms for order {order}.",
    "That is the fault of the courier, so take it up with them.",
    "Order {order} left our shop, so there is nothing that we can do.",
]

random.seed(0)
orders = iter(random.sample(range(1000, 10000), 9000))  # no order is in two files


def ticket() -> dict[str, str]:
    order = str(next(orders))
    return {"prompt": random.choice(MESSAGES).format(order=order, count=random.randint(2, 99)), "order": order}


def past_reply() -> dict[str, str]:
    """Staff were courteous three times in seven."""
    row = ticket()
    return row | {"completion": random.choice(COURTEOUS + CURT).format(**row)}


def ranked_replies() -> dict[str, str]:
    row = ticket()
    return row | {"chosen": random.choice(COURTEOUS).format(**row), "rejected": random.choice(CURT).format(**row)}


Path("data").mkdir(exist_ok=True)
for name, make_row, count in [
    ("replies", past_reply, 208),
    ("preferences", ranked_replies, 160),
    ("preferences_test", ranked_replies, 48),
    ("messages", ticket, 200),
]:
    Path(f"data/{name}.jsonl").write_text("".join(json.dumps(make_row()) + "\n" for _ in range(count)))
    print(f"data/{name}.jsonl has {count} rows")
