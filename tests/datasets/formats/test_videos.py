"""Video files, against the ffmpeg command and against frames that show their own numbers."""

import gc
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from episode_sources import (
    ffmpeg,
    ffmpeg_frames,
    number_model,
    numbers_in,
    stored_numbers,
    write_video,
)
from helpers import counts, frames_encoded, random_images
from PIL import Image

from pylatent import Loader, PylatentError, extract, open_dataset
from pylatent.images.video.decoding import Video

DATA = Path(os.environ.get("PYLATENT_TEST_DATA", "nowhere"), "videos")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="PYLATENT_TEST_DATA is not set")
CODECS = {
    "a.mp4": "libx264",
    "b.mkv": "libx264",
    "c.webm": "libvpx-vp9",
    "d.MOV": "mjpeg",
    "e.avi": "mpeg4",
    "f.avi": "libx264",
    "g.webm": "libvpx",
}


def streamed(file, **options):
    (source,) = open_dataset(file, **options).inputs
    chunks, columns = zip(*source.stream(), strict=True)
    return np.concatenate([x.images for x in chunks]), np.array([x["timestamp"] for x in columns])


@pytest.mark.parametrize("name", CODECS)
def test_every_frame_is_a_row_in_any_order(tmp_path, name):
    data = open_dataset(file := write_video(tmp_path / name, range(70), CODECS[name]))
    frames, seconds = streamed(file)
    assert numbers_in(frames) == list(range(70))
    np.testing.assert_allclose(seconds, np.arange(70) / 20)
    np.testing.assert_array_equal(data.columns["timestamp"], seconds)
    for rows in [69, 0, 41, 9, 10, 41], *([row] for row in range(17, 23)), range(70):
        assert numbers_in(data[list(rows)]) == list(rows)


