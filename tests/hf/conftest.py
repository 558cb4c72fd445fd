import pytest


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
