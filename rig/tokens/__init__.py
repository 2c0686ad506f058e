"""From messages to the token ids that vLLM would make of them."""
