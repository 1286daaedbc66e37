import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import EXAMPLES, example_latents, relative_error

from pylatent import PylatentError, extract
from pylatent.environments import LatentObservation, VectorLatentObservation
from pylatent.models import FCN5, TaskonomyEncoder

pytestmark = pytest.mark.filterwarnings(
    "ignore:builtin type .* has no __module__", "ignore:.*pkg_resources"
)  # Box2D's and pygame's


class Camera(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space=None):
        self.observation_space = space or gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, bool(action), False, {}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.filterwarnings("ignore:.*For Box action spaces")
def test_gymnasiums_checker_passes_on_car_racing(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = LatentObservation(gymnasium.make("CarRacing-v3"), FCN5().freeze())
    assert env.observation_space.shape == (8, 16, 16)
    check_env(env, skip_render_check=True)


def test_live_features_are_those_of_bulk_extraction(tmp_path, vae):
    plain = gymnasium.make("CarRacing-v3")
    wrapped = LatentObservation(gymnasium.make("CarRacing-v3"), EXAMPLES / "vae")
    frames, latents = (
        np.stack([env.reset(seed=1)[0], *(env.step(np.float32([0, 1, 0]))[0] for _ in range(4))])
        for env in (plain, wrapped)
    )
    np.savez(tmp_path / "0.npz", obs=frames, action=np.zeros((5, 3)))
    store = extract(tmp_path / "0.npz", vae, tmp_path / "store")
    assert relative_error(latents, store["mu"][:]) < 1e-5
    assert all(latent in wrapped.observation_space for latent in latents)


def test_taskonomys_space_holds_the_most_extreme_features_and_little_more():
    model = TaskonomyEncoder().freeze()
    space = LatentObservation(Camera(), model).observation_space
    spike = torch.zeros(1, 8, 16, 16)
    spike[:, :4, 0, 0], spike[:, 4:, 0, 0] = 1000, -1000
    extreme = model.groupnorm(spike)[0].numpy()
    assert extreme in space
    assert 1.01 * extreme not in space


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode)[:2])
def test_a_vector_of_environments_is_encoded_with_its_final_observations(vae, mode):
    plain, inner = (gymnasium.vector.SyncVectorEnv([Camera] * 3, autoreset_mode=mode) for _ in "ab")
    envs = VectorLatentObservation(inner, vae, field="logvar")
    assert (envs.single_observation_space.shape, envs.observation_space.shape) == ((32,), (3, 32))
    expected = example_latents(plain.reset(seed=5)[0])["logvar"]
    assert relative_error(envs.reset(seed=5)[0], expected) < 1e-5
    (frames, *_, raw), (latents, *_, infos) = (env.step([0, 1, 0]) for env in (plain, envs))
    assert relative_error(latents, example_latents(frames)["logvar"]) < 1e-5
    assert latents in envs.observation_space
    if mode is gymnasium.vector.AutoresetMode.SAME_STEP:
        final = example_latents(raw["final_obs"][1][None])["logvar"][0]
        assert relative_error(infos["final_obs"][1], final) < 1e-5
        assert infos["final_obs"][0] is None


def test_stacked_grey_and_dict_observations(vae):
    stacked = gymnasium.wrappers.FrameStackObservation(Camera(), 4)
    expected = example_latents(stacked.reset()[0])["mu"]
    assert relative_error(LatentObservation(stacked, vae).reset()[0], expected) < 1e-5

    grey, speed = gymnasium.spaces.Box(0, 255, (64, 64), np.uint8), gymnasium.spaces.Discrete(9)
    camera = Camera(gymnasium.spaces.Dict(pixels=grey, speed=speed))
    env = LatentObservation(camera, vae, key="pixels")
    raw, seen = camera.reset()[0], env.reset()[0]
    expected = example_latents(raw["pixels"][None, ..., None].repeat(3, 3))["mu"][0]
    assert relative_error(seen["pixels"], expected) < 1e-5
    assert seen["speed"] == raw["speed"]
    assert seen in env.observation_space


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_a_space_from_0_to_1_is_not_divided_by_255(vae, dtype):
    camera = Camera(gymnasium.spaces.Box(0, 1, (64, 64, 3), dtype))
    expected = example_latents(255 * camera.reset()[0][None])["mu"][0]
    assert relative_error(LatentObservation(camera, vae).reset()[0], expected) < 1e-5


@pytest.mark.parametrize("bounds", [(-1, 1), (0, 255), (-np.inf, np.inf)])
def test_floats_of_another_range_are_refused(vae, bounds):
    with pytest.raises(PylatentError, match="not bytes or floats from 0 to 1"):
        LatentObservation(Camera(gymnasium.spaces.Box(*bounds, (64, 64, 3))), vae)


def test_what_is_not_an_image_or_a_field_is_refused_at_once(vae):
    with pytest.raises(PylatentError, match=r"not images.*AddRenderObservation"):
        LatentObservation(gymnasium.make("CartPole-v1"), vae)
    with pytest.raises(PylatentError, match="Use one of mu, logvar"):
        LatentObservation(Camera(), vae, field="z")
