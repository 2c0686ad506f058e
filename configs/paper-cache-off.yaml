# The same study without prefix caching. analysis/beside_the_paper.py prints both side by side.
extends: paper
engine:
  prefix_caching: false
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
    --language-model-only --max-num-seqs 4 --block-size 16 --max-num-batched-tokens 2048
