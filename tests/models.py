"""Small real models, with seeded weights and matching inputs."""

import torch
from torch import nn

WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 100}


def tokens(length=6, batch=1):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(1))


def llama(layers=4, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = {"num_key_value_heads": 2, "pad_token_id": 0, **WIDTHS, **config}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **config)).eval()


def gpt2(layers=3, **config):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, **config}
    sizes = {"n_embd": 32, "n_head": 4, "n_positions": 64, "vocab_size": 100}
    return GPT2LMHeadModel(GPT2Config(n_layer=layers, **sizes, **config)).eval()


def bert(layers=3, **config):
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    return BertModel(BertConfig(num_hidden_layers=layers, **WIDTHS, **config)).eval()


def t5(layers=2, **config):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "vocab_size": 100}
    config = T5Config(num_layers=layers, decoder_start_token_id=0, **sizes, **config)
    return T5ForConditionalGeneration(config).eval()


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], num_labels=5)
    return ResNetForImageClassification(config).eval()


def vit():
    from transformers import ViTConfig, ViTModel

    torch.manual_seed(0)
    return ViTModel(ViTConfig(num_hidden_layers=2, image_size=32, patch_size=8, **WIDTHS)).eval()


def images(batch=2, size=32):
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(1))


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))


class Tagger(nn.Module):
    """An LSTM between an embedding and a head."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(100, 16)
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(16, 5)

    def forward(self, ids):
        states, _ = self.lstm(self.embed(ids))
        return self.head(states)


class Apply(nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
