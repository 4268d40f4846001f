"""What `detect` makes of masks and key points, and `embed` of several embeddings."""

import math

import numpy as np
import pytest
from helpers import judged, normal

from ge_emu.analysis.tasks.base import Trial
from ge_emu.analysis.tasks.detect import Detect

F = np.float32


def anchors(others):
    """A YOLOv8 head of one class. Only the first of its 60 boxes, 0, 0 to 32, 32, is confident."""
    rows = np.tile(F([16, 16, 32, 32, 0.01, *others]), (60, 1))
    rows[0, 4] = 0.9
    return rows.T[None].copy()


def test_masks_are_compared_inside_their_boxes():
    prototypes = np.full((1, 2, 16, 16), -1, F)
    prototypes[0, 0, :4] = 1
    want = {"rows": anchors([3, -2]), "prototypes": prototypes}
    want["prototypes"][0, 1] = 0

    def figures(rows=want["rows"], prototypes=prototypes):
        feeds = {"images": np.zeros((1, 3, 64, 64), F)}
        trial = Trial(feeds, want, {"rows": rows, "prototypes": prototypes}, None, None)
        return Detect().metrics(Detect().observe(trial, Detect().readings(feeds, want)[0]))

    assert figures(prototypes=np.roll(prototypes, 1, 2))["mask_iou"] == 3 / 5
    outside = prototypes.copy()
    outside[..., 8:] *= -1
    assert figures(prototypes=outside)["mask_iou"] == 1
    background = want["rows"].copy()
    background[0, 5:, 1:] = 0
    assert judged("detect", (want, want | {"rows": background})).passed
    one_box = want["rows"].copy()
    one_box[0, 5, 0] = -3
    result = judged("detect", (want, want | {"rows": one_box}))
    assert not result.passed and result.task["mask_iou"] == 0
    empty = want | {"prototypes": -np.abs(prototypes)}  # with no mask, the default verdict decides
    assert not judged("detect", (empty, empty | {"prototypes": 2 * empty["prototypes"]})).passed


@pytest.mark.parametrize("points", [[10, 12, 0.9, 20, 25, 0.8], [10, 12, 20, 25, 5, 30]])
def test_one_key_point_of_one_box_counts(points):
    want = anchors(points)
    moved = want.copy()
    moved[0, 5, 0] += 3.2
    result = judged("detect", (want, moved))
    assert not result.passed and f"{2 if 0.9 in points else 3} key points" in result.verdict
    assert result.task["keypoint_similarity"] == pytest.approx(math.exp(-0.5), abs=0.01)
    background = want.copy()
    background[0, 5, 1:] = 300
    assert judged("detect", (want, background)).passed


def test_a_hidden_point_may_move_but_not_show():
    want = anchors([10, 12, 0.9, 20, 25, 0.1])
    assert judged("detect", (want, anchors([10, 12, 0.9, 2, 2, 0.1]))).passed
    result = judged("detect", (want, anchors([10, 12, 0.9, 20, 25, 0.6])))
    assert not result.passed and result.task["visibility_change"] == pytest.approx(0.5, abs=0.01)


def test_each_embedding_is_scored():
    vectors = np.eye(16, dtype=F)
    want = {
        "logits_per_image": normal(2, 16),
        "text_embeds": vectors[:1],
        "image_embeds": vectors[1:2],
    }
    assert judged("embed", (want, want | {"image_embeds": 2 * vectors[1:2]})).passed
    result = judged("embed", (want, want | {"image_embeds": vectors[1:2] + vectors[2:3]}))
    assert not result.passed and result.task["text_embeds:min_cosine"] == 1
    assert result.task["min_cosine"] == pytest.approx(math.sqrt(0.5))
    assert not judged("embed", (want, want | {"logits_per_image": 2 * normal(2, 16)})).passed
    named = judged("embed", (want, want), task_options={"output": "logits_per_image,text_embeds"})
    assert "'logits_per_image', 'text_embeds' as a vector" in named.verdict
