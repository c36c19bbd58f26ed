"""Soft actor-critic, with twin critics and a learned temperature. Its buffers hold all that a resumed run needs."""

import copy
import math

import torch
from torch import Tensor, nn

from .environment import EPISODE_LENGTH, Environment

HIDDEN_SIZE = 96
BATCH_SIZE = 128
ENVIRONMENT_COUNT = 16
REPLAY_STEP_COUNT = 1000
DISCOUNT = 0.9
TARGET_RATE = 0.02
INITIAL_TEMPERATURE = 0.02
LOG_SCALE_RANGE = -5.0, 1.0
TARGET_ENTROPY = -1 - math.log(2)  # for each queue: the usual -1, on [0, 1] and not on [-1, 1]
PENALTY = 1.0  # the cost of a unit of excess over a limit


def build_network(input_size: int, output_size: int) -> nn.Module:
    hidden = nn.Linear(input_size, HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(HIDDEN_SIZE, output_size))


class Critics(nn.ModuleList):
    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """`(batch, 2)`. The action is scaled to about the range of the state."""
        inputs = torch.cat([state, 4 * action - 1], 1)
        return torch.cat([critic(inputs) for critic in self], 1)


class Agent(nn.Module):
    def __init__(self, environment: Environment, head: nn.Module):
        super().__init__()
        state_size, action_size = environment.state_size, environment.queue_count
        self.environment, self.head, self.actor = environment, head, build_network(state_size, 2 * action_size)
        self.critics = Critics(build_network(state_size + action_size, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(INITIAL_TEMPERATURE)))
        self.transition_sizes = [state_size, action_size, 1, state_size]
        self.register_buffer("replay", torch.zeros(REPLAY_STEP_COUNT, ENVIRONMENT_COUNT, sum(self.transition_sizes)))
        self.register_buffer("state", torch.zeros(ENVIRONMENT_COUNT, state_size))
        self.register_buffer("step_count", torch.tensor(0))
        self.register_buffer("max_excess", torch.tensor(0.0))  # over all the actions taken in training

    def choose_action(self, state: Tensor) -> Tensor:
        return self.head.choose_action(self.actor(state).chunk(2, 1)[0], self.environment.get_limits(state))

    def sample_action(self, state: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = self.actor(state).chunk(2, 1)
        return self.head(loc, log_scale.clamp(*LOG_SCALE_RANGE).exp(), self.environment.get_limits(state))

    def forward(self) -> Tensor:
        """Takes a step in each environment, and returns the sum of the three losses on a replayed batch."""
        self._collect_transitions()
        stored = self.replay[: int(self.step_count)].flatten(0, 1)
        state, action, cost, following = stored[torch.randint(len(stored), (BATCH_SIZE,))].split(
            self.transition_sizes, 1
        )
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            for target, own in zip(self.targets.parameters(), self.critics.parameters()):
                target.lerp_(own, TARGET_RATE)
            next_action, next_log_prob = self.sample_action(following)
            value = self.targets(following, next_action).amin(1) - temperature * next_log_prob
        critic_loss = (self.critics(state, action) - (DISCOUNT * value[:, None] - cost)).square().mean()
        new_action, log_prob = self.sample_action(state)
        frozen = {name: parameter.detach() for name, parameter in self.critics.named_parameters()}
        new_value = torch.func.functional_call(self.critics, frozen, (state, new_action)).amin(1)
        excess_entropy = -log_prob.detach().mean() / self.environment.queue_count - TARGET_ENTROPY
        return critic_loss + (temperature * log_prob - new_value).mean() + self.log_temperature * excess_entropy

    @torch.no_grad()
    def _collect_transitions(self) -> None:
        step = int(self.step_count)
        state = self.state if step % EPISODE_LENGTH else self.environment.draw_states(ENVIRONMENT_COUNT)
        action = self.sample_action(state)[0]
        following, cost = self.environment.step(state, action)
        excess = self.environment.compute_excess(state, action)
        transitions = state, action, (cost + PENALTY * excess.sum(1))[:, None], following
        self.replay[step % REPLAY_STEP_COUNT] = torch.cat(transitions, 1)
        self.state, self.max_excess = following, self.max_excess.maximum(excess.max())
        self.step_count += 1
