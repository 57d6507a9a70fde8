import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipestages.base.filesystem.paths import as_path, copy_file, files_under
from pipestages.errors import UserError
from resnet.data import cifar, folders, idx, records
from resnet.data.catalogue import open_source
from resnet.data.digits import load_digits
from tests.places import address
from tests.resnet.helpers import encoded, idx_bytes, noise, write_idx, write_image, write_records


def everything(source):
    return source.read(np.arange(len(source)))


def test_the_held_out_digits_are_a_balanced_fifth_that_training_never_sees():
    (train, _), (test, labels) = load_digits("train"), load_digits("test")
    assert (train.shape, test.shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    assert set(np.bincount(labels)) <= {34, 35, 36, 37}
    assert not {image.tobytes() for image in train} & {image.tobytes() for image in test}


@pytest.mark.parametrize(
    "pack, name",
    [(gzip.compress, "train-{}-idx{}-ubyte.gz"), (bytes, "train-{}-idx{}-ubyte.gz"), (bytes, "train-{}.idx{}-ubyte")],
)
def test_idx_files_are_read_whatever_their_packing(tmp_path, pack, name):
    write_idx(tmp_path, noise(3, 5, 4), [2, 0, 9], pack, name)
    images, labels = everything(idx.open_idx(tmp_path, True, 10))
    np.testing.assert_array_equal(images[..., 0], noise(3, 5, 4))
    assert labels.tolist() == [2, 0, 9]


@pytest.mark.parametrize(
    "labels, pack, message",
    [
        ([0, 1], bytes, "2 labels for 3 images"),
        ([0, 10, 1], bytes, "example 2 has the label 10"),
        ([0, 1, 2], lambda data: data[:-1], "declares 60 bytes of data but holds 59"),
        ([0, 1, 2], lambda data: gzip.compress(data)[:-9], "Cannot read .*train-images"),
        ([0, 1, 2], lambda data: b"<html>" + data, "not an IDX file"),
    ],
)
def test_damaged_idx_files_are_refused(tmp_path, labels, pack, message):
    write_idx(tmp_path, noise(3, 5, 4), labels, pack)
    with pytest.raises(UserError, match=message):
        idx.open_idx(tmp_path, True, 10)


@given(place=st.integers(0, 15), byte=st.integers(1, 255))
def test_any_changed_byte_of_an_idx_header_is_noticed(tmp_path_factory, place, byte):
    data = bytearray(idx_bytes(noise(3, 5, 4)))
    data[place] ^= byte
    path = tmp_path_factory.getbasetemp() / "changed"
    path.write_bytes(data)
    with pytest.raises(UserError):
        idx.read_idx(path, 3)


def test_cifar10_reads_five_files_of_colour_planes(tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    images = noise(5, 32, 32, 3)
    for number, image in enumerate(images, 1):
        planes = b"".join(image[..., colour].tobytes() for colour in range(3))
        (folder / f"data_batch_{number}.bin").write_bytes(bytes([number]) + planes)
    read, labels = everything(cifar.open_cifar10(tmp_path, True, 10))
    np.testing.assert_array_equal(read, images)
    assert labels.tolist() == [1, 2, 3, 4, 5]
    (folder / "data_batch_4.bin").unlink()
    with pytest.raises(UserError, match="data_batch_4.bin"):
        cifar.open_cifar10(tmp_path, True, 10)


def test_cifar100_uses_the_fine_label(tmp_path):
    (tmp_path / "test.bin").write_bytes(bytes([3, 77]) + bytes(3072))
    assert everything(cifar.open_cifar100(tmp_path, False, 100))[1].tolist() == [77]
    (tmp_path / "test.bin").write_bytes(bytes(3073))
    with pytest.raises(UserError, match="3074-byte records"):
        cifar.open_cifar100(tmp_path, False, 100)


def test_records_are_read_in_any_order_with_labels_from_zero(tmp_path):
    images = [noise(6 + index, 9, 3, seed=index) for index in range(4)]
    examples = list(zip(map(encoded, images), [1, 1000, 7, 8]))
    for shard, part in enumerate([examples[:3], [], examples[3:]]):
        write_records(tmp_path / f"train-0000{shard}-of-00003", part)
    pictures, labels = records.open_records(tmp_path, True, 1000).read(np.array([3, 0, 1]))
    assert labels.tolist() == [7, 0, 999]
    for picture, index in zip(pictures, [3, 0, 1]):
        np.testing.assert_array_equal(picture, images[index])


@pytest.mark.parametrize(
    "image, label, cut, message",
    [
        (encoded(noise(4, 4, 3)), 0, None, "record 2 has the label 0"),
        (b"words", 1, None, "record 2 is not an image"),
        (encoded(noise(40, 40, 3), "JPEG")[:-200], 1, None, "Cannot read .*record 2"),
        (b"words", 1, -3, "record 2: the file is truncated"),
    ],
    ids=["label", "no image", "half an image", "half a record"],
)
def test_a_damaged_record_is_named(tmp_path, image, label, cut, message):
    path = tmp_path / "validation-00000-of-00001"
    write_records(path, [(encoded(noise(4, 4, 3)), 1), (image, label)])
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(UserError, match=message):
        everything(records.open_records(tmp_path, False, 1000))


def test_a_changed_label_is_caught_by_the_record_s_checksum(tmp_path):
    path = tmp_path / "train-00000-of-00001"
    write_records(path, [(encoded(noise(4, 4, 3)), label) for label in (1, 99)])
    path.write_bytes(path.read_bytes().replace(b"\x0a\x01\x63", b"\x0a\x01\x62"))
    source = records.open_records(tmp_path, True, 1000)
    assert source.read(np.array([0]))[1].tolist() == [0]
    with pytest.raises(UserError, match="record 2 is damaged"):
        source.read(np.array([1]))


def test_a_set_with_missing_record_files_is_refused(tmp_path):
    write_records(tmp_path / "train-00000-of-01024", [(b"", 1)])
    with pytest.raises(UserError, match="1 train files, and their names say 1024"):
        records.open_records(tmp_path, True, 1000)


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_every_format_is_read_from_any_place(tmp_path, kind):
    local, image = tmp_path / "local", noise(32, 32, 3)
    (local / "MNIST/raw").mkdir(parents=True)
    write_idx(local / "MNIST/raw", image[None, ..., 0], [1], name="t10k-{}-idx{}-ubyte.gz")
    (local / "test_batch.bin").write_bytes(b"\1" + image.transpose(2, 0, 1).tobytes())
    write_records(local / "validation-00000-of-00001", [(encoded(image), 2)])
    for name in ("train/a/x.png", "train/b/x.png", "val/b/x.png"):
        write_image(local / name, image)
    folder = address(kind, tmp_path)
    for name in files_under(local):
        copy_file(local / name, as_path(folder) / name)
    for dataset, classes in [("mnist", 10), ("cifar-10", 10), ("imagenet", 10), ("folder", 2)]:
        config = {"dataset": dataset, "data_dir": folder, "num_classes": classes, "class_names": None}
        (picture,), labels = everything(open_source(config, training=False))
        assert labels.tolist() == [1] and np.array_equal(np.asarray(picture)[..., 0], image[..., 0]), dataset
    assert len(everything(folders.open_files([f"{folder}/train/*/*.png", f"{folder}/val"]))[0]) == 3


def lay_out(folder, names):
    for name in names.split():
        write_image(folder / name, noise(4, 4, 3))


@pytest.mark.parametrize(
    "names, evaluated, notice",
    [
        ("Training/a/1.png Training/b/1.jfif Test/b/1.png", 1, ""),
        ("seg_train/a/1.png seg_train/b/1.png seg_test/a/1.png seg_pred/1.png", 1, "seg_pred"),
        ("train/a/1.png train/b/1.png test/1.png", 0, "as training reads train: "),
        ("a/1.png a/2.heic a/Thumbs.db b/1.png", 0, "a/2.heic."),
        ("a/1.png b/1.png loose.png", 0, "in no class's folder"),
        ("train/a/1.png train/e\u0301/1.png val/\xe9/1.png", 1, ""),
    ],
)
def test_folders_as_people_lay_them_out(tmp_path, caplog, names, evaluated, notice):
    lay_out(tmp_path, names)
    classes = folders.class_names(tmp_path)
    assert everything(folders.open_folders(tmp_path, True, classes))[1].tolist() == [0, 1]
    assert len(folders.open_folders(tmp_path, False, classes) or ()) == evaluated
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


@pytest.mark.parametrize("names", ["train/cat.1.png test/1.png", "a/train/1.png a/test/1.png b/train/1.png"])
def test_a_layout_that_would_train_on_the_test_images_is_refused(tmp_path, names):
    lay_out(tmp_path, names)
    with pytest.raises(UserError, match="Lay the images out as train/CLASS"):
        folders.class_names(tmp_path)


def test_linked_folders_are_read_once(tmp_path):
    lay_out(tmp_path, "set/a/1.png elsewhere/2.png")
    (tmp_path / "set/a/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set/a")
    assert len(folders.open_folders(tmp_path / "set", True, ["a"])) == 2


def test_folders_skip_clutter_and_label_evaluation_images_by_the_training_classes(tmp_path):
    clutter = ["train/cat/._a.png", "train/cat/notes.txt", "train/.cache/a.png", "train/__MACOSX/a.png"]
    for name in ["train/cat/a.PNG", "train/dog/a.png", "train/dog/more/b.png", "Val/dog/c.png", *clutter]:
        write_image(tmp_path / name, noise(4, 4, 3))
    names = folders.class_names(tmp_path)
    assert names == ["cat", "dog"]
    assert everything(folders.open_folders(tmp_path, True, names))[1].tolist() == [0, 1, 1]
    assert everything(folders.open_folders(tmp_path, False, names))[1].tolist() == [1]
    write_image(tmp_path / "Val/dogs/c.png", noise(4, 4, 3))
    with pytest.raises(UserError, match="Did you mean 'dog'"):
        folders.open_folders(tmp_path, False, names)


def test_a_class_may_be_called_train(tmp_path):
    for name in ["bus/a.png", "train/a.png"]:
        write_image(tmp_path / name, noise(4, 4, 3))
    assert folders.class_names(tmp_path) == ["bus", "train"]
    assert folders.open_folders(tmp_path, False, ["bus", "train"]) is None


def test_files_to_label_may_be_files_folders_or_patterns(tmp_path):
    paths = [tmp_path / name for name in ("[1].png", "a/x.png", "b/y.png")]
    for path in paths:
        write_image(path, noise(4, 4))
    found = folders.open_files([str(paths[0]), str(tmp_path / "a"), str(tmp_path / "b" / "*")])
    assert found.paths == list(map(str, paths))
    with pytest.raises(UserError, match="absent.png"):
        folders.open_files([str(tmp_path / "absent.png")])
