"""A few steps of reinforcement learning: the compiled model rolls out, and the plain module trains.

The reward is the share of even tokens. Each step prints how far the trainer's log-probabilities are from the rollout's.
"""

import torch

import dsa_compile

device = "cuda" if torch.cuda.is_available() else "cpu"
settings = {"weights": "bf16", "layers": 2, "device": device}
actor = dsa_compile.load_model("tiny", dtype=torch.bfloat16, **settings)
trainer = dsa_compile.load_model("tiny", dtype=torch.float32, **settings).requires_grad_()
optimizer = torch.optim.Adam(trainer.parameters(), lr=1e-3)
prompts, new_tokens = [list(range(10, 30))] * 8, 12  # longer than the model's top-k of 16


def trainer_logprobs(sequences, picks=None):
    return torch.stack(dsa_compile.token_logprobs(trainer, sequences, picks))[:, -new_tokens:]


for step in range(4):
    seeds = range(step * len(prompts), (step + 1) * len(prompts))
    rollout = dsa_compile.generate(
        actor, prompts, max_new_tokens=new_tokens, ignore_eos=True, temperature=1.0, seed=seeds, return_picks=True
    )
    sequences = [prompt + tokens for prompt, tokens in zip(prompts, rollout.tokens)]
    sampled = torch.tensor(rollout.logprobs, device=device)
    rewards = (torch.tensor(rollout.tokens, device=device) % 2 == 0).float().mean(1)

    with torch.no_grad():
        free_gap = (trainer_logprobs(sequences) - sampled).abs().mean()
    with torch.enable_grad():
        logprobs = trainer_logprobs(sequences, rollout.picks)  # on the rollout's experts and top-k
        advantages = rewards - rewards.mean()
        loss = -((logprobs - sampled).exp() * advantages[:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
    optimizer.step()
    dsa_compile.update_weights(actor, trainer.state_dict())  # in place, so nothing is compiled again

    replay_gap = (logprobs.detach() - sampled).abs().mean()
    print(f"step {step}: reward {rewards.mean():.2f}, gap with replay {replay_gap:.4f}, without {free_gap:.4f}")
