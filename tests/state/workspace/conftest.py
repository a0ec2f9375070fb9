import shutil

import pytest

import turnfold


@pytest.fixture
def sandbox(tmp_path):
    (folder := tmp_path / "sandbox").mkdir()
    return folder


@pytest.fixture
def conversation(sandbox):
    conversation = turnfold.open(store=":memory:")
    conversation.workspace.update_sandbox(folder=sandbox)
    return conversation


@pytest.fixture
def workspace(conversation):
    return conversation.workspace


@pytest.fixture
def upload(workspace, tmp_path):
    """Registers a real file and copies it into the sandbox, as a caller would."""

    def upload(name, content, **record):
        source = tmp_path / f"incoming{len(list(tmp_path.iterdir()))}"
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        (path,) = workspace.update_uploaded_files([{"filename": name, "source": source, **record}])
        shutil.copy(source, path)
        return path

    return upload
