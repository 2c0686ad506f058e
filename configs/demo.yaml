# Scripted turns on a small model, in this process. It needs no GPU, server or sandbox.
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine:
  kind: embedded
  one_pass_replies: true
agent:
  replies: scripted
  actions: text   # this model's chat template has no tool calls
  prompt: short
tasks:
  ids: [billsplit-lost-cents, logscan-size-dash]
arms: [eager, mask-5, compact]
protocol:
  idle_s: 3
also_estimate:   # what the same calls would take with a real coding model
  card: rtx-4090
  model: cyankiwi/Qwen3-Coder-30B-A3B-Instruct-AWQ-4bit
