import pytest

from tests.trainer import scripts


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    scripts.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder
