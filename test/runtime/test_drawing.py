import numpy as np
import pytest

from kd_vision.runtime.detections import Detections
from kd_vision.runtime.drawing import SHEET_WIDTH, create_contact_sheet


@pytest.mark.parametrize(("width", "height"), [(1242, 375), (3840, 2160), (480, 640)])
def test_contact_sheet_tiles_images_and_scales_their_boxes(width, height):
    image = np.zeros((height, width, 3), np.uint8)
    box = np.float32([[0.25, 0.5, 0.75, 0.75]]) * (width, height, width, height)
    detections = Detections(box, np.float32([0.9]), np.array([0]), np.array(["cat"]))

    sheet = create_contact_sheet([(image, detections)] * 2)

    assert sheet.shape[1] <= SHEET_WIDTH
    assert sheet.shape[1] / len(sheet) == pytest.approx(2 * width / height, rel=0.01)
    columns = np.flatnonzero(sheet[round(0.6 * len(sheet))].any(1))
    assert set(np.round(8 * columns / sheet.shape[1], 1)) == {1, 3, 5, 7}
