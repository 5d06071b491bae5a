"""This table has a training for each stateful module, optimizer and scheduler of PyTorch."""

from functools import partial

import torch
from torch import nn, optim
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as schedules
from torch.optim import swa_utils
from torch.utils.data import DataLoader

from giveway.checkpoint.pytorch import Training
from tests.checkpoint.in_process import Net, Noisy


def linear():
    return nn.Linear(2, 2, bias=False)


def sgd(parameters):
    return optim.SGD(parameters, lr=0.05, momentum=0.9)


def train(
    job,
    make_model=linear,
    make_optimizer=sgd,
    make_schedule=None,
    *,
    dtype=torch.float32,
    accumulate=1,
    scale=False,
    average=None,
):
    model = make_model().to(dtype)
    optimizer = make_optimizer(model.parameters())
    schedule = make_schedule and make_schedule(optimizer)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2) if scale else None
    averaged = average and average(model)
    loader = DataLoader(Noisy(), 4 // accumulate, shuffle=True)
    state = {"schedule": schedule, "optimizer": optimizer, "scaler": scaler, "model": model}
    training = Training(state | {"averaged": averaged})

    def find_gradients():
        if training.batch % accumulate == 0:
            optimizer.zero_grad()
        loss = (model(batch.to(dtype)) - 1).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    for _ in range(training.epoch, 2):
        for batch in training.batches(loader):  # noqa: B007
            loss = find_gradients()
            job.note(loss, optimizer.param_groups[0]["lr"], scaler and scaler.get_scale())
            if (training.batch + 1) % accumulate:
                continue
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step(find_gradients if isinstance(optimizer, optim.LBFGS) else None)
            if isinstance(schedule, schedules.ReduceLROnPlateau):
                schedule.step(loss.item())
            elif schedule:
                schedule.step()
            if averaged:
                averaged.update_parameters(model)
            training.end_step()
        with torch.no_grad():
            job.note("validation", model.eval()(torch.rand(2, 2, dtype=dtype)))
        model.train()
    training.save()
    return model.state_dict(), optimizer.state_dict(), averaged and averaged.state_dict()


class Counting(nn.Linear):
    """This layer's extra state starts as None, and is then a tensor that grows."""

    seen = None

    def forward(self, inputs):
        self.seen = torch.ones(1 if self.seen is None else len(self.seen) + 1)
        return super().forward(inputs) / len(self.seen)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


class Renaming(nn.Linear):
    """This layer saves its weight under a key that is the name of no attribute."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_state_dict_post_hook(partial(self._rename, "weight", "old.kernel"))
        self.register_load_state_dict_pre_hook(
            lambda *arguments: self._rename("old.kernel", "weight", *arguments)
        )

    @staticmethod
    def _rename(old, new, module, state, prefix, *_):
        state[prefix + new] = state.pop(prefix + old)


class Oddments(nn.Linear):
    """This layer has tensors that are sparse, empty, boolean and never given a shape."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("boolean", torch.tensor([True]))
        self.unused = nn.LazyBatchNorm1d()

    def forward(self, inputs):
        self.sparse *= 0.9
        self.boolean.logical_not_()
        return super().forward(inputs) @ self.sparse.to_dense()


class SparseEmbedding(nn.Embedding):
    """This layer has sparse gradients."""

    def __init__(self):
        super().__init__(8, 2, sparse=True)

    def forward(self, inputs):
        return super().forward((inputs * 4).long())


def quantisation_aware(config):
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    model.qconfig = config
    return quantization.prepare_qat(model)


def observed_by(observer, **options):
    fake = partial(quantization.FakeQuantize.with_args, observer=observer, **options)
    return quantisation_aware(quantization.QConfig(activation=fake(), weight=fake()))


def with_quantised_layer():
    frozen = quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    return nn.Sequential(frozen, linear())


def compiled_with_a_shared_layer():
    layer = linear()
    return torch.compile(nn.Sequential(layer, nn.Tanh(), layer), backend="eager")


MODELS = {
    "tied, unused and frozen weights": Net,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    "quantisation-aware": lambda: quantisation_aware(quantization.get_default_qat_qconfig("x86")),
    "unfused observers": lambda: quantisation_aware(quantization.get_default_qat_qconfig("x86", 0)),
    "an observer's own eps": lambda: observed_by(quantization.MinMaxObserver, eps=0.1),
    "histogram observers": lambda: nn.Sequential(linear(), quantization.HistogramObserver(16)),
    "a quantised layer": with_quantised_layer,
    "batch norm": lambda: nn.Sequential(linear(), nn.BatchNorm1d(2, momentum=None)),
    "instance norm": lambda: nn.Sequential(
        linear(), nn.Unflatten(1, (1, 2)), nn.InstanceNorm1d(1, track_running_stats=True)
    ),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "the older spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "the older weight norm": lambda: nn.utils.weight_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.random_unstructured(linear(), "weight", 0.5),
    "extra state": lambda: Counting(2, 2),
    "renamed keys": Renaming,
    "odd tensors": Oddments,
    "compiled": compiled_with_a_shared_layer,
    "partly compiled": lambda: nn.Sequential(torch.compile(linear(), backend="eager")),
}

SCHEDULES = {
    "ChainedScheduler": lambda optimizer: schedules.ChainedScheduler(
        [schedules.ConstantLR(optimizer, 0.5, 2), schedules.ExponentialLR(optimizer, 0.9)]
    ),
    "SequentialLR": lambda optimizer: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer), schedules.CosineAnnealingLR(optimizer, 3)], [2]
    ),
    "SWALR": partial(swa_utils.SWALR, swa_lr=0.01, anneal_epochs=4),
} | {
    kind.__name__: partial(kind, **options)
    for kind, options in {
        schedules.ConstantLR: {"total_iters": 3},
        schedules.CosineAnnealingLR: {"T_max": 4},
        schedules.CosineAnnealingWarmRestarts: {"T_0": 2, "T_mult": 2},
        schedules.CyclicLR: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
        schedules.ExponentialLR: {"gamma": 0.9},
        schedules.LambdaLR: {"lr_lambda": lambda step: 1 / (step + 1)},
        schedules.LinearLR: {},
        schedules.MultiStepLR: {"milestones": [2, 4]},
        schedules.MultiplicativeLR: {"lr_lambda": lambda step: 0.9},
        schedules.OneCycleLR: {"max_lr": 0.1, "total_steps": 7},
        schedules.PolynomialLR: {},
        schedules.ReduceLROnPlateau: {"mode": "max", "patience": 1},
        schedules.StepLR: {"step_size": 2},
    }.items()
}

