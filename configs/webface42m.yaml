# WebFace42M: 42.5 million images of 2,059,906 people.
# The hyper-parameters are those of InsightFace's arcface_torch (wf42m_pfc02_r100, 8 GPUs of 128 images).
# Not run to the end with this package.
data: data/WebFace42M
pairs: [lfw.bin, cfp_fp.bin, agedb_30.bin]
verify_every: 10000

trunk: iresnet100
precision: mixed

loss: cosface
margin: 0.4
scale: 64
sample_rate: 0.2

batch_size: 1024
epochs: 20
lr: 0.1
schedule: polynomial
power: 1
weight_decay: 5e-4
clip_norm: 5
