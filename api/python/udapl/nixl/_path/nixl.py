"""Makes `nixl` another name for `udapl.nixl`. Only `udapl-nixl` puts this folder on the path."""

import sys

import udapl.nixl

for _name in ("_api", "_bindings", "_utils", "logging"):
    sys.modules[f"nixl.{_name}"] = sys.modules[f"udapl.nixl.{_name}"]
sys.modules["nixl"] = udapl.nixl