@needs_data
@pytest.mark.parametrize(
    "name",
    [
        "av1_video.mkv",
        "bt601_full_range.mp4",
        "bt601_limited_range.mp4",
        "bt709_full_range.mp4",
        "discard_first_keyframe.mp4",
        "h265_video.mp4",
        "nasa_13013_rotated.mp4",
    ],
)
def test_real_videos_have_the_ffmpeg_commands_pixels(name):
    expected, data = ffmpeg_frames(DATA / name), open_dataset(DATA / name)
    assert len(data) == len(expected)
    found, expected = data[:: len(data) // 5], expected[:: len(data) // 5]
    # Its builds for other CPUs round otherwise. A wrong matrix or range is off by over 3.
    assert np.abs(found.astype(int) - expected).mean() < 1


@needs_data
def test_ten_bits_and_a_late_start_are_read_and_a_second_stream_is_named():
    found, expected = streamed(file := DATA / "h264_10bits.mp4")[0], ffmpeg_frames(file)
    assert np.median(np.abs(found.astype(int) - expected)) <= 1
    frames, seconds = streamed(DATA / "test_non_zero_start.mp4")
    assert (frames.shape, seconds[0]) == ((12, 112, 199, 3), 0)
    assert counts(open_dataset(DATA / "nasa_13013.mp4").ignored) == {"another video stream": 1}


@pytest.fixture
def smooth(tmp_path):
    Image.fromarray(random_images(3, 4, 3)).resize((64, 48)).save(file := tmp_path / "x.png")
    return file


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (0, -1, 1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1)])
def test_a_video_is_turned_and_mirrored_as_ffmpeg_does(tmp_path, smooth, matrix):
    ffmpeg("-i", smooth, "-pix_fmt", "yuv420p", file := tmp_path / "a.mp4")
    data, (a, b, c, d) = bytearray(file.read_bytes()), (x << 16 for x in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    file.write_bytes(data)
    assert np.abs(open_dataset(file)[:].astype(int) - ffmpeg_frames(file)).mean() < 1


def test_pixels_are_made_square(tmp_path, smooth):
    ffmpeg("-i", smooth, "-vf", "setsar=3/2", "-pix_fmt", "yuv420p", file := tmp_path / "a.mkv")
    expected = ffmpeg_frames(file, "-vf", "scale=iw*sar:ih")
    assert expected.shape == (1, 48, 96, 3)
    assert np.abs(open_dataset(file)[:].astype(int) - expected).mean() < 2


@pytest.mark.parametrize(("transfer", "name"), [("smpte2084", "PQ"), ("arib-std-b67", "HLG")])
def test_hdr_is_refused_with_a_command_that_converts_it(tmp_path, smooth, transfer, name):
    tags = "-color_trc", transfer, "-color_primaries", "bt2020", "-colorspace", "bt2020nc"
    ffmpeg("-i", smooth, "-pix_fmt", "yuv420p10le", *tags, file := tmp_path / "a.mp4")
    with pytest.raises(PylatentError, match=rf"a\.mp4: is HDR \({name}\)") as caught:
        open_dataset(file)[0]
    ffmpeg("-i", file, "-vf", str(caught.value).split("-vf ")[1].split()[0], tmp_path / "b.mp4")
    assert open_dataset(tmp_path / "b.mp4")[:].shape == (1, 48, 64, 3)


def test_fps_picks_frames_by_time_at_a_variable_rate(tmp_path):
    times = [40, 50, 60, 289, 290, 300, 1400, 1410, 1539, 1545, 1790]
    file = write_video(tmp_path / "a.mkv", range(len(times)), milliseconds=times)
    frames, seconds = streamed(file, fps=4)
    assert numbers_in(frames) == numbers_in(open_dataset(file, fps=4)[:]) == [0, 3, 6, 8, 10]
    np.testing.assert_allclose(seconds, [0, 0.249, 1.36, 1.499, 1.75])
    assert len(open_dataset(file, fps=1000)) == len(times)
    for wrong in 0, -1, float("nan"), "4":
        with pytest.raises(PylatentError, match="`fps` is"):
            open_dataset(file, fps=wrong)


def test_the_headers_count_is_not_trusted(tmp_path):
    data = bytearray(write_video(file := tmp_path / "a.avi", range(30), "mpeg4").read_bytes())
    for chunk, offset in (b"avih", 24), (b"strh", 40):
        struct.pack_into("<I", data, data.index(chunk) + offset, 7)
    file.write_bytes(data)
    assert numbers_in(streamed(file)[0]) == numbers_in(open_dataset(file)[:]) == list(range(30))


def test_times_in_the_order_of_decoding_still_give_each_frame_in_its_place(tmp_path):
    write_video(tmp_path / "a.h264", range(40))
    ffmpeg("-r", 20, "-i", tmp_path / "a.h264", "-c", "copy", file := tmp_path / "a.mp4")
    assert numbers_in(streamed(file)[0]) == numbers_in(ffmpeg_frames(file))
    assert numbers_in(open_dataset(file)[[-9, -8, -7]]) == [31, 32, 33]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_jump_into_an_open_gop_finds_the_frames_before_its_key_frame(tmp_path, name):
    source, options = write_video(tmp_path / "x.mp4", range(40)), "open-gop=1:keyint=12:b-adapt=0"
    ffmpeg("-i", source, "-x264-params", f"{options}:scenecut=0:bframes=7", tmp_path / name)
    data = open_dataset(tmp_path / name)
    assert [numbers_in(data[row : row + 3]) for row in range(38)] == [
        [row, row + 1, row + 2] for row in range(38)
    ]
    ffmpeg("-ss", 0.8, "-i", tmp_path / name, "-c", "copy", cut := tmp_path / f"cut-{name}")
    expected = numbers_in(ffmpeg_frames(cut))
    assert numbers_in(streamed(cut)[0]) == numbers_in(open_dataset(cut)[:]) == expected


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
        ("a.avi", {}),
    ],
)
def test_a_cut_file_fails_by_name_and_the_others_are_stored(tmp_path, name, options):
    data = write_video(file := tmp_path / "in" / name, range(60), **options).read_bytes()
    (tmp_path / "in" / f"whole{file.suffix}").write_bytes(data)
    file.write_bytes(data[: len(data) * 2 // 3])
    store = extract(file.parent, number_model(), tmp_path / "out", allow_skips=True)
    assert stored_numbers(store["features"][:]) == list(range(60))
    assert f"{name}: is damaged or unreadable (it is cut short" in store.manifest["failures"][name]


@pytest.mark.parametrize("name", ["b.mkv", "c.webm", "e.avi"])
@pytest.mark.parametrize("length", [300, None])
def test_zeros_from_an_unfinished_download_fail_the_video(tmp_path, name, length):
    data = bytearray(write_video(file := tmp_path / name, range(200), CODECS[name]).read_bytes())
    hole = slice(len(data) // 2, length and len(data) // 2 + length)
    data[hole] = bytes(len(data[hole]))
    file.write_bytes(data)
    for read in streamed, lambda file: len(open_dataset(file)):
        with pytest.raises(PylatentError, match=rf"{name}: .* has a hole"):
            read(file)


@pytest.mark.parametrize(
    "options",
    [
        ("-x264-params", "intra-refresh=1:keyint=24:bframes=0", "-f", "mp4"),
        ("-c:v", "rawvideo", "-pix_fmt", "pal8", "-f", "avi"),
    ],
)
def test_where_a_key_frame_is_not_enough_decoding_starts_from_the_first(tmp_path, options):
    ffmpeg("-i", write_video(tmp_path / "x.mp4", range(90)), *options, file := tmp_path / "a.mp4")
    data = open_dataset(file)
    assert [numbers_in(data[[x, x + 30]]) for x in range(0, 60, 7)] == [
        [x, x + 30] for x in range(0, 60, 7)
    ]


def test_a_read_leaves_no_decoder_for_a_forked_worker_to_wait_for(tmp_path, request):
    data = open_dataset(write_video(tmp_path / "a.mp4", range(20)))
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    assert numbers_in(data[[3]]) == [3]
    assert not any(type(x) is Video for x in gc.get_objects())


def test_other_kinds_of_video_are_named_beside_those_that_are_read(tmp_path):
    write_video(tmp_path / "a.mp4", range(2))
    (tmp_path / "b.wmv").touch()
    with pytest.raises(PylatentError, match=r"a\.mp4\) and unreadable video .*b\.wmv.* as mp4"):
        open_dataset(tmp_path)


def test_a_damaged_frame_fails_the_whole_video(tmp_path):
    data = bytearray(write_video(file := tmp_path / "a.mp4", range(60)).read_bytes())
    middle = (data.index(b"mdat") + data.index(b"moov")) * 2 // 3
    data[middle : middle + 200] = bytes(200)
    file.write_bytes(data)
    with pytest.raises(PylatentError, match=r"a\.mp4: is damaged"):
        extract(file, number_model(), tmp_path / "out")


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile real.avi\n", "#EXTM3U\n#EXTINF:1,\nreal.avi\n", ""]
)
def test_a_playlist_under_a_videos_name_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "real.avi", range(3), "mpeg4")
    (tmp_path / "a.mp4").write_text(text)
    with pytest.raises(PylatentError, match=r"a\.mp4: is (not an mp4|empty)"):
        open_dataset("a.mp4")[0]


def test_videos_become_episodes_with_timestamps(tmp_path):
    write_video(tmp_path / "in/10.mp4", range(100, 130))
    write_video(tmp_path / "in/2.webm", range(45), "libvpx-vp9")
    store = extract(tmp_path / "in", model := number_model(), tmp_path / "out", fps=10)
    assert stored_numbers(store["features"][:]) == [*range(0, 45, 2), *range(100, 130, 2)]
    assert (store.episodes, store.ids[24]) == (["2.webm", "10.mp4"], "10.mp4:1")
    windows = store.windows(3, frame_skip=7, episodes=[1])
    assert (len(windows), stored_numbers(windows[0]["features"])) == (1, [100, 114, 128])
    np.testing.assert_allclose(windows[0]["timestamp"], [0, 0.7, 1.4])
    assert frames_encoded(extract(tmp_path / "in", model, tmp_path / "out", fps=10)) == 0
    with pytest.raises(PylatentError, match=r"was made with fps 10\.0, not 5\.0"):
        extract(tmp_path / "in", model, tmp_path / "out", fps=5)


@pytest.mark.parametrize(
    ("lengths", "threads"),
    [([9], {9: 2}), ([9, 10], {9: 1, 10: 1}), ([9, 30], {9: 1, 30: 2})],
)
def test_only_short_clips_among_others_get_one_thread(tmp_path, monkeypatch, lengths, threads):
    found, frames = {}, Video.frames

    def noted(video):
        found[video._stream.frames] = video._stream.codec_context.thread_count
        return frames(video)

    monkeypatch.setattr(Video, "frames", noted)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("pylatent.extraction.streaming.rows_in_a_part", lambda job: 5)
    for length in lengths:
        write_video(tmp_path / f"in/{length}.mp4", range(length))
    store = extract(tmp_path / "in", number_model(), tmp_path / "out")
    assert stored_numbers(store["features"][:]) == [x for n in lengths for x in range(n)]
    assert found == threads


@pytest.mark.parametrize("in_memory", [True, False])
def test_the_loader_gives_each_frame_once(tmp_path, in_memory):
    data = open_dataset(write_video(tmp_path / "a.mp4", range(40)))
    batches = [x for x, _ in Loader(data, 16, train=True, in_memory=in_memory, device="cpu")]
    found = numbers_in(np.concatenate(batches).transpose(0, 2, 3, 1) * 255)
    assert found != sorted(found) == list(range(40))
