"""A real model that says what it is told to."""

import torch

from tests.tiny import EOS, make_model


def save_scripted(folder, tokenizer, turns):
    """`turns` maps a token to the tokens that the model says after it, before EOS. It knows only the last token."""
    following = {}
    for cue, said in turns.items():
        ids = tokenizer.convert_tokens_to_ids([cue, *said])
        following |= dict(zip(ids, [*ids[1:], EOS], strict=True))
    model = make_model(vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=4096)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, (token, next_token) in enumerate(following.items()):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[next_token, place] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
