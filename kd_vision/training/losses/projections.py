"""Training-only projections from the student's features to the teacher's."""

from torch import nn

from kd_vision.training.labeling.feature_pca import FEATURE_MAP_CHANNELS


class Projections(nn.Module):
    def __init__(self, student_width: int, object_width: int) -> None:
        super().__init__()
        self.to_object_features = nn.Linear(student_width, object_width)
        self.to_feature_map = nn.Linear(student_width, FEATURE_MAP_CHANNELS)
        # Small initial weights limit the gradient that random targets send into a trained student.
        nn.init.normal_(self.to_feature_map.weight, std=0.01)
        nn.init.zeros_(self.to_feature_map.bias)
