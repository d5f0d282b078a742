# IResNet-18 on the 4,038 people of LFW's development training set, verified on the development
# test pairs, which share no person with it. About a minute on one GPU.
data: data/lfw112/peopleDevTrain.txt
pairs: [pairsDevTest.txt]
verify_every: 1100

trunk: iresnet18
precision: mixed

loss: arcface
margin: 0.5
scale: 64

batch_size: 128
steps: 2200
lr: 0.1
warmup: 0.1
schedule: polynomial
weight_decay: 5e-4
clip_norm: 5
