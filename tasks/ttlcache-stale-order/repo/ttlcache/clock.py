"""A clock for tests, which moves only when told to."""


class ManualClock:
    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        if seconds < 0:
            raise ValueError("time cannot run backwards")
        self.now += seconds
