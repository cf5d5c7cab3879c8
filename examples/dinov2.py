"""Runs the pretrained DINOv2 vision transformer on a photograph, with warpfit's attention and with PyTorch's.

It prints the kernel that warpfit chose, the difference between the two results and both times, and saves a picture in
which patches with like features have like colours. It uses the GPU if there is one, and there it also tries the 8-bit
precisions.
"""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

import warpfit

# DINOv2 was trained on pictures that were normalised with ImageNet's statistics.
MEAN = torch.tensor([0.485, 0.456, 0.406])
DEVIATION = torch.tensor([0.229, 0.224, 0.225])

EIGHT_BIT = ("int8_fp16", "int8_fp8")


def warpfit_attention(
    precision: str,
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """All that transformers needs. It passes heads ahead of tokens, and wants tokens ahead of heads back."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return warpfit.attention(q, k, v, scale=scaling, mask=mask, precision=precision), None


def load_photograph(path: Path | None, size: int, patch: int) -> Image.Image:
    """Scales the longer side to about `size` pixels, and both sides to whole patches."""
    if path is None:
        from skimage import data

        photograph = Image.fromarray(data.chelsea())
    else:
        photograph = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    width, height = (max(2, round(side * size / max(photograph.size) / patch)) * patch for side in photograph.size)
    return photograph.resize((width, height), Image.Resampling.BICUBIC)


def to_pixels(photograph: Image.Image) -> Tensor:
    values = torch.frombuffer(bytearray(photograph.tobytes()), dtype=torch.uint8)
    pixels = values.view(photograph.height, photograph.width, 3) / 255
    return ((pixels - MEAN) / DEVIATION).permute(2, 0, 1)[None]


def run(model: Any, implementation: str, pixels: Tensor, repeats: int) -> tuple[Tensor, float]:
    """Returns the features of the tokens, and the median seconds of a pass. The first, which compiles, is left out."""
    model.set_attn_implementation(implementation)
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        features = model(pixels).last_hidden_state[0]
        warpfit.check()  # Waits for the GPU.
        times.append(time.perf_counter() - start)
    return features.float().cpu(), statistics.median(times[1:])


def draw(photograph: Image.Image, features: Tensor, patch: int) -> Image.Image:
    """Puts the photograph beside the first three principal components of its patches, as red, green and blue."""
    columns, rows = photograph.width // patch, photograph.height // patch
    patches = features[-rows * columns :]
    patches = patches - patches.mean(0)
    components = patches @ torch.linalg.svd(patches, full_matrices=False).Vh[:3].T
    colours = torch.sigmoid(1.5 * components / components.std(0).clamp(min=1e-6))
    small = Image.frombytes("RGB", (columns, rows), bytes((255 * colours).byte().flatten().tolist()))

    picture = Image.new("RGB", (2 * photograph.width, photograph.height))
    picture.paste(photograph, (0, 0))
    picture.paste(small.resize(photograph.size, Image.Resampling.NEAREST), (photograph.width, 0))
    return picture


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, help="a picture (default: scikit-image's cat)")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--size", type=int, help="pixels of the longer side (default: 1344 on a GPU, else 672)")
    parser.add_argument("--output", type=Path, default=Path("demo.png"), help="the picture to save (default: demo.png)")
    return parser.parse_args()


@torch.inference_mode()
def main() -> int:
    arguments = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)

    transformers.logging.disable_progress_bar()
    for precision in ("exact", *EIGHT_BIT):
        transformers.AttentionInterface.register(
            f"warpfit_{precision}", functools.partial(warpfit_attention, precision)
        )
    model = transformers.AutoModel.from_pretrained(arguments.model, dtype=dtype).to(device)
    patch, heads = model.config.patch_size, model.config.num_attention_heads
    photograph = load_photograph(arguments.photograph, arguments.size or (1344 if on_gpu else 672), patch)
    pixels = to_pixels(photograph).to(device, dtype)

    repeats = 20 if on_gpu else 3
    expected, stock_seconds = run(model, "sdpa", pixels, repeats)
    features, seconds = run(model, "warpfit_exact", pixels, repeats)
    difference = float((features - expected).norm() / expected.norm())

    q = pixels.new_empty(1, len(features), heads, model.config.hidden_size // heads)
    print(f"{arguments.model} on {photograph.width} x {photograph.height} pixels, {len(features)} tokens\n")
    print(warpfit.explain(warpfit.attention, q, q, q), end="\n\n")
    print(f"difference from stock PyTorch   {difference:.1e} of the features' norm")
    print(f"whole model, warpfit            {seconds * 1e3:.1f} ms")
    print(f"whole model, stock PyTorch      {stock_seconds * 1e3:.1f} ms")
    draw(photograph, features, patch).save(arguments.output)
    print(f"picture of the features         {arguments.output}")

    print("" if on_gpu else "\nThe 8-bit precisions need a GPU: on the CPU they run the exact path.")
    for precision in EIGHT_BIT if on_gpu else ():
        lossy, seconds = run(model, f"warpfit_{precision}", pixels, repeats)
        kernels = warpfit.explain(warpfit.attention, q, q, q, precision=precision).kernels
        kernel = next(each.name for each in kernels if each.name.startswith("attention_forward"))
        loss = float((lossy - expected).norm() / expected.norm())
        print(f"whole model, {precision:19}{seconds * 1e3:.1f} ms, difference {loss:.1e}, on {kernel}")

    # Rounding differs between any two kernels, and twelve layers amplify it.
    if not difference < (2e-2 if on_gpu else 1e-4):
        print("The two results differ by more than rounding explains.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:  # The photograph, the model or the output could not be opened.
        sys.exit(f"dinov2.py: {error}")
