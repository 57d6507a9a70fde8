import gzip
import io
import struct

import numpy as np
from PIL import Image

from pipestages.run import Config
from pipestages.tfcompat import tf
from resnet.model import MODEL


def model_of(**settings):
    return MODEL(Config.parse(MODEL.keys, {"dataset": "digits", "model_size": 8, **settings}))


def take(make_dataset, count):
    with tf.Graph().as_default(), tf.Session() as session:
        iterator = tf.data.make_initializable_iterator(make_dataset())
        element = iterator.get_next()
        session.run(iterator.initializer)
        return [session.run(element) for _ in range(count)]


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(256, size=shape).astype(np.uint8)


def idx_bytes(array):
    return b"\0\0\x08" + bytes([array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_idx(folder, images, labels, pack=gzip.compress, name="train-{}-idx{}-ubyte.gz"):
    (folder / name.format("images", 3)).write_bytes(pack(idx_bytes(images)))
    (folder / name.format("labels", 1)).write_bytes(pack(idx_bytes(np.array(labels, np.uint8))))


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(pixels))


def write_records(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image, label in examples:
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(image)
            example.features.feature["image/class/label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
