# MS1MV3: 5.2 million images of 93,431 people.
# The hyper-parameters are those of InsightFace's arcface_torch (ms1mv3_r50, 8 GPUs of 128 images).
# Not run to the end with this package.
data: data/ms1m-retinaface-t1
pairs: [lfw.bin, cfp_fp.bin, agedb_30.bin]
verify_every: 2000

trunk: iresnet50
precision: mixed

loss: arcface
margin: 0.5
scale: 64
sample_rate: 1.0

batch_size: 1024
epochs: 20
lr: 0.1
schedule: polynomial
power: 1
weight_decay: 5e-4
clip_norm: 5
