"""The back ends that build models: timm, transformers, and the user's own function.

Code outside this package asks a back end what it can do, and never which one it is.
"""

from tasks.models.backends.base import Backend, Config
from tasks.models.backends.function import FunctionBackend, names_function
from tasks.models.backends.timm_models import TimmBackend, is_timm_name
from tasks.models.backends.transformers_models import TransformersBackend

BACKENDS: dict[str, Backend] = {cls.name: cls() for cls in (TimmBackend, TransformersBackend, FunctionBackend)}
DEFAULT_BACKEND = TimmBackend.name


def choose_backend(arch: str, config: Config) -> tuple[Backend, str]:
    """Return the back end and the architecture for a sweep file's `arch` and the config.json beside the weights.

    A function always counts. A timm name counts unless the config is for another back end. Any other `arch` is only
    the model's name, and the config decides.
    """
    described = config.get("architecture", arch)
    if names_function(arch):
        return BACKENDS[FunctionBackend.name], arch
    if "backend" in config:
        return BACKENDS[config["backend"]], described
    if not is_timm_name(arch):
        arch = described
    return BACKENDS[FunctionBackend.name if ":" in arch else DEFAULT_BACKEND], arch
