"""Gymnasium wrappers that show an agent latents in place of pixels."""

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from .errors import PylatentError, import_extra
from .models import Model, load_model
from .models.names import Name

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_extra("gymnasium", "gymnasium")

# Gymnasium's checker takes an infinite bound for a mistake.
_LARGEST = float(np.finfo(np.float32).max)


class _Observer:
    """Maps observations to one field of a model's latents. Leading axes are kept."""

    def __init__(
        self,
        space: Any,
        model: Model | Name,
        field: str | None,
        key: str | None,
        max_value: float | None,
    ) -> None:
        self.model = model if isinstance(model, Model) else load_model(model)
        self.key = key
        members = dict(space.spaces) if isinstance(space, gymnasium.spaces.Dict) else {}
        pixels = space if key is None else members.get(key)
        if not isinstance(pixels, gymnasium.spaces.Box) or len(pixels.shape) < 2:
            raise PylatentError(
                f"the observations are {space}, not images{f' under {key!r}' * bool(key)}. Give "
                "`key` for a Dict space, or add gymnasium.wrappers.AddRenderObservation."
            )
        if -np.inf < pixels.low.min() < 0 or (
            pixels.dtype != np.uint8 and (max_value or pixels.high.max()) != 1
        ):
            raise PylatentError(
                f"the observations are {pixels}, not bytes or floats from 0 to 1. "
                "Put this wrapper inside the one that scales them."
            )
        self.max_value = max_value or (1.0 if pixels.high.max() == 1 else 255.0)
        self.is_grey = len(pixels.shape) == 2
        latents = self._encode(np.zeros(pixels.shape, pixels.dtype))
        self.field = next(iter(latents)) if field is None else field
        if self.field not in latents:
            raise PylatentError(f"`field={field!r}`: is unknown. Use one of {', '.join(latents)}.")
        bounds = (-1, 1) if self.model.outputs.normalize else self.model.latent_bounds(self.field)
        low, high = np.clip(bounds, -_LARGEST, _LARGEST).tolist()
        self.space: Any = gymnasium.spaces.Box(low, high, latents[self.field].shape, np.float32)
        if key is not None:
            self.space = gymnasium.spaces.Dict(list((members | {key: self.space}).items()))

    def __call__(self, observation: Any) -> Any:
        if self.key is None:
            return self._encode(observation)[self.field]
        return {**observation, self.key: self._encode(observation[self.key])[self.field]}

    def _encode(self, pixels: Any) -> dict[str, npt.NDArray[np.float32]]:
        pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)
        images = pixels[..., None] if self.is_grey else pixels
        leading, frame = images.shape[:-3], images.shape[-3:]
        latents = self.model.encode(images.reshape(-1, *frame), max_value=self.max_value)
        return {
            name: values.float().numpy(force=True).reshape((*leading, *values.shape[1:]))
            for name, values in latents.items()
        }


class LatentObservation(
    gymnasium.ObservationWrapper[Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    """A wrapper whose observations are the model's `field`: by default `mu` or `features`.

    `key` names the image in a Dict observation, whose other members pass through.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        model: Model | Name,
        *,
        field: str | None = None,
        key: str | None = None,
        max_value: float | None = None,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, model=model, field=field, key=key, max_value=max_value, _disable_deepcopy=True
        )
        gymnasium.ObservationWrapper.__init__(self, env)
        self._observer = _Observer(env.observation_space, model, field, key, max_value)
        self.observation_space = self._observer.space

    def observation(self, observation: Any) -> Any:
        """Encode an observation."""
        return self._observer(observation)


class VectorLatentObservation(gymnasium.vector.VectorWrapper):
    """`LatentObservation` for a vector of environments, whose frames are encoded as one batch."""

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        model: Model | Name,
        *,
        field: str | None = None,
        key: str | None = None,
        max_value: float | None = None,
    ) -> None:
        super().__init__(env)
        self._observer = _Observer(env.single_observation_space, model, field, key, max_value)
        space = self.single_observation_space = self._observer.space
        self.observation_space = gymnasium.vector.utils.batch_space(space, env.num_envs)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Reset the environments, and encode their observations."""
        observations, infos = self.env.reset(**options)
        return self._observer(observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Step the environments, and encode their observations, final ones included."""
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        if "final_obs" in infos:  # where an environment resets in the step that ends it
            finals = np.full(self.num_envs, None, object)
            for number in np.flatnonzero(infos["_final_obs"]):
                finals[number] = self._observer(infos["final_obs"][number])
            infos = infos | {"final_obs": finals}
        return self._observer(observations), rewards, terminations, truncations, infos
