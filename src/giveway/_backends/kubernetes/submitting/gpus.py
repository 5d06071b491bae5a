"""This module says what each of a job's GPUs has to be, and how this cluster is asked for that."""

from collections.abc import Collection

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.submitting.pod_template import PodTemplate
from giveway._kube.translate import devices
from giveway._kube.translate.dra.extended import Choices
from giveway._kube.translate.gpu_request import models_of, wish_of
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.shares.claims import choices_for
from giveway._kube.translate.shares.means import Means, best_means, of_models, yet_to_come
from giveway._model.resources import WHOLE
from giveway._protocol.errors import UserError


def wants_a_part(spec: JobSpec) -> bool:
    """Return whether a part of a card would do. Several isolated GPUs are whole ones."""
    if spec.isolated and max(spec.gpus or 0, spec.nodes or 0) > 1:
        return False
    return bool(spec.mig or spec.isolated or spec.gpu_memory or spec.gpu_share)


def gpu_keys(spec: JobSpec) -> dict[str, str]:
    """Return the keys that stand for the options which describe a GPU."""
    is_part = wants_a_part(spec)
    stated = {
        "gpu-model": ",".join(spec.gpu_models),
        "gpu-fraction": spec.gpu_share and f"{spec.gpu_share / WHOLE:g}",
        "gpu-memory": spec.gpu_memory and f"{spec.gpu_memory}M",
        "mig": spec.mig,
        "isolated": is_part and spec.isolated and "true",
        "shared-gpus": is_part and not (spec.isolated or spec.mig) and "true",
    }
    return {PREFIX + key: str(value) for key, value in stated.items() if value}


class GpuOrder:
    """This is what the options and the template ask of each GPU, and the means that could do."""

    def __init__(
        self,
        spec: JobSpec,
        template: PodTemplate,
        means: Collection[Means],
        mixed_models: Collection[str],
    ) -> None:
        """`mixed_models` are those that could be partitioned under the mixed strategy."""
        keys = template.keys | gpu_keys(spec) | template.other_keys
        try:
            self.wish = wish_of(keys)
            self._means = of_models(means, models_of(keys)) or list(means)
        except NotSchedulable as error:
            raise UserError(f"the job's GPU cannot be read: {error}") from None
        self._could_be_mixed = any(each.model in mixed_models for each in self._means)
        self._stated, self.stated_count = _gpus_in(template)

    def best(self, count: int) -> list[Means]:
        return best_means(self._means, self.wish, count)

    def how_to_ask(self, count: int) -> tuple[str, Choices]:
        """Return the resource for a pod with so many GPUs, or else the choices of its claim."""
        offered = {each.resource for each in self._means}
        if self._stated and (self._stated in offered or "" not in offered):
            return self._stated, ()
        best = self.best(count) or self.best(1)
        if best:
            resource, choices = best[0].resource, choices_for(best, self.wish)
            return resource, () if resource else choices
        # The job waits for the cluster to grow, which is taken to be with more of the same kind.
        if offered == {""}:
            return "", choices_for([yet_to_come(self._means[0].driver, self.wish)], self.wish)
        if self.wish.profile and self._could_be_mixed:
            return devices.resource_of(self.wish.profile), ()
        is_amds = devices.AMD_GPU in offered and devices.NVIDIA_GPU not in offered
        return devices.AMD_GPU if is_amds else devices.NVIDIA_GPU, ()


def _gpus_in(template: PodTemplate) -> tuple[str | None, int]:
    """Return the GPU resource of the template's container, and how many. By default it is one."""
    resources = template.container.get("resources", {})
    for resource, amount in (resources.get("requests", {}) | resources.get("limits", {})).items():
        if devices.is_gpu(resource):
            if not (str(amount).isascii() and str(amount).isdecimal()):
                raise UserError(f"in the pod template, {resource} is not a whole number.")
            return resource, int(amount)
    return None, 1
