import pytest
from support.models import random_reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    random_reference("qwen2").save_pretrained(folder)
    return folder
