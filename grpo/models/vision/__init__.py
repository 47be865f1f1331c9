"""Images in a vision-language model's contexts: how they become tokens, and how those are embedded."""
