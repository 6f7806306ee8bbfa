# Pretraining on COCO, for a GPU: the pruned weights. See models/README.md.
seed: 1
size: 416
sizes: [320, 512, 640, 1088]
large_size: 640
epochs: 60
batch_size: 256
compile: true
optimiser: muon
learning_rate: 0.003
trunk_rate: 0.5
early_rate: 0.15
box_weight: 6
map_weight: 1
response_weight: 0.1
contrastive_weight: 0.1
zoom: 1.2
label_minutes: 60
checkpoint_seconds: 60
