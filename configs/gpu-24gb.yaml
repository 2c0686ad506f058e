# A live model on the bundled tasks, on one card with 24 GB.
# The weights take about 18 GiB, and 32k tokens of KV cache 3 GiB more: a desktop on the same card
# may not leave enough. Then lower max_context, or add "--kv-cache-dtype fp8" to the arguments.
model: cyankiwi/Qwen3-Coder-30B-A3B-Instruct-AWQ-4bit   # a third party's 4-bit build
engine:
  kind: vllm
  max_context: 32768
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder
    --block-size 16 --max-num-seqs 4 --gpu-memory-utilization 0.94 --max-num-batched-tokens 2048
arms: [eager, mask-5, compact]
