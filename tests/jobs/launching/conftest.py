import pytest

from tests.support.machines import NAMESPACES
from tests.support.users import User


@pytest.fixture
def user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("user"), NAMESPACES)
