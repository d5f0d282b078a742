# CASIA-WebFace: 0.5 million images of 10,572 people, in InsightFace's faces_webface_112x112.
# The hyper-parameters are InsightFace's (recognition/partial_fc/mxnet, 8 GPUs of 64 images).
# Not run to the end with this package.
data: data/faces_webface_112x112
pairs: [lfw.bin, cfp_fp.bin, agedb_30.bin]

trunk: iresnet50
precision: mixed

loss: arcface
margin: 0.5
scale: 64

batch_size: 512
steps: 32000
lr: 0.1
schedule: step
milestones: [0.625, 0.875]  # steps 20,000 and 28,000
weight_decay: 5e-4
