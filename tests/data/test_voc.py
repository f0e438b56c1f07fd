import pytest

from ovwsod_jax.data.voc import read_voc
from ovwsod_jax.errors import UserError
from tests.support import write_image

XML = """<annotation>
<object><name> dog </name><difficult>1</difficult>
  <bndbox><ymax>20</ymax><xmax>30.5</xmax><xmin>1</xmin><ymin>2</ymin></bndbox></object>
<object><name>person</name>
  <part><name>head</name><bndbox><xmin>7</xmin><ymin>7</ymin><xmax>8</xmax><ymax>8</ymax></bndbox></part>
  <bndbox><xmin>9</xmin><ymin>5</ymin><xmax>5</xmax><ymax>9</ymax></bndbox></object>
</annotation>"""


@pytest.fixture
def read(tmp_path):
    def read(listed, **annotations):
        for name in "ab":
            write_image(tmp_path / f"JPEGImages/{name}.jpg")
        for folder in ("Annotations", "ImageSets/Main"):
            (tmp_path / folder).mkdir(parents=True)
        for name, text in annotations.items():
            (tmp_path / f"Annotations/{name}.xml").write_text(text)
        (tmp_path / "ImageSets/Main/val.txt").write_text(listed)
        return read_voc(tmp_path / "ImageSets/Main/val.txt")

    return read


def test_tags_and_boxes(read):
    dataset = read("\ufeffa \r\n\r\nb", a=XML, b="<annotation/>")
    assert [record.tags for record in dataset.records] == [("dog", "person"), ()]
    assert dataset.tagged == dataset.records[:1]
    objects = dataset.read_objects(dataset.records[0])
    assert objects.boxes.tolist() == [[0, 1, 30.5, 20], [4, 4, 9, 9]]
    assert objects.difficult.tolist() == [True, False]


def test_tags_need_no_readable_box(read):
    dataset = read("a", a=XML.replace("30.5", "wide"))
    assert dataset.classes == ("dog", "person")
    with pytest.raises(UserError, match="object 1: <xmax> is 'wide'"):
        dataset.read_objects(dataset.records[0])


def test_a_list_without_annotations(read):
    assert read("a\nb").read_objects is None


@pytest.mark.parametrize(
    ("listed", "xml", "message"),
    [
        ("a\nb", XML, r"1 images .* no annotation, such as .*b\.xml"),
        ("a -1", XML, "line 1: this is one class's list"),
        ("a", XML[:50], "not readable XML"),
        ("a", XML.replace(" dog ", ""), "object 1: it has no <name>"),
    ],
)
def test_mistakes_are_named(read, listed, xml, message):
    with pytest.raises(UserError, match=message):
        read(listed, a=xml)
