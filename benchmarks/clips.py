"""Loading video and short speech on one core, beside stock decoding and the stock processor: python -m benchmarks.clips

Times are the CPU's. Both sides must give the same frames or features, or the benchmark stops.
"""

import time
from functools import partial

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import load_video

from benchmarks import data, measuring, models
from benchmarks.measuring import Figure
from mm_datamodule import MultimodalDataModule

_SECONDS, _RATE, _SIZE = 30, 30, (1280, 720)
_FRAME_PIXELS = 448 * 252
_SOUND_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}{% if p.type == 'audio' %}"
    "<|audio_bos|><|AUDIO|><|audio_eos|>{% else %}{{ p.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_clip(path, scratch):
    """A slow pan over a texture, in H.264 with x264's usual structure: B-frames, and a keyframe each 250 frames."""
    picture = np.asarray(Image.open(data.jpeg(scratch, 1024, 512)).resize((2 * _SIZE[0], _SIZE[1])))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", _RATE, {"preset": "veryfast"}, width=_SIZE[0], height=_SIZE[1])
        for number in range(_SECONDS * _RATE):
            frame = av.VideoFrame.from_ndarray(picture[:, number : number + _SIZE[0]].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_speech(path, seconds):
    samples = np.random.default_rng(0).integers(-3000, 3000, (1, int(16000 * seconds)), np.int16)
    with av.open(path, "w") as container:
        stream = container.add_stream("flac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])


def timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def compare(what, module, stock, field, rounds):
    """`stock` gives the processor's output for each row, in the order in which the module gives them."""
    loader = module.train_dataloader()
    sides = {"ours": lambda: [batch[field] for batch in loader], "stock": lambda: [one[field] for one in stock()]}
    results = measuring.interleaved({name: partial(timed, side) for name, side in sides.items()}, rounds)
    for ours, theirs in zip(results["ours"][0][1], results["stock"][0][1], strict=True):
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, atol=1e-4):
            raise measuring.UnequalWorkError(f"The sides differ in their {field}.")
    speeds = {name: [len(result) / seconds for seconds, result in each] for name, each in results.items()}
    return Figure(what=what, beside="stock", unit="samples a second", ours=speeds["ours"], theirs=speeds["stock"])


def _module(scratch, name, rows, **settings):
    path = data.write_rows(scratch / f"{name}.jsonl", rows)
    usual = dict(max_length=16384, batching="pad", shuffle=False, num_workers=0, cache_dir=scratch / "cache")
    return MultimodalDataModule(mixture=str(path), **usual | settings)


def video(scratch, rounds):
    if not (path := scratch / "clip.mp4").exists():
        write_clip(str(path), scratch)
    row = {"video": path.name, "question": "What moves?", "answer": "All of it."}
    budget = {"fps": 2, "max_pixels": _FRAME_PIXELS}
    module = _module(scratch, "clip", [row], model_name_or_path=models.location("qwen2_vl", scratch), video=budget)
    size = {"shortest_edge": _FRAME_PIXELS // 2, "longest_edge": _FRAME_PIXELS}

    def stock():
        frames, _ = load_video(str(path), fps=2, backend="pyav")
        text = "<|vision_start|><|video_pad|><|vision_end|>What moves?"
        return [module.processor(text=text, videos=[frames], size=size, do_sample_frames=False, return_tensors="pt")]

    return compare(
        f"A clip of {_SECONDS} s in 720p, at 2 frames a second", module, stock, "pixel_values_videos", rounds
    )


def speech(scratch, rounds, count=32):
    paths = [scratch / f"speech{number}.flac" for number in range(count)]
    for number, path in enumerate(paths):
        write_speech(str(path), 2 + 6 * number / count)
    tokenizer = models.stand_in_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]})
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), tokenizer, _SOUND_TEMPLATE)
    rows = [{"audio": path.name, "question": "Write it down.", "answer": "Hiss."} for path in paths]

    def stock():
        for path in paths:
            with av.open(str(path)) as container:
                samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]) / np.float32(
                    2**15
                )
            text = "<|audio_bos|><|AUDIO|><|audio_eos|>Write it down."
            yield processor(text=text, audio=[samples], sampling_rate=16000, return_tensors="pt")

    module = _module(scratch, "speech", rows, processor=processor)
    return compare("Speech of 2 to 8 s, for Qwen2-Audio", module, stock, "input_features", rounds)


def main(arguments=None):
    options = measuring.command_line(__doc__).parse_args(arguments)
    options.scratch.mkdir(parents=True, exist_ok=True)
    measuring.use_one_thread()
    with measuring.one_core():
        measuring.report("clips", [part(**vars(options)) for part in (speech, video)], options.scratch)


if __name__ == "__main__":
    main()
