# The patch study of "The Physical Cost of Context" (arXiv 2610.34763), on vLLM.
# docs/reproducing.md lists where this differs from the paper.
model: Qwen/Qwen3.8-27B-FP8   # 28.7 GiB of weights
engine:
  kind: vllm
  max_context: 65536
  # The model is a hybrid, whose cache resumes only where a state was saved. vLLM raises the block
  # size to fit one. "None" keeps every state that exists, which is one or two for each chunk of
  # prefill and not one for every block. So the chunk's size is pinned: its default depends on the card.
  args: >-
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3
    --language-model-only --max-num-seqs 4
    --block-size 16 --prefix-cache-retention-interval None --max-num-batched-tokens 2048
agent:
  max_calls: 32
  max_seconds: 1800
  max_output_tokens: 8192
  temperature: 0
tasks:
  source: verified
  select: 100
  # The agent has no network. Grading has, as in the official harness: some tasks' tests need it.
  grading_network: true
preload:
  encoder: Qwen/Qwen3-Embedding-0.6B
  blocks: 10
arms:
  - eager
  - {name: mini, policy: eager, preload: false}
  - compact
  - mask-5
protocol:
  shards: 8
  cache_scope: block
  idle_s: 30
meters:
  interval_s: 1
