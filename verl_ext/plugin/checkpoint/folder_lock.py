"""One live job for each run's folder.

The lock is a lease that its holder renews. ``flock`` would not do: Lustre and NFS can be mounted so that it holds on
one node only, and the lock of a lost node can outlast that node's job.
"""

import os
import time
from pathlib import Path

from filelock import SoftFileLease, Timeout

from verl_ext.errors import ExtError

LOCK = "verl_ext.lock"
LEASE_SECONDS = 30.0
"""How long a holder on another node must be silent to count as dead. All jobs must agree on it."""
RENEWAL_SECONDS = 2.0


class FolderLock:
    def __init__(self, root: Path) -> None:
        self._path = root / LOCK
        self._lease = SoftFileLease(
            self._path, lease_duration=LEASE_SECONDS, heartbeat_interval=RENEWAL_SECONDS, thread_local=False
        )

    def take(self) -> None:
        try:
            self._lease.acquire(timeout=LEASE_SECONDS + 3 * RENEWAL_SECONDS, poll_interval=RENEWAL_SECONDS / 4)
        except Timeout:
            raise self._in_use() from None
        except OSError as error:
            raise ExtError(f"Can't write to trainer.default_local_dir={self._path.parent}: {error}") from None

    def release(self) -> None:
        self._lease.release()

    def confirm(self) -> None:
        """Before writing. A job that was suspended or cut off may have been taken for dead."""
        owner = self._lease.owner
        if not self._path.exists() or (owner is not None and owner.token != self._lease.token):
            raise ExtError(
                f"{self._path} was removed, or taken by another job while this one was silent. This job stops, so that "
                "two don't write to one folder. Start it again if no other is running."
            )
        if self._lease.compromise:  # the file system failed for a while, and renewal has ended
            self.release()
            self.take()

    def refuse_if_renewed(self) -> None:
        """An early answer that writes nothing. Only ``take`` can tell that a holder is dead."""
        first, deadline = self._renewed_at(), time.monotonic() + 3 * RENEWAL_SECONDS
        while first is not None and time.time() - first < LEASE_SECONDS and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            if self._renewed_at() not in (first, None):
                raise self._in_use()

    def _renewed_at(self) -> float | None:
        try:
            with open(self._path, "rb") as file:  # NFS answers a bare stat from its cache
                return os.fstat(file.fileno()).st_mtime
        except OSError:
            return None

    def _in_use(self) -> ExtError:
        owner = self._lease.owner
        holder = f" (process {owner.pid} on {owner.hostname})" if owner else ""
        return ExtError(
            f"{self._path.parent} is in use by a live job{holder}. Wait for that one to end, or give this run its own "
            "trainer.experiment_name or trainer.default_local_dir."
        )
