# A larger student, to serve as a teacher of classes that no public model knows.
# Train it on your labels, at a larger --size than the robot's, and then name its run directory as --teacher.
init: trunk
widths: [96, 128, 192]
head_width: 128
head_depth: 2
early_rate: 0.1
prune: false
cpu_int8: []
