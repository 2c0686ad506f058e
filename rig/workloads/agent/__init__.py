"""mini-swe-agent's loop and prompt, around a model and an environment of ours."""

import rig.workloads.mini  # noqa: F401
