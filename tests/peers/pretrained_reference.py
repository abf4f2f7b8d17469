"""Inputs for a vision transformer or a Whisper, with transformers' loss and gradients."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def gradients_by_stored_name(model):
    """transformers may rename parameters as it loads, and names them back as it saves."""
    for parameter in model.parameters():
        trained = parameter.grad is not None
        parameter.data = parameter.grad if trained else torch.full_like(parameter, torch.nan)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
        return {name: value.clone() for name, value in saved.items() if not value.isnan().all()}


def write_reference(model, rows, path):
    """Returns the gradients. The model is spoilt afterwards."""
    torch.manual_seed(1)
    c = model.eval().config
    if c.model_type == "vit":
        pixels = torch.randn(rows, c.num_channels, c.image_size, c.image_size)
        inputs = {"pixel_values": pixels, "labels": torch.randint(c.num_labels, (rows,))}
    else:
        model.model.encoder.embed_positions.requires_grad_(False)
        tokens = torch.randint(c.vocab_size, (rows, 6))
        inputs = {
            "input_features": torch.randn(rows, c.num_mel_bins, 2 * c.max_source_positions) / 2,
            "decoder_input_ids": tokens[:, :-1].contiguous(),
            "labels": tokens[:, 1:].contiguous(),
        }
        inputs["labels"][0, -1] = -100
    typed = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    loss = model(**typed).loss
    loss.backward()
    gradients = gradients_by_stored_name(model)
    values = {**inputs, "loss": loss.detach(), **gradients}
    save_file({name: value.float() for name, value in values.items()}, path)
    return gradients
