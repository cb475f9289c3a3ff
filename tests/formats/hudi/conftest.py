import pytest


@pytest.fixture
def format():
    return "hudi"
