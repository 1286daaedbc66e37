"""The fused operation in Triton, laid out as csrc/preprocess/cuda/body.h is.

A program takes BLOCK parts of one image. A part is LANES outputs in each plane, which is one
16-byte store; its pixels are loaded as aligned words unless the image is shifted or mirrored.
"""

import triton
import triton.language as tl


@triton.jit
def load_words(start, mask, COUNT: tl.constexpr):
    """Load COUNT aligned 32-bit words."""
    pointer = start.to(tl.pointer_type(tl.uint32))
    words = ()
    for number in tl.static_range(COUNT):
        words = words + (tl.load(pointer + number, mask, 0),)
    return words


@triton.jit
def pick_bytes(words, positions, COUNT: tl.constexpr):
    """Take bytes from words. A thread's positions are constants, so these selects fold away."""
    word = words[0] + 0 * positions
    for number in tl.static_range(1, COUNT):
        word = tl.where(positions // 4 == number, words[number], word)
    return ((word >> (positions % 4 * 8)) & 255).to(tl.float32)


@triton.jit
def of_channel(values, channel):
    """Select one of four values by channel."""
    low = tl.where(channel == 0, tl.cast(values[0], tl.float32), tl.cast(values[1], tl.float32))
    high = tl.where(channel == 2, tl.cast(values[2], tl.float32), tl.cast(values[3], tl.float32))
    return tl.where(channel < 2, low, high)


@triton.jit
def store(to, values, mask):
    """Store float32 values in the pointer's type, rounding to nearest-even."""
    if to.dtype.element_ty == tl.bfloat16:  # by hand, because Triton's interpreter misrounds
        bits = values.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(to, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(to, values.to(to.dtype.element_ty), mask)


@triton.jit
def clip(pointer, low, high):
    """Load an int64, clipped to [low, high], as int32."""
    return tl.minimum(tl.maximum(tl.load(pointer), low), high).to(tl.int32)


@triton.jit
def preprocess_kernel(
    images, out, boxes, shifts, flips,
    height, width, channels, first_channel, blocks_per_image,
    image_stride, row_stride, pixel_stride, channel_stride,
    offset0, offset1, offset2, offset3, gain0, gain1, gain2, gain3, fill0, fill1, fill2, fill3,
    BOXES: tl.constexpr, SHIFTS: tl.constexpr, FLIPS: tl.constexpr,
    GROUP: tl.constexpr,  # channels in this launch, at most 4
    SPREAD: tl.constexpr,  # outputs that a pixel has in a row: GROUP if they are interleaved, or 1
    CHANNELS_LAST: tl.constexpr,
    SOURCE: tl.constexpr,  # 1 packed, 2 planar, each with strides that keep words aligned; else 0
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Convert BLOCK parts of one image."""
    PLANES: tl.constexpr = GROUP // SPREAD
    image = (tl.program_id(0) // blocks_per_image).to(tl.int64)
    parts_per_row = width * SPREAD // LANES
    part = (tl.program_id(0) % blocks_per_image) * BLOCK + tl.arange(0, BLOCK)[:, None]
    y = part // parts_per_row
    active = y < height
    lane = tl.arange(0, LANES)[None, :]
    first = (part - y * parts_per_row) * LANES
    x = (first + lane) // SPREAD
    lane_channel = (first + lane) % SPREAD

    source_y, source_x = y, x
    pixels = images + image * image_stride + tl.cast(first_channel, tl.int64) * channel_stride
    in_words = pixels.to(tl.int64) % 4 == 0
    if FLIPS:
        mirror = tl.load(flips + image) != 0
        source_x = tl.where(mirror, width - 1 - x, x)
        in_words &= ~mirror
    shown = active & (x >= 0)
    row_inside = active
    if SHIFTS:
        dx = clip(shifts + 2 * image + 1, -width, width)
        source_y += clip(shifts + 2 * image, -height, height)
        source_x += dx
        row_inside &= (source_y >= 0) & (source_y < height)
        shown = row_inside & (source_x >= 0) & (source_x < width)
        in_words &= dx == 0
    if BOXES:
        top, bottom = clip(boxes + 4 * image, 0, height), clip(boxes + 4 * image + 2, 0, height)
        left, right = clip(boxes + 4 * image + 1, 0, width), clip(boxes + 4 * image + 3, 0, width)
        shown &= (y < top) | (y >= bottom) | (x < left) | (x >= right)

    row = pixels + source_y.to(tl.int64) * row_stride
    if SOURCE != 0 and in_words:
        planes = ()
        if SOURCE == 1:
            words = load_words(row + first * PLANES, row_inside, LANES * PLANES // 4)
        for c in tl.static_range(PLANES):
            if SOURCE == 1:
                loaded = pick_bytes(words, lane * PLANES + c, LANES * PLANES // 4)
            else:
                start = row + first + c * tl.cast(channel_stride, tl.int64)
                loaded = pick_bytes(load_words(start, row_inside, LANES // 4), lane, LANES // 4)
            planes = planes + (loaded,)
    else:
        planes = ()
        for c in tl.static_range(PLANES):
            at = (
                source_x.to(tl.int64) * pixel_stride
                + (lane_channel + c).to(tl.int64) * channel_stride
            )
            planes = planes + (tl.load(row + at, shown, 0).to(tl.float32),)

    parts = tl.cast(height, tl.int64) * parts_per_row
    for c in tl.static_range(PLANES):
        channel = lane_channel + c
        values = tl.where(shown, planes[c], of_channel((fill0, fill1, fill2, fill3), channel))
        values -= of_channel((offset0, offset1, offset2, offset3), channel)
        values *= of_channel((gain0, gain1, gain2, gain3), channel)
        # In whole parts, from which the compiler sees that each store is aligned.
        if SPREAD > 1:
            index = image * parts + part
        elif CHANNELS_LAST:
            index = (image * parts + part) * channels + first_channel + c
        else:
            index = (image * channels + first_channel + c) * parts + part
        store(out + (index * LANES + lane), values, active)
