import pytest

from tests.support.users import ENFORCING, User


@pytest.fixture(params=ENFORCING)
def user(request, tmp_path_factory):
    # A short name: a loader's worker makes a socket in TMPDIR, whose path cannot pass 107 bytes.
    return User(tmp_path_factory.mktemp("user"), request.param)
