# The medium LSTM of Zaremba, Sutskever and Vinyals, with tied weights.
layers: 2
width: 650
dropout: 0.5
tied: true

batch_size: 64
bptt: 35
epochs: 40
lr: 20
clip_norm: 0.25

# The rate falls when validation stalls, and at the milestones even if it never does.
anneal: 4
max_stalls: 5
schedule: step
milestones: [0.7, 0.9]

log_every: 100
