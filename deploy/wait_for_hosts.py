"""Wait until a Ray cluster has enough hosts. Without an autoscaler, distgp refuses a job that does not fit."""

import argparse
import sys
import time

from distgp.cluster import hosts, runtime
from distgp.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help='the head\'s HOST:PORT, or "auto" on a host of the cluster')
    parser.add_argument("hosts", type=int, help="how many, the head included")
    parser.add_argument("--timeout", type=float, default=1200, help="seconds (default: %(default)s)")
    given = parser.parse_args()
    deadline = time.monotonic() + given.timeout
    try:
        with runtime.connect(given.address):
            while (joined := len(hosts.alive())) < given.hosts:
                if time.monotonic() >= deadline:
                    sys.exit(f"Only {joined} of {given.hosts} hosts joined within {given.timeout:g} seconds.")
                time.sleep(2)
    except InputError as error:
        sys.exit(str(error))
    print(f"Hosts in the cluster: {joined}.")


if __name__ == "__main__":
    main()
