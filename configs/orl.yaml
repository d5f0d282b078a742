# The default: a small trunk on the ORL faces, quick enough for a CPU.
trunk: small
embedding_size: 128
image_size: [37, 30]
augment: jitter

loss: arcface
scale: 32  # 30 people need no more, and the result varies less between seeds

batch_size: 64
steps: 300
lr: 0.03
warmup: 0.1
schedule: cosine
weight_decay: 5e-4

log_every: 10
verify_every: 100
