# Glint360K: 17.1 million images of 360,232 people.
# The hyper-parameters are those of InsightFace's arcface_torch (glint360k_r100, 8 GPUs of 128 images).
# Not run to the end with this package.
data: data/glint360k
pairs: [lfw.bin, cfp_fp.bin, agedb_30.bin]
verify_every: 2000

trunk: iresnet100
precision: mixed

loss: cosface
margin: 0.4
scale: 64
sample_rate: 1.0

batch_size: 1024
epochs: 20
lr: 0.1
schedule: polynomial
power: 1
weight_decay: 1e-4
clip_norm: 5
