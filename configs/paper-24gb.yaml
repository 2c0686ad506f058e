# The paper's protocol with a full-attention model, for a 24 GB card without a desktop on it.
# The weights take about 18 GiB, and 64k tokens of 8-bit KV cache 3 GiB more.
extends: paper
model: cyankiwi/Qwen3-Coder-30B-A3B-Instruct-AWQ-4bit   # a third party's 4-bit build
engine:
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --block-size 16 --max-num-seqs 4
    --kv-cache-dtype fp8 --gpu-memory-utilization 0.94 --max-num-batched-tokens 2048
