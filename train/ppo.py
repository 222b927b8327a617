"""PPO on a policy's own answers, with a value head and a KL penalty for each token (Ziegler et al., 2019).

A step samples its answers and makes all its updates, so nothing but the weights is carried to the next.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..configs.derive import for_evaluation
from ..data import UNSCORED
from ..infer import Model
from ..infer.sampling import Sampling
from ..model import Batch
from ..model.objectives import advantages, policy_loss, value_loss
from ..parallel.passes import Passes
from .reference import Anchored
from .rewards import Reward, open_reward


class Ppo(Anchored):
    figures, steady, whole_batches = ("reward", "kl", "answer_tokens", "clipped"), False, True

    def updates(self, batch: Batch, passes: Passes) -> Iterator[Batch]:
        network, rlhf = passes.part.network, self.config.rlhf
        network.eval()
        batch, scores_B, old_BT2, penalties_BT = self._roll_out(batch, passes)
        network.train()
        assert batch.targets_BT is not None
        scored_BT, values_BT = batch.targets_BT != UNSCORED, old_BT2[..., 1]
        last_BT = scored_BT & ~F.pad(scored_BT[:, 1:], (0, 1))
        # Only differences between rewards matter, and the value head starts at zero.
        scores_B = scores_B - self._moments(scores_B[scored_BT.any(1)])[0]
        gains_BT = advantages(last_BT * scores_B[:, None] - penalties_BT, values_BT, rlhf.gae_lambda)
        mean, deviation = self._moments(gains_BT[scored_BT])
        notes = torch.stack([*old_BT2.unbind(2), (gains_BT - mean) / (deviation + 1e-8), gains_BT + values_BT], 2)
        for _ in range(rlhf.epochs):
            yield batch._replace(notes_BTK=notes)

    def objective(self, reading_BT2: Tensor, batch: Batch) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        assert batch.targets_BT is not None and batch.notes_BTK is not None
        rlhf, scored_BT = self.config.rlhf, batch.targets_BT != UNSCORED
        (new_N, values_N), (old_N, old_values_N, gains_N, returns_N) = (
            reading_BT2[scored_BT].T,
            batch.notes_BTK[scored_BT].T,
        )
        self.tally("clipped", ((new_N - old_N).expm1().abs() > rlhf.clip).sum(), len(new_N))
        critic = value_loss(values_N, old_values_N, returns_N, rlhf.clip)
        return policy_loss(new_N - old_N, gains_N, rlhf.clip) + rlhf.value_weight * critic

    def evaluate(self, batch: Batch, passes: Passes) -> tuple[Tensor, Tensor, Tensor]:
        """The loss of an answer is its penalty less its reward."""
        batch, scores_B, _, penalties_BT = self._roll_out(batch, passes)
        return penalties_BT.sum() - scores_B.sum(), batch.real_BT.any(1).sum(), batch.real_BT.sum()

    def _roll_out(self, prompted: Batch, passes: Passes) -> tuple[Batch, Tensor, Tensor, Tensor]:
        """The prompts with their answers, those answers' rewards, the policy's reading, and each token's penalty."""
        assert prompted.keys_B is not None
        tokenizer, rlhf = self.corpus.tokenizer, self.config.rlhf
        rows = zip(prompted.inputs_BT.tolist(), prompted.real_BT.sum(1).tolist(), strict=True)
        prompts = [ids[:length] for ids, length in rows if length]
        ends = [*(self.start.ends if self.start else ()), *[tokenizer.turn_end_id] * self.corpus.templated]
        policy = Model(for_evaluation(self.config), passes.part.network, tokenizer, ends)
        with torch.compiler.set_stance("force_eager"):
            seeds = prompted.keys_B.tolist()[: len(prompts)]
            answers = list(policy.continue_all(prompts, rlhf.max_tokens, Sampling(1, None, 1), seeds))
        texts = [answer[:-1] if answer[-1] in (tokenizer.eos_id, *ends) else answer for answer in answers]
        scores_B = F.pad(torch.tensor(self._reward(prompts, texts)), (0, len(prompted.inputs_BT) - len(prompts)))

        batch = self.prepare(_answered(prompted, prompts, answers, trim=not self.machine.compiled), passes)
        old_BT2 = self.read(passes, batch, batch.inputs_BT)
        log_ratios_BT = old_BT2[..., 0] - self.reference(passes, batch)[..., 0]
        for name, total in (
            ("reward", scores_B.sum()),
            ("kl", log_ratios_BT.sum()),
            ("answer_tokens", self.count(batch)),
        ):
            self.tally(name, total, len(prompts))
        return batch, scores_B.to(self.mesh.device), old_BT2, rlhf.beta * log_ratios_BT

    def _moments(self, values_N: Tensor) -> tuple[float, float]:
        """The mean and the standard deviation over all ranks."""
        sums = torch.stack([values_N.double().pow(power).sum() for power in range(3)])
        dist.all_reduce(sums, group=self.mesh.data.group)
        _, mean, square = (sums / sums[0]).tolist()
        return mean, max(0, square - mean**2) ** 0.5

    @cached_property
    def _reward(self) -> Reward:
        return open_reward(self.config, self.corpus, self.mesh.device)


def _answered(prompted: Batch, prompts: list[list[int]], answers: list[list[int]], trim: bool) -> Batch:
    inputs_BT, targets_BT = prompted.inputs_BT.clone(), torch.full_like(prompted.inputs_BT, UNSCORED)
    segments_BT = torch.zeros_like(inputs_BT)
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        stop = len(prompt) + len(answer)
        inputs_BT[row, len(prompt) : stop] = targets_BT[row, len(prompt) - 1 : stop - 1] = torch.tensor(answer)
        segments_BT[row, :stop] = 1
    width = max(1, int(segments_BT.sum(1).max())) if trim else None
    return Batch(inputs_BT[:, :width], targets_BT[:, :width], segments_BT[:, :width])
