# One scripted ticket under every policy. It holds a corrected value, and the reason for an edit.
# The thresholds are small because the ticket is.
extends: demo
chat_template: chatml.jinja
agent: {actions: tool, max_calls: 64}
tasks: {source: ../tasks/corrected, ids: []}
prices: write-premium
arms:
  - eager
  - mask-5
  - compact
  - clear:trigger=2000,keep=3
  - truncate:budget=2000
  - trim:head=200,tail=200
  - offload:over=500,preview=200
  - summary:trigger=2000,length=150
  - reset:trigger=2000,length=150
  - forget:delay=2
  - thrifty
  - frugal
  - lean:length=150,doubt=0
  - superseded
  - subagent:over=600,length=60
  - self-forget
  - fork:every=12,ways=2,length=150
  - fold-tools
  - split:every=12,length=150
