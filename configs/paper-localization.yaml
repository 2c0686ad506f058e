# The localization study of "The Physical Cost of Context" (arXiv 2610.34763), on vLLM.
# docs/reproducing.md lists where this differs from the paper.
model: Qwen/Qwen3.6-35B-A3B-FP8   # about 35 GiB of weights
engine:
  kind: vllm
  max_context: 65536
  # The model is a hybrid: paper.yaml explains the last three flags.
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
    --language-model-only --max-num-seqs 4
    --block-size 16 --prefix-cache-retention-interval None --max-num-batched-tokens 2048
agent:
  max_calls: 16
  max_output_tokens: 8192
tasks:
  kind: localization
  source: rebench
  select: 450
preload:
  encoder: Qwen/Qwen3-Embedding-0.6B
  blocks: 10
arms:
  - {name: grep, policy: eager, preload: false}
  - eager
  - compact
  - {name: grep-uncached, policy: eager, preload: false, prefix_caching: false}
  - {name: eager-uncached, policy: eager, prefix_caching: false}
  - {name: compact-uncached, policy: compact, prefix_caching: false}
protocol:
  shards: 6   # each arm takes each position once, and vLLM is started anew at most twice a shard
