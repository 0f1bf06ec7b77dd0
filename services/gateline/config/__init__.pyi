from .loader import find_config as find_config
from .loader import load_config as load_config
from .loader import locate_config as locate_config
from .sections import parse_config as parse_config
from .sections import parse_tenant as parse_tenant
