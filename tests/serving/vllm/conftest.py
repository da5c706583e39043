"""vLLM on this machine's CPU alone. Without vLLM, these tests aren't collected."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("vllm"):
    kernels = str(Path(__file__).with_name("kernels"))
    sys.path.append(kernels)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), kernels])),
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_TARGET_DEVICE="cpu",
        CUDA_VISIBLE_DEVICES="",
        TRITON_INTERPRET="1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        SIDEVOCAB_VLLM='{"capacity": 200}',  # The interpreter's time grows with the vocabulary.
    )
else:
    collect_ignore_glob = ["*.py"]
