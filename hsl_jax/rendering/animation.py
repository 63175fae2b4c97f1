"""Adds a heading and a legend to images, and encodes them as a GIF or an MP4."""

import io
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from hsl_jax.errors import UserError
from hsl_jax.rendering.canvas import FOREGROUND, Canvas, Viewport, load_font
from hsl_jax.rendering.scene import LegendEntry

LINE_HEIGHT, BORDER_COLOR = 22, "#b0b0b0"
LAST_FRAME_SECONDS = 1.5


def draw_legend(entries: Sequence[LegendEntry], width: int) -> Image.Image:
    positions, x, y = [], 10.0, LINE_HEIGHT / 2 + 3
    for entry in entries:
        entry_width = 19 + load_font(12).getlength(entry.label)
        if x > 10 and x + entry_width > width - 5:
            x, y = 10, y + LINE_HEIGHT
        positions.append((x, y))
        x += entry_width + 14
    canvas = Canvas(Viewport(0, width, 0, y + LINE_HEIGHT / 2 + 3), width, "white")
    for entry, (x, y) in zip(entries, positions, strict=True):
        if entry.is_line:
            canvas.draw_line([(x, y), (x + 14, y)], entry.color, 3)
        else:
            canvas.draw_marker(x + 7, y, 7, entry.color, FOREGROUND, entry.sides, entry.rotation)
        canvas.draw_text(x + 19, y, entry.label, anchor="lm")
    return canvas.to_image()


def compose_frame(image: Image.Image, title: str, status: str, legend: Image.Image) -> Image.Image:
    """Pads the width and height to even numbers, as H.264 requires."""
    top = LINE_HEIGHT + 4
    width, height = image.width, top + image.height + legend.height
    frame = Image.new("RGB", (width + width % 2, height + height % 2), "white")
    frame.paste(image, (0, top))
    frame.paste(legend, (0, top + image.height))
    draw = ImageDraw.Draw(frame)
    draw.rectangle((0, top - 1, frame.width - 1, top + image.height), outline=BORDER_COLOR)
    draw.text((10, top / 2), title, FOREGROUND, load_font(13), "lm")
    draw.rectangle((width - 20 - load_font(13).getlength(status), 0, width, top - 2), "white")
    draw.text((width - 10, top / 2), status, FOREGROUND, load_font(13), "rm")
    return frame


def encode_animation(frames: Sequence[Image.Image], frame_rate: float, suffix: str) -> bytes:
    return (_encode_mp4 if suffix.lower() == ".mp4" else _encode_gif)(frames, frame_rate)


def _encode_gif(frames: Sequence[Image.Image], frame_rate: float) -> bytes:
    """With one palette for all frames, only the pixels that change are stored."""
    sample = np.concatenate([np.asarray(frame) for frame in frames[:: max(len(frames) // 8, 1)]])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    # Browsers slow down frames that are shorter than 20 ms.
    durations = [max(1000 / frame_rate, 20)] * len(rest) + [1000 * LAST_FRAME_SECONDS]
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return buffer.getvalue()


def _encode_mp4(frames: Sequence[Image.Image], frame_rate: float) -> bytes:
    """Avoids imageio's writer, which forks this process and can deadlock with JAX's threads."""
    from imageio_ffmpeg import get_ffmpeg_exe

    padded_frames = [*frames, *[frames[-1]] * round(frame_rate * LAST_FRAME_SECONDS)]
    width, height = frames[0].size
    input_options = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {frame_rate} -i -"
    options = f"-v error {input_options} -c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p"
    with tempfile.TemporaryDirectory() as directory:  # The MP4 muxer needs a seekable file.
        path = Path(directory, "animation.mp4")
        process = subprocess.run(
            [get_ffmpeg_exe(), *options.split(), path],
            input=b"".join(frame.tobytes() for frame in padded_frames),
            capture_output=True,
        )
        if process.returncode:
            reason = process.stderr.decode(errors="replace").partition("\n")[0]
            raise UserError(f"FFmpeg exited with status {process.returncode}: {reason}")
        return path.read_bytes()