OPTIMIZERS = {
    name: partial(kind, lr=0.05)
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name != "Optimizer"
}

TRAININGS = {
    **{name: partial(train, make_model=make) for name, make in MODELS.items()},
    **{name: partial(train, make_optimizer=make) for name, make in OPTIMIZERS.items()},
    **{name: partial(train, make_schedule=make) for name, make in SCHEDULES.items()},
    "SparseAdam": partial(train, make_model=SparseEmbedding, make_optimizer=optim.SparseAdam),
    "sparse momentum": partial(train, make_model=SparseEmbedding),
    "lazy with Adam": partial(train, make_model=MODELS["lazy"], make_optimizer=optim.Adam),
    "fused Adam": partial(train, make_optimizer=partial(optim.Adam, amsgrad=True, fused=True)),
    "a rate in a tensor": partial(
        train,
        make_optimizer=lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.05)),
        make_schedule=SCHEDULES["StepLR"],
    ),
    "NAdam in bfloat16": partial(train, make_optimizer=optim.NAdam, dtype=torch.bfloat16),
    "ASGD in float64": partial(train, make_optimizer=optim.ASGD, dtype=torch.float64),
    "accumulated gradients": partial(train, accumulate=2),
    "GradScaler": partial(train, scale=True),
    "AveragedModel": partial(train, average=swa_utils.AveragedModel),
    "a moving average": partial(
        train,
        make_model=MODELS["batch norm"],
        average=partial(swa_utils.AveragedModel, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)),
    ),
}

COSTLY = {"compiled", "partly compiled"}
