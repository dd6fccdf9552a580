import pytest

from tests.support.users import ENFORCING, User


@pytest.fixture(params=ENFORCING)
def user(request, tmp_path):
    return User(tmp_path, request.param)
