"""Start granian with the pickled settings in BENCH_GRANIAN, importing nothing of Merganser."""

import os
import pickle
import sys

from granian import Granian

if __name__ == "__main__":
    settings = pickle.loads(bytes.fromhex(os.environ["BENCH_GRANIAN"]))
    Granian(sys.argv[1], **{**settings, "address": "127.0.0.1", "port": int(sys.argv[2])}).serve()
