"""The process that holds a private Ray instance. It prints the port, and ends Ray once its input gives a line or ends.

So the instance takes its settings from an environment of its own, and ends with the job, even with one that is killed.
"""

import logging
import os
import shutil
import sys

import ray

if __name__ == "__main__":
    try:
        ray.init(
            "local",
            num_cpus=int(sys.argv[1]),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        print(ray.get_runtime_context().gcs_address.rpartition(":")[2], flush=True)
        sys.stdin.readline()
    finally:
        ray.shutdown()
        shutil.rmtree(os.environ["RAY_TMPDIR"], ignore_errors=True)
