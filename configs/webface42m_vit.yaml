# WebFace42M with ViT-B, in PyTorch.
# The hyper-parameters are those of InsightFace's arcface_torch (wf42m_pfc03_40epoch_8gpu_vit_b:
# 8 GPUs of 256 images, and 12 passes to a step). Not run to the end with this package.
data: data/WebFace42M
pairs: [lfw.bin, cfp_fp.bin, agedb_30.bin]
verify_every: 1000

trunk: vit_b_dp005_mask_005
precision: mixed

loss: cosface
margin: 0.4
scale: 64
sample_rate: 0.3

batch_size: 2048
accumulate: 12
epochs: 40
optimizer: adamw
lr: 0.001
warmup: 0.1
schedule: polynomial
power: 1
weight_decay: 0.1
clip_norm: 5
