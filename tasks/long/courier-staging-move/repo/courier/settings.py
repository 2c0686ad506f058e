"""Settings for each environment."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    label_host: str
    label_port: int
    attempts: int = 3
    pause_s: float = 0.5

    @property
    def label_url(self):
        return f"http://{self.label_host}:{self.label_port}/labels"


ENVIRONMENTS = {
    "local": Settings("localhost", 8000, attempts=1),
    "staging": Settings("localhost", 9100),
}


def settings_for(name):
    if name not in ENVIRONMENTS:
        raise KeyError(f"no environment is called {name}")
    return ENVIRONMENTS[name]
