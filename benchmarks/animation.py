"""Make the README's animation, in which pretrained agents play side by side at 512 × 512.

    .venv/bin/python benchmarks/animation.py

Each agent plays five episodes with seed 0. They are shown in order from the first, none left out.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import imageio_ffmpeg

ROOT = Path(__file__).resolve().parents[1]
GAMES = ("starpilot", "coinrun", "bossfight")
SECONDS = 10


def film(game: str, folder: Path) -> Path:
    """Record the agent's episodes, and return a playlist of them for ffmpeg."""
    command = [sys.executable, "-m", "procgen_kit", "rollout", f"pretrained/{game}.npz", "--seed=0"]
    command += [f"--video-dir={folder}", f"--out={folder / game}.json"]
    subprocess.run(command, cwd=ROOT, check=True)
    playlist = folder / f"{game}.txt"
    playlist.write_text("".join(f"file {p.name}\n" for p in sorted(folder.glob(f"{game}-*.mp4"))))
    return playlist


def main() -> None:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-loglevel", "error"]
    with tempfile.TemporaryDirectory() as scratch:
        for game in GAMES:
            command += ["-f", "concat", "-i", str(film(game, Path(scratch)))]
        command += ["-filter_complex", f"hstack={len(GAMES)}:shortest=1", "-t", str(SECONDS)]
        command += ["-c:v", "libwebp_anim", "-quality", "40", "-loop", "0"]
        subprocess.run([*command, str(ROOT / "docs/playing.webp")], check=True)


if __name__ == "__main__":
    main()
