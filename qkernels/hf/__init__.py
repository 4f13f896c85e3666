"""qkernels inside transformers. Importing this registers it with transformers' ``from_pretrained``.

``import qkernels`` alone imports neither this package nor transformers; the first use of ``qk.hf`` does.
"""

from qkernels.hf import quantizer as quantizer
from qkernels.hf.cache import QuantizedCache
from qkernels.hf.config import QKernelsConfig

__all__ = ["QKernelsConfig", "QuantizedCache"]
