# The method as published: mini-batch SGD. Use with `train --config`.
optimiser: sgd
learning_rate: 0.02
trunk_rate: 0.02
early_rate: 0
weight_decay: 0.0005
