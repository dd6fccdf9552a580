"""What PEFT's comparison of methods trains: FLUX.2 klein 4B on 14 images of 512 pixels a side.

It is in bfloat16, with gradient checkpointing and a batch of 2. The text encoder and the VAE have
left the GPU by then, and their results for all images stay, as does a DINOv2 for evaluation.
"""

from __future__ import annotations

import peft
import torch
from diffusers import Flux2Transformer2DModel
from torch import Tensor, nn
from transformers import Dinov2Config, Dinov2Model

from experiments.measured.figures import ALLOCATED, RESERVED, Case

STEPS = 3  # the second has the optimizer's state, and the third reuses the second's blocks
IMAGES, BATCH, TOKENS, SIDE, CHANNELS, TEXT_WIDTH = 14, 2, 512, 32, 128, 7680
BASELINE_BYTES = 2 * 2**20  # the source takes off what one small tensor reserves


def _transformer(case: Case) -> nn.Module:
    """The model on `meta`. Its adapters are made on the GPU, since some need a real device."""
    with torch.device("meta"):
        model = Flux2Transformer2DModel(
            in_channels=CHANNELS,
            num_layers=5,
            num_single_layers=20,
            num_attention_heads=24,
            joint_attention_dim=TEXT_WIDTH,
            guidance_embeds=False,
        ).bfloat16()
    model.enable_gradient_checkpointing()
    if adapter := case.settings["adapter"]:
        config = peft.PeftConfig.from_peft_type(**adapter)
        model = peft.get_peft_model(model.to_empty(device="cuda"), config).to("meta")
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if trained != case.settings["trained"]:
        raise ValueError(f"this peft trains {trained} weights, so it is another model")
    return model.train()


def _positions(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, sizes))


def measure(case: Case) -> dict[str, int]:
    model = _transformer(case)
    torch.cuda.empty_cache()
    order = torch.arange(1000 * IMAGES, device="cuda") % IMAGES
    with torch.device("meta"):
        judge = Dinov2Model(Dinov2Config(image_size=518))
    judge.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.to_empty(device="cuda").parameters())
    options = {"dtype": torch.bfloat16, "device": "cuda"}
    all_prompts = torch.randn(IMAGES, TOKENS, TEXT_WIDTH, **options)
    all_places = _positions(1, 1, 1, TOKENS).repeat(IMAGES, 1, 1).cuda()
    all_images = torch.randn(IMAGES, CHANNELS, SIDE, SIDE, **options)
    for chosen in order.split(BATCH)[:STEPS]:
        images, prompts, places = all_images[chosen], all_prompts[chosen], all_places[chosen]
        noise, level = torch.randn_like(images), torch.rand(BATCH, 1, 1, 1, **options)
        noisy = (1 - level) * images + level * noise
        optimizer.zero_grad()
        predicted = model(
            hidden_states=noisy.flatten(2).mT,
            encoder_hidden_states=prompts,
            timestep=level.flatten().float(),
            img_ids=_positions(1, SIDE, SIDE, 1).repeat(BATCH, 1, 1).cuda(),
            txt_ids=places,
            return_dict=False,
        )[0]
        predicted, velocity = predicted.mT.reshape_as(images).contiguous(), noise - images
        loss = (predicted.float() - velocity.float()).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return {
        ALLOCATED: torch.cuda.memory_allocated() - BASELINE_BYTES,
        RESERVED: torch.cuda.memory_reserved() - BASELINE_BYTES,
    }
