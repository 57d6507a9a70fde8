import numpy as np
import pytest

from pipestages.run import Mode
from pipestages.tfcompat import tf
from resnet.data.digits import load_digits
from resnet.data.mixing import Mixing
from resnet.data.preprocess import Crops, Random, WholeImages, _random_box
from tests.resnet.helpers import model_of, noise, take, write_image


@pytest.fixture(params=["digits", "photos", "generated"])
def settings(request, tmp_path):
    if request.param == "photos":
        for index in range(5):
            write_image(tmp_path / "ab"[index % 2] / f"{index}.png", noise(20, 30, 3, seed=index))
        return {"dataset": "folder", "data_dir": str(tmp_path), "model_size": 10, "image_size": 8, "mixup_alpha": 0.2}
    return {"generated_data": request.param == "generated", "cutmix_lambda": 0.75}


def test_a_stream_that_starts_late_goes_on_as_the_whole_one_does(settings):
    whole = take(lambda: model_of(micro_batch_size=2, **settings).train_data(0), 11)
    late = take(lambda: model_of(micro_batch_size=2, **settings).train_data(8), 3)
    other = take(lambda: model_of(micro_batch_size=2, seed=1, **settings).train_data(8), 1)
    np.testing.assert_equal(late, whole[8:])
    assert not np.array_equal(other[0]["image"], late[0]["image"])
    assert not np.array_equal(late[0]["image"], late[1]["image"])


def test_evaluation_sees_each_example_once_in_order_and_unaugmented():
    images, labels = load_digits("test")
    (batch,) = take(lambda: model_of().examples(Mode.EVAL).dataset.batch(1000), 1)
    with tf.Graph().as_default(), tf.Session() as session:
        expected = session.run(tf.image.per_image_standardization(images.astype(np.float32)))
    np.testing.assert_array_equal(batch["label"], labels)
    np.testing.assert_allclose(batch["image"], expected, atol=1e-5)


def test_whole_images_are_flipped_and_shifted_in_every_way_and_no_other():
    image, preprocess = noise(1, 4, 4, 3), WholeImages(4, 3, flip=True, padding=1)
    padded = np.pad(preprocess(image, None)[0], [(1, 1), (1, 1), (0, 0)])
    shifts = [padded[top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    expected = {view.tobytes() for shift in shifts for view in (shift, shift[:, ::-1])}
    assert {result.tobytes() for result in preprocess(image.repeat(400, 0), Random(0))} == expected


@pytest.mark.parametrize("normalise", [False, True])
def test_evaluation_crops_the_middle_and_centres_the_colours(normalise):
    image = np.zeros((256, 320, 3), np.uint8)
    image[16:240, 48:272] = middle = noise(224, 224, 3)
    expected = middle - np.array([123.68, 116.78, 103.94])
    if normalise:
        expected = (middle / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(Crops(224, True, normalise)([image], None)[0], expected, atol=1e-4)


def test_random_crops_span_the_stated_areas_and_shapes():
    random = Random(0)
    left, top, right, bottom = np.array([_random_box(400, 400, random) for _ in range(2000)]).T
    area, aspect = (right - left) * (bottom - top) / 400**2, (right - left) / (bottom - top)
    assert min(left.min(), top.min()) == 0 and max(right.max(), bottom.max()) == 400
    assert 0.049 < area.min() < 0.06 and area.max() > 0.95
    assert 0.74 < aspect.min() < 0.76 and 1.32 < aspect.max() < 1.35


@pytest.mark.parametrize("mixing", [Mixing(5, mixup_alpha=1.0), Mixing(5, cutmix_lambda=0.75), Mixing(5, 1.0, 0.75)])
def test_mixed_labels_are_each_image_s_share_of_the_pixels(mixing):
    labels = np.array([4, 0, 2, 1], np.int32)
    images = np.eye(5, dtype=np.float32)[labels][:, None, None] * np.ones((1, 8, 8, 1), np.float32)
    mixed, weights = mixing(images, labels, Random(0))
    np.testing.assert_allclose(mixed.mean(axis=(1, 2)), weights, atol=1e-6)
    assert weights.dtype == np.float32 and weights.max() < 1
