"""Small random networks from torch.nn, torchvision, timm and transformers, for check_exported.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import _register_namedtuple

Inputs = dict[str, Any]


@dataclass
class Case:
    make: Callable[[], nn.Module]
    inputs: Callable[[int, int], Inputs]  # for a batch size and a length
    varies: bool = False  # whether dimension 1 is a length
    training: bool = False  # the mode in which it is exported
    decomposed: bool = False
    compiles: bool = True


def floats(name: str, *shape: int) -> Callable[[int, int], Inputs]:
    return lambda rows, _: {name: torch.randn(rows, *shape)}


def sequence(name: str) -> Callable[[int, int], Inputs]:
    return lambda rows, length: {name: torch.randn(rows, length, 16)}


def text(rows: int, length: int) -> Inputs:
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 90, (rows, length)), "attention_mask": mask}


def text_pair(rows: int, length: int) -> Inputs:
    return text(rows, length) | {"decoder_input_ids": torch.randint(3, 90, (rows, length + 2))}


def vision(name: str, **options: Any) -> Callable[[], nn.Module]:
    return lambda: __import__("torchvision").models.get_model(name, num_classes=10, **options)


def from_timm(name: str, **options: Any) -> Callable[[], nn.Module]:
    return lambda: __import__("timm").create_model(name, num_classes=10, **options)


def hugging_face(name: str, **options: Any) -> Callable[[], nn.Module]:
    def make() -> Any:
        model = getattr(__import__("transformers"), name)
        return model(model.config_class(**options))

    return make


class Estimate(NamedTuple):
    mean: Tensor
    scale: Tensor


_register_namedtuple(Estimate, serialized_type_name="Estimate")


class Towers(nn.Module):
    """Nested and constant arguments, nested results, a tied weight, a buffer that changes and a part without grad."""

    def __init__(self, learns_scale: bool = False) -> None:
        super().__init__()
        self.learns_scale = learns_scale  # PyTorch's decompositions forget no_grad.
        self.picture = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Dropout2d(0.3), nn.AdaptiveAvgPool2d(2))
        self.words = nn.Embedding(30, 16)
        self.vocabulary = nn.Linear(16, 30, bias=False)
        self.vocabulary.weight = self.words.weight
        self.centre = nn.Buffer(torch.zeros(16))

    def forward(self, seen: dict[str, Tensor], extra: list[Tensor], *, power: int, gain: Tensor) -> dict[str, Any]:
        hidden = self.picture(seen["picture"]).flatten(1) + self.words(seen["words"]).mean(1) + extra[0] * extra[1]
        with torch.no_grad():
            self.centre.lerp_(hidden.mean(0), 0.1)
            scale = hidden.abs().amax(1, keepdim=True)
        if self.learns_scale:
            scale = hidden.abs().amax(1, keepdim=True)
        hidden = (hidden / scale) ** power * gain + torch.tensor([0.5])
        return {"logits": self.vocabulary(hidden), "more": {"estimate": Estimate(hidden, scale), "sum": hidden.sum()}}


def tower_inputs(rows: int, _: int) -> Inputs:
    seen = {"picture": torch.randn(rows, 3, 8, 8), "words": torch.randint(30, (rows, 5))}
    return {
        "seen": seen,
        "extra": [torch.randn(rows, 16), torch.randn(rows, 1)],
        "power": 2,
        "gain": torch.rand(rows, 1),
    }


class Branches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.near, self.far = nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            x = x[:, : x.shape[1] // 2 + 1].sum(1) / x.shape[1]
        chosen: Tensor = torch.cond(x.sum() > 0, lambda x: self.near(x), lambda x: self.far(x).tanh(), (x,))
        return chosen


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, padding_mode="reflect"), nn.PReLU())
        self.norm = nn.InstanceNorm2d(8, affine=True, track_running_stats=True)
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)
        self.last = nn.utils.parametrizations.weight_norm(nn.Conv2d(15, 8, 3, padding="same"))

    def forward(self, x: Tensor) -> Tensor:
        low = self.norm(self.down(x))
        joined = torch.cat([x, self.up(low), nn.functional.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        return nn.functional.pixel_shuffle(self.last(joined), 2)


def encoder() -> nn.Module:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


def normed_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.SELU(), nn.Dropout(0.2), nn.Linear(16, 3))


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
BERT = SMALL | {"vocab_size": 99}
LLAMA = BERT | {"num_key_value_heads": 2, "use_cache": False}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "use_cache": False}
GPT2 = SMALL | {"vocab_size": 99, "n_positions": 64, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
PICTURES = floats("x", 3, 64, 64)
PIXELS = floats("pixel_values", 3, 32, 32)

CASES = {
    "mlp": Case(normed_mlp, floats("input", 8)),
    "mlp_decomposed": Case(normed_mlp, floats("input", 8), training=True, decomposed=True),
    "lstm": Case(lambda: nn.LSTM(16, 8, 2, batch_first=True, dropout=0.2), floats("input", 6, 16)),
    "gru": Case(lambda: nn.GRU(16, 8, batch_first=True, bidirectional=True), floats("input", 6, 16)),
    "encoder": Case(encoder, sequence("src"), varies=True, training=True),
    "unet": Case(UNet, floats("x", 3, 8, 8)),
    "towers": Case(Towers, tower_inputs, compiles=False),
    "towers_decomposed": Case(
        lambda: Towers(learns_scale=True), tower_inputs, training=True, decomposed=True, compiles=False
    ),
    "branches": Case(Branches, sequence("x"), varies=True, compiles=False),
    "resnet18": Case(vision("resnet18"), PICTURES),
    "mobilenet_v3": Case(vision("mobilenet_v3_small", width_mult=0.5), PICTURES, training=True),
    "shufflenet": Case(vision("shufflenet_v2_x0_5"), PICTURES),
    "squeezenet": Case(vision("squeezenet1_1"), PICTURES),
    "efficientnet": Case(from_timm("test_efficientnet", drop_path_rate=0.3), PICTURES, training=True),
    "resnet_decomposed": Case(from_timm("test_resnet"), PICTURES, decomposed=True),
    "convnext": Case(from_timm("test_convnext"), PICTURES),
    "vit": Case(from_timm("test_vit", img_size=64, depth=2), PICTURES),
    "nfnet": Case(from_timm("test_nfnet"), PICTURES, training=True),
    "swin": Case(
        hugging_face("SwinModel", image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4),
        PIXELS,
        training=True,
    ),
    "dinov2": Case(hugging_face("Dinov2Model", **SMALL, image_size=48, patch_size=8), PIXELS),
    "bert": Case(hugging_face("BertForMaskedLM", **BERT), text, varies=True, training=True),
    "roberta": Case(hugging_face("RobertaForSequenceClassification", **BERT), text, varies=True, training=True),
    "t5": Case(hugging_face("T5ForConditionalGeneration", **T5), text_pair, varies=True, training=True),
    "gpt2": Case(hugging_face("GPT2LMHeadModel", **GPT2), text, varies=True, training=True),
    "llama": Case(hugging_face("LlamaForCausalLM", **LLAMA, tie_word_embeddings=True), text, varies=True),
    "llama_decomposed": Case(hugging_face("LlamaForCausalLM", **LLAMA), text, varies=True, decomposed=True),
}
