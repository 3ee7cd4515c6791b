"""Faulty programs in which weights do not learn, or change although they should not."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .common import (
    Classifier,
    ConvNet,
    adam,
    curve,
    descend,
    expects,
    images,
    mlp,
    points,
    sgd,
    train,
)


@expects("no_optimizer", "fc")
def faulty_head_replaced_late(fixed=False):
    """The head is replaced for fine-tuning after the optimizer was made."""
    torch.manual_seed(0)
    model = ConvNet()
    optimizer = adam(model)
    model.fc = nn.Linear(8, 3)
    return train(model, adam(model) if fixed else optimizer, 20, images)


@expects("no_optimizer", "decoder")
def faulty_decoder_left_out(fixed=False):
    """The optimizer is given only one of two models."""
    torch.manual_seed(0)
    encoder, decoder, losses = mlp(6, 4), mlp(4, 6), []
    optimizer = adam(encoder, decoder) if fixed else adam(encoder)
    for _ in range(30):
        x, _ = points()
        losses.append(descend(optimizer, F.mse_loss(decoder(encoder(x)), x)))
    return losses


@expects("no_optimizer", "optimizer")
def faulty_optimizer_of_the_original(fixed=False):
    """A copy of the model is trained with the optimizer of the original."""
    torch.manual_seed(0)
    original = Classifier()
    model = copy.deepcopy(original)
    return train(model, adam(model if fixed else original))


@expects("no_optimizer", "body")
def faulty_thawed_but_not_added(fixed=False):
    """The body is thawed, but the optimizer holds only what was trainable at the start."""
    torch.manual_seed(0)
    model = Classifier()
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam((p for p in model.parameters() if p.requires_grad), lr=0.02)
    losses = train(model, optimizer, 10)
    model.body.requires_grad_(True)
    if fixed:
        optimizer.add_param_group({"params": model.body.parameters()})
    return losses + train(model, optimizer, 30)


class Branches(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.branches = container({"left": nn.Linear(3, 4), "right": nn.Linear(3, 4)})
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        halves = self.branches["left"](x[:, :3]), self.branches["right"](x[:, 3:])
        return self.head(torch.cat(halves, 1).relu())


@expects("unregistered", "branches")
def faulty_layers_in_a_dict(fixed=False):
    """Layers are kept in a dict, and not in a ModuleDict."""
    torch.manual_seed(0)
    model = Branches(nn.ModuleDict if fixed else dict)
    return train(model, adam(model))


class Projection(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix, self.head = matrix, nn.Linear(4, 3)

    def forward(self, x):
        return self.head((x @ self.matrix).tanh())


@expects("unregistered", "matrix")
def faulty_tensor_for_a_parameter(fixed=False):
    """A weight is a tensor with requires_grad, and not a Parameter."""
    torch.manual_seed(0)
    matrix = torch.empty(6, 4).normal_(std=0.3).requires_grad_()
    model = Projection(nn.Parameter(matrix) if fixed else matrix)
    return train(model, adam(model))


@expects("unregistered", "matrix")
def faulty_parameter_converted(fixed=False):
    """Parameter(...).to(...) gives a plain tensor, as moving it to a GPU does."""
    torch.manual_seed(0)
    start = 0.3 * torch.randn(6, 4, dtype=torch.float64)
    matrix = nn.Parameter(start.float()) if fixed else nn.Parameter(start).to(torch.float32)
    model = Projection(matrix)
    return train(model, adam(model))


class Factored(Projection):
    def __init__(self, matrix, mixer):
        super().__init__(matrix)
        self.mixer = mixer

    def forward(self, x):
        return super().forward(x @ self.mixer)


@expects("unregistered", "they are not registered as parameters")
def faulty_two_tensors_for_parameters(fixed=False):
    """Two weights are tensors with requires_grad."""
    torch.manual_seed(0)
    tensors = [torch.empty(6, width).normal_(std=0.3).requires_grad_() for width in (4, 6)]
    model = Factored(*(map(nn.Parameter, tensors) if fixed else tensors))
    return train(model, adam(model))


class LateHead(ConvNet):
    def __init__(self, fixed):
        super().__init__()
        self.fc, self.fixed = nn.Linear(128, 3) if fixed else None, fixed

    def forward(self, x):
        features = self.features(x).flatten(1)
        if not self.fixed:
            self.fc = nn.Linear(features.shape[1], 3)
        return self.fc(features)


@expects("made_anew", "fc")
def faulty_head_sized_in_forward(fixed=False):
    """To learn the size of its input, the head is assigned in every forward pass."""
    torch.manual_seed(0)
    model = LateHead(fixed)
    return train(model, adam(model), 20, images)


@expects("made_anew", "PReLU")
def faulty_prelu_made_in_forward(fixed=False):
    """PReLU is written inline like ReLU, so its slope is back at 0.25 in every call."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 16), nn.Linear(16, 3)
            self.activation = nn.PReLU() if fixed else None

        def forward(self, x):
            return self.second((self.activation or nn.PReLU())(self.first(x)))

    torch.manual_seed(0)
    model = Net()
    return train(model, adam(model))


