# The language model's default: one small layer on a fifth of the text, quick enough for a CPU.
layers: 1
width: 64
dropout: 0

batch_size: 32
bptt: 20
steps: 300
lr: 40
schedule: polynomial

log_every: 10
