# Scripted turns on a CPU build of vLLM.
extends: demo
engine:
  kind: vllm
  one_pass_replies: false
  max_context: 8192
  args: >-
    --enforce-eager --dtype float32 --kv-cache-memory-bytes 1G --block-size 32
    --max-num-batched-tokens 2048
tasks:
  ids: []
arms: [eager, mask-2]
