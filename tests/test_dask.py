"""examples/dask_cluster.py, on two real workers.

Dask looks for its own address by a route to a public host, so it gets a network with only loopback.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

from tests.support.docs import ROOT
from tests.support.media_jobs import MODEL_TYPE
from tests.support.servers import running
from tests.support.shards import assert_outcomes, png, write_parquet

ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
ENVIRONMENT = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin", "CUDA_VISIBLE_DEVICES": ""}
ROWS, PARTITIONS = 400, 50


def test_a_worker_that_is_killed_on_the_way_costs_no_row(checkpoint, tmp_path):
    if not find_spec("distributed"):  # importing it would change this process's errors and logging
        pytest.skip("needs Dask")
    pq = pytest.importorskip("pyarrow.parquet")
    if subprocess.call(["env", *ISOLATED, "true"], env=os.environ | ENVIRONMENT):
        pytest.skip("needs a network namespace: unshare, iproute2 and user namespaces")
    wanted = [row % 11 if row != 77 else "cut short" for row in range(ROWS)]
    cells = [{"bytes": png(0)[:200] if row == 77 else png(row % 11)} for row in range(ROWS)]
    columns = {"id": range(ROWS), "image": cells, "caption": [f"row {n}" for n in range(ROWS)]}
    write_parquet(tmp_path / "in/a.parquet", columns, row_group_size=ROWS // PARTITIONS)
    out, log = tmp_path / "out", tmp_path / "log"
    example = [ROOT / "examples/dask_cluster.py", checkpoint(MODEL_TYPE), tmp_path / "in", out]
    with running([*ISOLATED, sys.executable, *example], ENVIRONMENT, log) as job:
        deadline = time.monotonic() + 300
        while not list(out.glob("*.parquet")):
            assert job.poll() is None, log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        workers = []
        for process in psutil.Process(job.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                workers += [process] * ("spawn_main" in " ".join(process.cmdline()))
        assert len(workers) == 2
        max(workers, key=lambda worker: worker.cpu_times().user).kill()
        assert len(os.listdir(out)) < PARTITIONS
        assert job.wait(300) == 1, log.read_text()
    assert "was killed by signal 9" in log.read_text() or "Restarting worker" in log.read_text()
    assert f"encoded {ROWS - 1} of {ROWS} rows" in log.read_text()
    table = pq.read_table(out).to_pydict()
    assert list(table) == ["id", "caption", "result", "error"]
    assert (table["id"], table["caption"]) == (list(range(ROWS)), columns["caption"])
    assert_outcomes(table["result"], table["error"], wanted)
