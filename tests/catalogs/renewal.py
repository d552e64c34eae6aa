"""A file that is open while its credentials end, for any object store."""

import numpy as np

from iceberg_orchestrate.storage.files import Storage

_PART = np.random.default_rng(0).bytes(30 << 20)


def require_open_files_go_on(location, properties, logins, revoke):
    """`logins` gives the properties of one login after another, and `revoke` has the store refuse one from then on."""
    current = [next(logins)]
    storage = Storage(properties, lambda _: current[0])

    def renew():
        revoke(current.pop())
        current.append(next(logins))

    with storage.open_output(location) as file:
        for _ in range(4):  # stores take parts of up to 50 MiB, so this makes three
            file.write(_PART)
            renew()
    with storage.open_input(location, 4 * len(_PART)) as file:
        for _ in range(4):
            renew()
            assert file.read(len(_PART)) == _PART
        assert file.read(1) == b""
