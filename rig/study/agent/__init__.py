"""mini-swe-agent's loop and prompt, around a model and an environment of ours."""

import rig.core.mini  # noqa: F401
