# For --init, with a few thousand images of your own. The model decides the trunk and the sizes.
precision: mixed

loss: arcface
margin: 0.5
scale: 64

batch_size: 128
epochs: 10
lr: 0.001
warmup: 0.1
schedule: cosine
weight_decay: 5e-4
clip_norm: 5

verify_every: 200
