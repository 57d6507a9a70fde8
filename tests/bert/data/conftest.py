import pytest

from bert import data

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *'.,?"[]', "play", "##ing", "cafe", "sep", "the"]
TOKENS += [f"w{number}" for number in range(100)]


def words(start, stop):
    return " ".join(f"w{number}" for number in range(start, stop))


def spell(ids):
    return " ".join(TOKENS[number] for number in ids)


def take(build, count):
    """The first `count` elements of the dataset that `build` makes."""
    from pipestages.tfcompat import tf

    with tf.Graph().as_default(), tf.Session() as session:
        iterator = tf.data.make_initializable_iterator(build().batch(count))
        session.run(iterator.initializer)
        return session.run(iterator.get_next())


@pytest.fixture(scope="session")
def vocab_file(tmp_path_factory):
    pytest.importorskip("tokenizers")
    path = tmp_path_factory.mktemp("vocabulary") / "vocab.txt"
    path.write_text("\n".join(TOKENS) + "\n")
    return path


@pytest.fixture(scope="session")
def tokenizer(vocab_file):
    return data.Tokenizer(vocab_file)
