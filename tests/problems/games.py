"""Small Gymnasium environments, which workers can import."""

import os
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Slide(gymnasium.Env):
    """Push a point to `goal`. It ends beyond 3, and may `fail` when it has lived for so long."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,))
    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, goal=0.0, fail=None, lasts=np.inf):
        self.goal, self.fail, self.lasts = goal, fail, lasts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-1, 1), 0
        return np.float32([self.x, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.lasts -= 1
        if self.lasts < 0:
            os._exit(3) if self.fail == "crash" else 1 / 0
        self.x, self.time = self.x + 0.5 * float(action[0]), self.time + 1
        observation = np.float32([self.x, self.time / 10])
        return observation, -abs(self.x - self.goal), abs(self.x) > 3, False, {"x": self.x}

    def render(self):
        return np.full((40, 200, 3), self.time % 256, np.uint8)


class Shop(gymnasium.Env):
    """One step, with every kind of observation, and a mask that forbids the best choices."""

    observation_space = spaces.Dict(
        day=spaces.Discrete(3, start=1),
        goods=spaces.Tuple([spaces.Box(0, 50, (2,)), spaces.MultiDiscrete([2, 2])]),
        action_mask=spaces.MultiBinary(5),
    )
    action_space = spaces.MultiDiscrete([3, 2], start=[10, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        day, prices = self.np_random.integers(1, 4), self.np_random.uniform(0, 50, 2)
        goods = np.float32(prices), np.array([0, 1])
        self.seen = {"day": day, "goods": goods, "action_mask": np.int8([1, 1, 0, 1, 1])}
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action) and action[0] != 12
        return self.seen, action.sum() - 10, True, False, {}
