"""DashAttention and DIAL: Triton on NVIDIA GPUs, C++ on CPUs, and torch everywhere else."""

from interp_kernels._backends import Backend, last_backend
from interp_kernels._dash_attention.api import dash_attention, dash_routing
from interp_kernels._dash_attention.cache import SummaryCache
from interp_kernels._dash_attention.routing import Routing
from interp_kernels._dial.api import dial, dial_bound
from interp_kernels._errors import KernelError, KernelWarning

__all__ = [
    "Backend",
    "KernelError",
    "KernelWarning",
    "Routing",
    "SummaryCache",
    "dash_attention",
    "dash_routing",
    "dial",
    "dial_bound",
    "last_backend",
]
