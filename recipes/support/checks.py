"""A check of the replies that does not depend on the reward model, and that nothing is trained on."""


def courteous(completions: list[str], order: list[str], **kwargs: object) -> list[float]:
    """1 for a reply that apologises and names the customer's order."""
    return [
        float("sorry" in reply.lower() and number in reply) for reply, number in zip(completions, order, strict=True)
    ]
