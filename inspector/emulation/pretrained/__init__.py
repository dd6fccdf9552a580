"""transformers' `from_pretrained` without the weights, which an emulated GPU has no use for.

transformers' own loader still runs, so its options work and it allocates on the GPU as usual.
`loader` gives it the tensors from `checkpoints`, of which the large ones are `placeholders`.
`propagation` puts their conversions off, and `on_demand` runs those for a model that the CPU uses.
"""

from __future__ import annotations

import functools
from types import ModuleType

from inspector.patching.imports import when_imported


@functools.cache
def load_shapes_only() -> None:
    """From now on `from_pretrained` downloads no weights, and reads only what the CPU uses.

    It holds for this process, and cannot be undone. It imports neither torch nor transformers.
    """
    when_imported("transformers.modeling_utils", _install)


def _install(modeling_utils: ModuleType) -> None:
    from inspector.emulation.pretrained import loader

    loader.install(modeling_utils)
