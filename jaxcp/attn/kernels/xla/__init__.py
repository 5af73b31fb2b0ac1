"""Flash attention in plain JAX, which runs on CPUs and on any other platform."""

from jaxcp.attn.kernels.xla.kernel import XlaKernel
from jaxcp.kernels.operation import Backend

BACKENDS = {
    "xla": Backend(
        obstacle=lambda *_: None,
        make=lambda _, settings: XlaKernel(settings.key_gradients.block_own) if settings else XlaKernel(),
        variations=lambda setting, _: ({"block_own": n} for n in (setting.block_own // 2, 2 * setting.block_own)),
        tuned_programs=("key_gradients",),
    )
}
