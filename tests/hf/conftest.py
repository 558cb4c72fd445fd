import pytest
from forcing import runner_forced


@pytest.fixture(autouse=True)
def tiny_models_take_the_runner():
    with runner_forced():
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny checkpoint of this class, with its tokenizer."""
    from hf_models import save

    folders = {}

    def folder_of(kind):
        if kind not in folders:
            folders[kind] = str(save(kind, tmp_path_factory.mktemp(kind)))
        return folders[kind]

    return folder_of
