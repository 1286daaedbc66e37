"""A video through extraction: decoded once, uncounted, resumed and shared."""

import av
import numpy as np
import pytest
from cutting import watch_shards
from episode_sources import number_model, stored_numbers, write_video
from helpers import frames_encoded
from remote_sources import Traffic, upload
from store_jobs import fail_after

from pylatent import PylatentError, extract, open_store, verify
from pylatent.common.paths import PathTable
from pylatent.datasets.formats.episodes import frames
from pylatent.extraction import open_input, plan
from pylatent.images.video.decoding import Video
from pylatent.io.locations import locate
from pylatent.store.index import NotExactlyOnce, build_index

LENGTH = 300


@pytest.fixture
def video(tmp_path, monkeypatch):
    """Its chunks have 5 frames, its blocks 20 and its shards 60."""
    monkeypatch.setattr(frames, "CHUNK_BYTES", 5 * 48 * 64 * 3)
    monkeypatch.setattr(open_input, "FITTED_BYTES", 20 * 12)
    monkeypatch.setattr(plan, "UNIT_ROWS", 60)
    return write_video(tmp_path / "in/a.mp4", range(LENGTH), gop=25)


@pytest.fixture
def decoded(monkeypatch):
    ticks, decode = [], Video._decode

    def counting(*arguments, **options):
        for found in decode(*arguments, **options):
            ticks.append(found.tick)
            yield found

    monkeypatch.setattr(Video, "_decode", counting)
    return ticks


def assert_whole(store, step=1):
    assert stored_numbers(store["features"][:]) == list(range(0, LENGTH, step))
    np.testing.assert_allclose(store["timestamp"][:], np.arange(0, LENGTH, step) / 20)
    assert list(store.ids) == [f"a.mp4:{row}" for row in range(LENGTH // step)]


def test_a_video_is_decoded_once_and_never_counted(tmp_path, monkeypatch, video, decoded):
    shards, model = watch_shards(monkeypatch), number_model()
    with monkeypatch.context() as patch:
        patch.setattr(Video, "timeline", lambda _: pytest.fail("it was counted"))
        assert_whole(extract(video, model, tmp_path / "out"))
    assert len(decoded) <= LENGTH + 11  # the self-check takes the first few
    assert shards == [[("a.mp4", start, start + 60)] for start in range(0, LENGTH, 60)]
    assert "encoded again" in verify(tmp_path / "out", model=model)[-1]


@pytest.mark.parametrize("step", [1, 2])
def test_a_video_resumes_near_where_it_stopped(tmp_path, monkeypatch, video, decoded, step):
    model, out = number_model(), tmp_path / "out"
    with monkeypatch.context() as patch:
        fail_after(patch, 4 // step)
        with pytest.raises(PylatentError, match="No space"):
            extract(video, model, out, fps=20 / step)
    names = [file.stem for file in (out / "shards").iterdir()]
    with pytest.raises(NotExactlyOnce, match=r"the end of a\.mp4 is not stored"):
        build_index(locate(out), names, PathTable(["a.mp4"]), ())
    decoded.clear()
    assert_whole(store := extract(video, model, out, fps=20 / step), step)
    assert frames_encoded(store) == 60 // step
    assert len(decoded) < LENGTH * 0.8  # with the stored rows that are checked
    assert frames_encoded(extract(video, model, out, fps=20 / step)) == 0


def test_ranks_share_a_video_from_key_frames(tmp_path, video, decoded):
    model = number_model()
    extract(video, model, tmp_path / "out", share="2/3")
    assert len(decoded) < LENGTH // 2
    for rank in 0, 1:
        extract(video, model, tmp_path / "out", share=f"{rank}/3")
    assert_whole(open_store(tmp_path / "out"))


def test_workers_share_a_long_video_and_stream_short_ones(tmp_path, video):
    for number in range(3):
        write_video(video.with_name(f"b{number}.mp4"), [1000 + number] * 2)
    store = extract(video.parent, number_model(), tmp_path / "out", devices="cpu,cpu")
    short = np.repeat([1000, 1001, 1002], 2).tolist()
    assert stored_numbers(store["features"][:]) == [*range(LENGTH), *short]


def test_damage_late_in_a_video_drops_its_earlier_rows_too(tmp_path, video):
    with av.open(video) as container:
        late = [packet.pos for packet in container.demux() if packet.size][-25]
    data = bytearray(video.read_bytes())
    data[late : late + 30] = bytes(30)
    video.write_bytes(data)
    write_video(video.with_name("b.mp4"), range(7))
    store = extract(video.parent, number_model(), tmp_path / "out", allow_skips=True)
    assert list(store.manifest["failures"]) == ["a.mp4"]
    assert stored_numbers(store["features"][:]) == list(range(7))


def test_a_video_at_a_url_is_downloaded_once(tmp_path, monkeypatch, video, bucket):
    url, traffic = upload(video.parent, f"{bucket}/in"), Traffic(monkeypatch)
    assert_whole(extract(url, number_model(), tmp_path / "out"))
    assert traffic.sent == {"a.mp4": video.stat().st_size}
