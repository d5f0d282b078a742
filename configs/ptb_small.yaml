# The language model's default: one small layer, once over the text, quick enough for a CPU.
layers: 1
width: 64
dropout: 0

batch_size: 64
bptt: 20
epochs: 1
lr: 20
schedule: polynomial

validate_every: 250
