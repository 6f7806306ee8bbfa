# Pretraining on COCO from the ImageNet backbone, for a GPU: dense weights. See models/README.md.
init: trunk
prune: false
size: 416
sizes: [416]
epochs: 60
batch_size: 192
compile: true
optimiser: muon
learning_rate: 0.004
trunk_rate: 0.4
early_rate: 0.1
box_weight: 6
map_weight: 8
zoom: 1.2
label_minutes: 60
checkpoint_seconds: 60
cpu_int8: []
