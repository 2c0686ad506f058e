# The paper's protocol with a full-attention model, for a card with 48 GB or more.
extends: paper
model: Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8
engine:
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --block-size 16 --max-num-seqs 4
    --max-num-batched-tokens 2048
