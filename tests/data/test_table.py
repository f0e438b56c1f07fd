import pytest

from ovwsod_jax.data.sources import read_dataset
from ovwsod_jax.errors import UserError
from tests.support import write_image


@pytest.fixture
def read(tmp_path):
    for i, name in enumerate(["a.jpg", "sub/é b.png", "c.jpg"]):
        write_image(tmp_path / name, seed=i)

    def read(text, name="tags.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        dataset = read_dataset(str(tmp_path / name), tmp_path)
        return [(r.path.relative_to(tmp_path).as_posix(), r.tags) for r in dataset.records]

    return read


@pytest.mark.parametrize(
    "text",
    [
        'image,tags\na.jpg,"cat,hot dog"\nsub/é b.png,cat\nc.jpg,\n',
        "image,tags\na.jpg,cat,hot dog\nsub/é b.png,cat\nc.jpg",
        '\ufeffImage;TAGS\r\na.jpg;"cat; hot dog"\r\n;\r\nsub\\é b.png;cat\r\nc.jpg;\r\n',
        "My photos,,\n\nnote, tags , image \nx,CAT | hot  dog, a.jpg \n,cat,sub/é b.png\n,,c.jpg\n",
        "image\ttags\ra.jpg\thot dog\rsub/é b.png\tcat\r./a.jpg\tCat\rc.jpg\t\r",
        'image,tags\na.jpg,"cat\nhot dog"\nimage,tags\nsub/é b.png,cat\nc.jpg,\n',
        "image,tags\na.jpg,\"['cat', 'hot dog']\"\nsub/é b.png,['cat']\nc.jpg,[]\n",
    ],
)
def test_ways_of_saving_one_table(read, text):
    assert read(text) == [("a.jpg", ("cat", "hot dog")), ("sub/é b.png", ("cat",)), ("c.jpg", ())]


def test_json_lines(read):
    text = '{"image": "a.jpg", "tags": ["dog", "cat"]}\n\n{"Image": "c.jpg", "tags": "cat"}\n'
    assert read(text, "tags.jsonl") == [("a.jpg", ("cat", "dog")), ("c.jpg", ("cat",))]
    with pytest.raises(UserError, match="line 4: expected an object"):
        read(text + '{"image": "a.jpg"}', "tags.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,labels\na.jpg,cat\n", "no header row"),
        ("image,tags\n", "lists no images"),
        ("image,tags\na.jpg,cat\nd.jpg,cat\n", r"1 of the 2 images .*no image .*d\.jpg"),
        ("image,tags\n,cat\n", "line 2: there are tags but no image"),
        ("tags,image\ncat,dog,a.jpg\n", "line 2: more cells than columns"),
        ("image,tags,caption\na.jpg,cat,dog,Pets\n", "line 2: more cells than columns"),
        ('image,tags\na.jpg,"cat\nc.jpg,dog\n', "not closed"),
        ("image,tags\ntags.csv,cat\n", "cannot read the image"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_another_encoding_is_refused(read):
    with pytest.raises(UserError, match="save it again as UTF-8"):
        read("image,tags\na.jpg,café\n", encoding="cp1252")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'image,caption\na.jpg,"A cat, a dog; both"\nc.jpg,\na.jpg,Two\n'),
        ("a.csv", "Image,Caption\r\na.jpg,A cat, a dog; both\r\na.jpg, Two \r\nc.jpg\r\n"),
        ("a.csv", 'caption;image;caption\n"A cat,\na dog; both";a.jpg;Two\n;c.jpg;\n'),
        (
            "a.jsonl",
            '{"image": "a.jpg", "captions": ["A cat, a dog; both", "Two"]}\n'
            '{"image": "c.jpg", "caption": null}',
        ),
    ],
)
def test_captions(read, tmp_path, name, text):
    read(text, name)
    records = read_dataset(str(tmp_path / name), tmp_path).records
    assert [record.captions for record in records] == [("A cat, a dog; both", "Two"), ()]
