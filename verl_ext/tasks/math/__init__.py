"""The parts of the math reward, whose public name is ``verl_ext.tasks.math_reward``."""