@expects("made_anew", "Embedding")
def faulty_embedding_made_in_the_loop(fixed=False):
    """The ids are embedded by a table that the loop makes for each batch."""
    torch.manual_seed(0)
    table, model, losses = nn.Embedding(12, 6), mlp(), []
    optimizer = adam(model, table) if fixed else adam(model)
    for _ in range(30):
        ids = torch.randint(12, (32,))
        if not fixed:
            table = nn.Embedding(12, 6)
        losses.append(descend(optimizer, F.cross_entropy(model(table(ids)), ids % 3)))
    return losses


class Joined(Classifier):
    """Runs the body in the way that it is told to."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x):
        return self.head(self.run(self.body, x))


@expects("cut_off", "body")
def faulty_detour_through_numpy(fixed=False):
    """Features are clipped in NumPy, between the body and the head."""

    def clipped(body, x):
        if fixed:
            return body(x).clip(0, 6)
        return torch.from_numpy(body(x).detach().numpy().clip(0, 6))

    torch.manual_seed(0)
    model = Joined(clipped)
    return train(model, adam(model))


@expects("cut_off", "body")
def faulty_checkpoint_of_the_first_layer(fixed=False):
    """A reentrant checkpoint gives no gradient when none of its inputs requires one."""
    torch.manual_seed(0)
    model = Joined(lambda body, x: checkpoint(body, x, use_reentrant=not fixed))
    return train(model, adam(model))


@expects("cut_off", "loss")
def faulty_loss_wrapped_anew(fixed=False):
    """The loss is rebuilt with requires_grad=True, which silences the error and trains nothing."""
    torch.manual_seed(0)
    model, losses = Classifier(), []
    optimizer = adam(model)
    for _ in range(30):
        x, y = points()
        terms = list(F.cross_entropy(model(x), y, reduction="none"))
        each = torch.stack(terms) if fixed else torch.tensor(terms, requires_grad=True)
        losses.append(descend(optimizer, each.mean()))
    return losses


@expects("cut_off", "generator")
def faulty_generator_detached(fixed=False):
    """The samples that were detached for the discriminator are used for the generator too."""
    torch.manual_seed(0)
    generator, discriminator, gaps = mlp(4, 2), mlp(2, 1), []
    opt_g, opt_d = (adam(net, lr=0.01, betas=(0.0, 0.99)) for net in (generator, discriminator))
    for _ in range(30):
        real, fake = 2 + 0.5 * torch.randn(32, 2), generator(torch.randn(32, 4))
        detached = fake.detach()
        loss = F.softplus(discriminator(detached)) + F.softplus(-discriminator(real))
        descend(opt_d, loss.mean())
        descend(opt_g, F.softplus(-discriminator(fake if fixed else detached)).mean())
        gaps.append((detached.mean(0) - 2).norm().item())
    return gaps


@expects("never_called", "blocks.2")
def faulty_last_block_skipped(fixed=False):
    """A loop over the blocks stops one short."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(mlp(6, 6, 12) for _ in range(3))
            self.head = nn.Linear(6, 3)

        def forward(self, x):
            for index in range(len(self.blocks) if fixed else len(self.blocks) - 1):
                x = x + self.blocks[index](x)
            return self.head(x)

    torch.manual_seed(0)
    model = Net()
    return train(model, adam(model))


