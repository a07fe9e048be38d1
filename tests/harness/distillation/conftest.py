import pytest
from PIL import Image

from tests.support import models


@pytest.fixture(scope="module")
def class_directory(tmp_path_factory):
    """A directory of 20 images in two classes that differ in color."""
    directory = tmp_path_factory.mktemp("photos")
    for index in range(20):
        color = ("red", "blue")[index % 2]
        (directory / color).mkdir(exist_ok=True)
        image = Image.blend(models.create_image(90, 70, index), Image.new("RGB", (90, 70), color), 0.3)
        image.save(directory / color / f"{index}.JPG")
    return directory
