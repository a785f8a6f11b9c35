"""Redraw a video with a student. It needs PyAV: pip install av."""

import argparse

import av

import lcm_toolkit

parser = argparse.ArgumentParser(description=__doc__)
for name in ("student", "source", "target", "prompt"):
    parser.add_argument(name)
flags = parser.parse_args()

pipe = lcm_toolkit.load(flags.student)
with av.open(flags.source) as source, av.open(flags.target, "w") as target:
    video = source.streams.video[0]
    # A phone stores its frames sideways, and says by how much to turn them.
    frames = (x.to_image().rotate(x.rotation, expand=True) for x in source.decode(video))
    encoder = target.add_stream("h264", rate=video.average_rate)
    for number, image in enumerate(lcm_toolkit.stream(pipe, frames, flags.prompt, strength=0.5)):
        if number == 0:
            encoder.cctx.width, encoder.cctx.height = image.size
        target.mux(encoder.encode(av.VideoFrame.from_image(image)))
    target.mux(encoder.encode())