@expects("never_called", "key")
def faulty_query_used_for_keys(fixed=False):
    """A copied line projects the keys with the layer of the queries."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value = (nn.Linear(3, 8, bias=False) for _ in range(3))
            self.head = nn.Linear(16, 3)

        def forward(self, x):
            x = x.view(-1, 2, 3)
            keys = self.key(x) if fixed else self.query(x)
            mixed = F.scaled_dot_product_attention(self.query(x), keys, self.value(x))
            return self.head(mixed.flatten(1))

    torch.manual_seed(0)
    model = Net()
    return train(model, adam(model))


@expects("zero_gradient", "round")
def faulty_rounded_activations(fixed=False):
    """Activations are quantized by round(), with no straight-through estimator."""

    def quantized(body, x):
        features = body(x)
        rounded = (4 * features).round() / 4
        return features + (rounded - features).detach() if fixed else rounded

    torch.manual_seed(0)
    model = Joined(quantized)
    return train(model, adam(model))


@expects("zero_gradient", "zero")
def faulty_both_lora_factors_zero(fixed=False):
    """Both factors of a low-rank update start at zero, so each cancels the other's gradient."""

    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(6, 3).requires_grad_(False)
            self.down, self.up = nn.Linear(6, 3, bias=False), nn.Linear(3, 3, bias=False)
            for factor in [self.up] if fixed else [self.up, self.down]:
                nn.init.zeros_(factor.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    torch.manual_seed(0)
    model = Adapted()
    return train(model, adam(model, lr=0.05))


@expects("zero_gradient", "softmax")
def faulty_softmax_of_one_logit(fixed=False):
    """Attention scores of shape [B, T, 1] are normalized along their last axis, so all are 1."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(3, 1, bias=False), nn.Linear(3, 3)

        def forward(self, x):
            x = x.view(-1, 2, 3)
            return self.head((self.score(x).softmax(1 if fixed else -1) * x).sum(1))

    torch.manual_seed(0)
    model = Net()
    return train(model, adam(model, lr=0.1))


@expects("zero_gradient", "clamp")
def faulty_predictions_clamped(fixed=False):
    """Ratings are clamped to 1 to 5 in training, and every first prediction lies below 1."""
    torch.manual_seed(0)
    model, losses = mlp(6, 1), []
    optimizer = adam(model)
    for _ in range(30):
        x, y = curve()
        rating = model(x / 2) if fixed else model(x / 2).clamp(1, 5)
        losses.append(descend(optimizer, F.mse_loss(rating, 3 + y.tanh())))
    return losses


def in_dtype(dtype):
    """The same batch every time, so that even slow progress shows in the loss."""
    x, y = points(64)
    return lambda: (x.to(dtype), y)


@expects("lost_update", "bfloat16")
def faulty_small_steps_in_bfloat16(fixed=False):
    """A fine-tuning learning rate is below the spacing of weights in bfloat16."""
    torch.manual_seed(0)
    dtype = torch.float32 if fixed else torch.bfloat16
    model = mlp().to(dtype)
    return train(model, torch.optim.AdamW(model.parameters(), lr=1e-5), 30, in_dtype(dtype))


@expects("lost_update", "norm")
def faulty_norm_weights_in_bfloat16(fixed=False):
    """The other weights learn, but those of the norm are 1, where bfloat16 is too coarse."""
    torch.manual_seed(0)
    dtype, model = torch.float32 if fixed else torch.bfloat16, Classifier()
    model.body.add_module("norm", nn.RMSNorm(24))
    return train(model.to(dtype), adam(model, lr=1e-3), 40, in_dtype(dtype))


@expects("lost_update", "float16")
def faulty_sgd_in_half(fixed=False):
    """After half(), SGD's small steps round away."""
    torch.manual_seed(0)
    dtype = torch.float32 if fixed else torch.float16
    model = mlp().to(dtype)
    return train(model, sgd(model, lr=1e-4), 30, in_dtype(dtype))


@expects("module_requires_grad", "body")
def faulty_flag_on_the_body(fixed=False):
    """requires_grad = False on a module freezes nothing."""
    torch.manual_seed(0)
    model = Classifier()
    if fixed:
        model.body.requires_grad_(False)
    else:
        model.body.requires_grad = False
    return train(model, adam(model, lr=0.05))


@expects("module_requires_grad", "requires_grad")
def faulty_flag_on_each_child(fixed=False):
    """The loop that should freeze the features goes over children(), not parameters()."""
    torch.manual_seed(0)
    model = ConvNet()
    for part in model.features.parameters() if fixed else model.features.children():
        part.requires_grad = False
    model.features.eval()
    return train(model, adam(model, lr=0.1), 20, images)


@expects("module_requires_grad", "head")
def faulty_thawed_by_flag(fixed=False):
    """requires_grad = True on a module thaws nothing, so only the body learns."""
    torch.manual_seed(0)
    model = Classifier().requires_grad_(False)
    model.body.requires_grad_(True)
    if fixed:
        model.head.requires_grad_(True)
    else:
        model.head.requires_grad = True
    return train(model, adam(model))


@expects("frozen_statistics", "features.1")
def faulty_frozen_features_keep_counting(fixed=False):
    """The features' weights are frozen, but their BatchNorm goes on updating its statistics."""
    torch.manual_seed(0)
    model = ConvNet()
    for weight in model.features.parameters():
        weight.requires_grad = False
    model.features.train(not fixed)
    return train(model, adam(model.fc, lr=0.1), 20, images)


@expects("frozen_statistics", "body.norm")
def faulty_train_undoes_freezing(fixed=False):
    """The frozen body was put in eval mode once, and each epoch's train() undoes that."""
    torch.manual_seed(0)
    model, losses = Classifier(norm=True), []
    model.body.requires_grad_(False).eval()
    optimizer = adam(model.head, lr=0.05)
    for _ in range(3):
        (model.head if fixed else model).train()
        losses += train(model, optimizer, 10)
    return losses


@expects("no_optimizer", "optimizer.step()")
def faulty_step_forgotten(fixed=False):
    """The loop clears the gradients and computes them, and that is all."""
    torch.manual_seed(0)
    model, losses = mlp(), []
    optimizer = adam(model)
    for _ in range(30):
        x, y = points()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if fixed:
            optimizer.step()
        losses.append(loss.item())
    return losses


@expects("module_requires_grad", "require_grad")
def faulty_flag_misspelled(fixed=False):
    """A tensor takes any attribute without complaint."""
    torch.manual_seed(0)
    model = mlp()
    for weight in model[0].parameters():
        setattr(weight, "requires_grad" if fixed else "require_grad", False)
    return train(model, adam(model), 6)
