"""The env server and its clients, tested with real processes."""

import os
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

from evaluator.documents.errors import Failure
from evaluator.games import library
from evaluator.games.engine import LocalSource, SingleEpisode
from evaluator.games.interface import BudgetSpent, RuleBroken
from evaluator.games.settings import GameSettings
from evaluator.proxy import client
from evaluator.proxy.clock import running_seconds
from evaluator.proxy.ledger import read_ledger
from evaluator.proxy.protocol import MAX_MESSAGE, MessageKind, Terms, header, message, short_path
from evaluator.proxy.referee import Referee
from evaluator.proxy.remote import RemoteSource
from evaluator.proxy.rollout import SPARE_EPISODE_STEPS, rollout_levels
from evaluator.proxy.server_process import ServerProcess
from evaluator.proxy.videos import MAX_FRAMES, VIDEOS, RolloutVideos
from evaluator.rules.ranges import GAMES, longest_episode
from evaluator.rules.rules import load_rules

SECRET = 12345


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Start a server whose socket path exceeds the Unix limit, and point this process at it."""
    (deep := tmp_path / ("d" * 120)).mkdir()
    library.load()

    def start(
        game="starpilot",
        steps=None,
        episodes=None,
        seconds=600,
        ledger=None,
        videos=None,
        max_envs=8,
        **settings,
    ):
        terms = Terms(
            phase="rollout" if episodes else "train",
            game=GameSettings(env_name=game, **settings),
            seed=0,
            steps=steps,
            episodes=episodes,
            seconds=seconds,
            grace_seconds=10,
            max_envs=max_envs,
        )
        monkeypatch.setenv(library.SERVER_VARIABLE, str(deep / "socket"))
        return stack.enter_context(
            ServerProcess(deep / "socket", terms, SECRET, ledger=ledger, videos=videos)
        )

    with ExitStack() as stack:
        yield start


def local_games(count, **settings):
    return LocalSource(np.random.SeedSequence(SECRET)).open(GameSettings(**settings), count)


ONE_STEP_EPISODES = {"game": "jumper", "start_level": 5, "num_levels": 1}


@pytest.mark.parametrize(
    "settings",
    [
        ONE_STEP_EPISODES,
        {"game": "starpilot"},
        *(pytest.param({"game": g}, marks=pytest.mark.slow) for g in GAMES if g != "starpilot"),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_the_proxy_matches_the_local_engine(serve, settings):
    engine_settings = {"env_name" if key == "game" else key: v for key, v in settings.items()}
    local, rng = local_games(2, **engine_settings), np.random.default_rng(0)
    server, envs = serve(**settings), client.make_vec(2)
    assert (envs.reset()[0] == local.frames).all()
    episodes = []
    while len(episodes) < 2:
        actions = rng.integers(15, size=2)
        for proxied, direct in zip(envs.step(actions), local.step(actions), strict=False):
            assert proxied.dtype == direct.dtype and (proxied == direct).all()
        episodes += local._source.take_episodes()
    report = server.finish()
    assert (report.steps, report.returns) == (
        local._source.steps,
        tuple(e.raw_return for e in episodes),
    )
    assert (episodes[0].steps == 1) == (settings is ONE_STEP_EPISODES)


def test_the_clients_follow_their_apis_and_see_no_level_seed(serve):
    server = serve(**ONE_STEP_EPISODES)
    envs, new, old = client.make_vec(3), client.make(), client.make("gym")
    assert envs.metadata["autoreset_mode"] is gymnasium.vector.AutoresetMode.SAME_STEP
    assert envs.reset(seed=1)[0] in envs.observation_space
    assert envs.step(envs.action_space.sample())[4] == {}
    for _ in range(2):
        assert new.reset()[0] in new.observation_space and old.reset().shape == (64, 64, 3)
        assert (new.step(4)[1:], old.step(4)[1:]) == ((0, True, False, {}), (0, True, {}))
    assert client.terms().game.score_range.return_max == 10
    assert str(SECRET) not in client.terms().model_dump_json()
    assert server.finish().violation is None


def test_all_clients_share_one_budget(serve):
    server, many, one = serve(steps=10), client.make_vec(4), client.make()
    many.step([0] * 4), one.step(0), many.step([0] * 4)
    assert client.budget().steps == 1 and 0 < client.budget().seconds < 600
    with pytest.raises(BudgetSpent):
        many.step([0] * 4)
    with pytest.raises(BudgetSpent):
        one.step(0)
    assert client.budget().steps == 0 and client.budget().seconds <= 5
    report = server.finish()
    assert (report.steps, report.ended_by, report.violation) == (9, "steps", None)


def test_no_step_is_taken_after_the_time(serve, wait_for):
    server = serve(seconds=0.01)
    wait_for(lambda: server.report.ended_by == "time")
    with pytest.raises(BudgetSpent):
        client.make().step(0)
    assert (server.finish().steps, server.report.seconds) == (0, 0.01)


def test_requested_settings_are_ignored_and_envs_are_limited(serve):
    local, server = local_games(8, env_name="starpilot"), serve()
    envs = client.make_vec(8, num_levels=1, use_backgrounds=False)
    assert (envs.reset()[0] == local.frames).all()
    with pytest.raises(Failure, match="at most 8 envs"):
        client.make()
    envs.close()
    client.make().step(0)
    assert server.finish().ignored == ("num_levels", "use_backgrounds")


def episodes_on_the_levels(count, game="starpilot"):
    """The first frame, the return and the length of each level's episode, from a plain engine."""
    episodes = []
    for level in rollout_levels(SECRET, GameSettings(env_name=game), count):
        games = local_games(1, env_name=game, start_level=level, num_levels=1)
        first_frame = games.frames[0].tobytes()
        while not games.step([9]).ends[0]:
            pass
        (episode,) = games._source.take_episodes()
        episodes.append((first_frame, episode.raw_return, episode.steps))
    return episodes


@pytest.mark.parametrize("sizes", [[1], [3], [8], [2, 1, 1]], ids=str)
def test_a_rollout_plays_the_same_levels_however_its_envs_are_opened(serve, sizes):
    expected, server = episodes_on_the_levels(5), serve(episodes=5)
    client.make().close()  # As to look at the spaces. No call declares `slots`.
    groups = [client.make_vec(size) for size in sizes]
    seen = [frame.tobytes() for envs in groups for frame in envs.reset()[0][envs.live]]
    while any(envs.live.any() for envs in groups):
        for envs in groups:
            frames, _, ends, _, _ = envs.step([9] * envs.num_envs)
            seen += [frame.tobytes() for frame in frames[ends & envs.live]]
    report = server.finish()
    first_frames, returns, lengths = zip(*expected, strict=True)
    assert sorted(seen) == sorted(first_frames) and len(set(seen)) == 5
    assert sorted(report.returns) == sorted(returns) and len(set(returns)) > 1
    assert (report.steps, report.ended_by, report.mistakes) == (sum(lengths), "episodes", ())


def test_running_ahead_or_reconnecting_skips_no_episode(serve):
    expected, server = episodes_on_the_levels(5), serve(episodes=5)
    first = client.make(slots=2)
    frame = [first.step(9) for _ in range(10)][-1][0]
    second = client.make(slots=99)
    first.close()
    again = client.make()
    assert (again.reset()[0] == frame).all()
    for env, share in ((again, 3), (second, 2)):
        ends = 0
        while env.live:
            ends += env.step(9)[2]
        assert ends == share
    assert sorted(server.finish().returns) == sorted(each[1] for each in expected)


def test_an_env_with_no_episode_left_gives_no_experience_but_can_be_stepped(serve):
    (_, (_, _, length)), server = episodes_on_the_levels(2), serve(episodes=2)
    waiting, finished, spare = client.make(slots=6), client.make(), client.make_vec(4)
    while finished.live:
        frame = finished.step(9)[0]
    spare_frames = spare.reset()[0]
    assert (spare_frames == waiting.reset()[0]).all() and not spare.live.any()
    ends = []
    for actions in np.random.default_rng(0).integers(15, size=(SPARE_EPISODE_STEPS, 4)):
        frames, rewards, *_ = spare.step(actions)
        assert (frames == spare_frames).all() and not rewards.any()
        same_frame, reward, ended, _, _ = finished.step(actions[0])
        assert (same_frame == frame).all() and reward == 0
        ends.append(ended)
    assert np.flatnonzero(ends).tolist() == [SPARE_EPISODE_STEPS - 1]  # So that a wait for it ends.
    finished.step(0), finished.reset()
    report = server.finish()
    assert report.steps == length and report.violation is None


def test_an_agent_that_counts_episode_ends_sees_only_the_scored_ones(serve):
    server, envs = serve("bigfish", episodes=12), [client.make() for _ in range(8)]
    ends = 0
    while ends < 12:
        ends += sum(env.step(4)[2] for env in envs)
    assert server.finish().ended_by == "episodes"


def test_the_clock_is_refunded_only_the_engines_time_on_scored_episodes():
    terms = Terms.by_rules(load_rules("smoke"), GameSettings(env_name="bossfight"), 0, False)
    referee = Referee(terms, SECRET, terms.game, None, RolloutVideos(None))
    live, spare = referee.open(2, 66, {}), referee.open(64, None, {})

    rollout = referee._rollout
    before = rollout.engine_seconds, time.thread_time()
    for _ in range(20):
        referee.step(live, np.full(2, 4, np.int32))
    refunded = rollout.engine_seconds
    assert 0 < refunded - before[0] < time.thread_time() - before[1]
    for _ in range(20):
        referee.step(spare, np.full(64, 4, np.int32))
        referee.close(referee.open(8, None, {}))
    assert rollout.engine_seconds == refunded
    assert referee.seconds + refunded <= running_seconds() - referee._clock_start


def test_mistakes_that_leave_episodes_unplayed_are_named(serve):
    server, unused, envs = serve(episodes=2), client.make(slots=4), client.make_vec(2)
    envs.step([4, 4])
    declared, idle = server.finish().mistakes
    assert "slots=4 but opened 3" in declared and "never stepped 1 of its 3" in idle and unused.live


def test_an_unused_env_is_named_even_if_too_few_episodes_reach_it(serve):
    server, envs, unused = serve(episodes=2), client.make_vec(4), client.make()
    while envs.live.any():
        envs.step([4] * 4)
    unused.close()
    (idle,) = server.finish().mistakes
    assert "never stepped 1 of its 5" in idle


def test_open_envs_play_the_shares_of_closed_ones(serve):
    expected, server = episodes_on_the_levels(7), serve(episodes=7)
    client.make_vec(5).close()
    envs = client.make_vec(2)
    while envs.live.any():
        envs.step([9, 9])
    report = server.finish()
    assert sorted(report.returns) == sorted(each[1] for each in expected) and not report.mistakes


def test_an_env_is_not_handed_the_middle_of_an_episode(serve):
    server, closed, env = serve(episodes=2), client.make(), client.make()
    closed.step(4), closed.close()
    while not env.step(4)[2]:
        pass
    env.reset()
    assert not env.live and server.finish().violation is None


def test_a_vector_env_too_large_for_one_message_is_refused_when_opened(serve):
    server = serve(max_envs=20_480)
    with pytest.raises(Failure, match="at most 8,191 envs"):
        client.make_vec(8192)
    assert server.finish().violation is None
    assert len(header(MessageKind.STEP)) + 4 * 8191 <= MAX_MESSAGE


def test_the_training_curve_begins_once_every_env_has_ended_an_episode(serve):
    """In maze the first episodes to end are all wins, worth 10. The others end at step 500."""
    server, rng = serve("maze", steps=10**6, max_envs=33), np.random.default_rng(0)
    probe, envs = client.make_vec(1), [client.make_vec(16) for _ in range(2)]
    probe.step([4])
    for _ in range(900):
        for each in envs:
            each.step(rng.integers(9, size=16))
    report = server.finish()
    steps, returns = zip(*report.return_bins.curve(report.steps), strict=True)
    assert 499 * 32 < steps[0] < 520 * 32 and 2 < min(returns) <= max(returns) < 8


def test_the_training_curve_survives_an_interruption(serve, tmp_path):
    for _ in range(2):
        server = serve(steps=10**6, ledger=tmp_path / "ledger.json")
        envs = client.make_vec(8)
        for _ in range(600):
            envs.step([9] * 8)
        report = server.finish()
    bins = report.return_bins
    steps = [step for step, _ in bins.curve(report.steps)]
    assert steps[0] < 4800 < steps[-1] <= 9600 and bins.width == 128 and sum(bins.return_sums) > 0


def test_the_first_episodes_of_a_rollout_are_recorded_as_videos(serve, tmp_path):
    expected = episodes_on_the_levels(4)[:3]
    server, envs = serve(episodes=4, videos=tmp_path / "videos"), client.make_vec(2)
    while envs.live.any():
        envs.step([9, 9])
    server.finish()
    index = VIDEOS.read(tmp_path / "videos/videos.json")["videos"]
    for video, (first_frame, raw_return, steps) in zip(index, expected, strict=True):
        assert (video["return"], video["steps"]) == (raw_return, steps)
        _, *frames = imageio_ffmpeg.read_frames(tmp_path / "videos" / video["file"])
        shown = np.frombuffer(frames[0], np.uint8).reshape(128, 128, 3)[::2, ::2].ravel()
        assert len(frames) == min(steps, MAX_FRAMES)
        assert np.abs(shown.astype(int) - np.frombuffer(first_frame, np.uint8)).mean() < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("violate", "reason"),
    [
        (lambda envs: envs.step([0, -1]), "action -1 is outside"),
        (lambda envs: envs.step([0, 2**32]), "outside 0..14"),
        (lambda envs: (envs.step([0, 0]), envs.reset()), "mid-episode"),
        (lambda envs: envs.get_state(), "saved or loaded"),
    ],
)
def test_a_broken_rule_is_refused_and_recorded_by_the_server(serve, violate, reason):
    server, envs = serve(), client.make_vec(2)
    with pytest.raises(RuleBroken, match=reason):
        violate(envs)
    with pytest.raises(RuleBroken):
        client.make().step(0)
    assert reason in server.finish().violation


def test_every_malformed_message_is_answered_and_none_takes_a_step(serve):
    server, rng = serve(), random.Random(0)
    bodies = [b"", b"[]", b"{", b"\xff", b"[" * 9000, b'{"count": true}', b'{"count": -1}']
    requests = [
        b"",
        b"\1",
        header(MessageKind.HELLO) + bytes(MAX_MESSAGE),
        header(MessageKind.SET_STATE),
    ]
    requests += [header(MessageKind.OPEN) + body for body in bodies]
    requests += [header(MessageKind.STEP) + bytes(size) for size in (0, 3, 8, 40_000)]
    requests += [bytes([rng.choice([0, 2, 255])]) + rng.randbytes(20) for _ in range(50)]
    requests += [bytes([1, rng.randrange(8, 256)]) + rng.randbytes(20) for _ in range(50)]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
        with short_path(server.address) as path:
            raw.connect(path)
        for opened in (False, True):
            for request in requests:
                raw.send(request)
                assert raw.recv(MAX_MESSAGE)[:2] == header(MessageKind.BROKEN), request[:20]
            if not opened:
                raw.send(message(MessageKind.OPEN, count=1))
                _, (buffer,), _, _ = socket.recv_fds(raw, MAX_MESSAGE, 1)
    with pytest.raises(PermissionError):
        os.ftruncate(buffer, 0)
    os.close(buffer)
    assert server.finish().steps == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_client_used_after_a_fork_fails_at_once(serve):
    server, env = serve(), client.make()
    if not (child := os.fork()):
        try:
            env.step(0)
        except Failure as failure:
            os._exit(7 if "before a fork" in str(failure) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    env.step(0)
    assert server.finish().steps == 1


def test_under_the_judge_a_local_engine_is_refused_and_a_dead_server_raises(serve):
    server = serve()
    with pytest.raises(Failure, match="local engine is refused under the judge"):
        local_games(1, env_name="maze")
    with closing(RemoteSource()) as source:
        server.process.kill()
        with pytest.raises(Failure, match="env server"):
            source.budget()


def test_the_ledger_is_never_behind_the_steps_and_is_exact_after_a_clean_exit(serve, tmp_path):
    ledger = tmp_path / "ledger.json"
    server = serve(steps=1000, ledger=ledger)
    envs = client.make_vec(8)
    for step in range(1, 71):
        envs.step([4] * 8)
        assert 8 * step <= read_ledger(ledger).steps <= 8 * step + 256
    report = server.finish()
    assert read_ledger(ledger).steps == report.steps == 560

    serve(steps=1000, ledger=ledger)
    assert client.budget().steps == 440 and client.budget().seconds < 600 - report.seconds
    with pytest.raises(client.RuleBroken):
        client.make_vec(1).step([15])
    assert read_ledger(ledger).violation


def test_episode_statistics_count_every_step_and_reward(serve):
    local = local_games(2, env_name="starpilot")
    serve()
    envs = client.EpisodeStatistics(client.make_vec(2))
    with pytest.warns(UserWarning, match="the judge chooses the levels"):
        envs.reset(seed=1)
    reported = []
    for actions in np.random.default_rng(0).integers(15, size=(600, 2)):
        local.step(actions)
        info = envs.step(actions)[-1]
        for slot in np.flatnonzero(info.get("_episode", [])):
            reported.append((slot, info["episode"]["r"][slot], info["episode"]["l"][slot]))
    played = [(each.slot, each.raw_return, each.steps) for each in local._source.take_episodes()]
    assert len(played) > 4 and reported == played and envs.live.all()


def test_the_registered_gymnasium_env_uses_the_server_and_hides_the_levels(serve, root):
    serve("leaper", steps=100)
    script = """if True:
        import gymnasium, pytest
        from evaluator.proxy import client

        name = "procgen_kit.gym:procgen/leaper-v0"
        with pytest.raises(Exception, match="autoreset_mode='SameStep'"):
            gymnasium.make_vec(name, 2)
        env, envs = gymnasium.make(name), gymnasium.make_vec(name, 2, autoreset_mode="SameStep")
        infos = [env.reset()[1], env.step(4)[4], envs.reset()[1], envs.step([4, 4])[4]]
        with pytest.raises(client.RuleBroken, match="takes no level_seed"):
            env.reset(options={"level_seed": 1})
        print(infos, client.budget().steps)
        """
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout == "[{}, {}, {}, {}] 97\n", done.stderr


def test_the_kit_s_batch_and_rollout_flags_have_no_levels_under_the_judge(serve, build, cli):
    serve(steps=256)
    assert (build().algorithm.sample()["level_seed"] == -1).all()
    status, printed = cli("rollout", "--level=3")
    assert status == 2 and "the judge chooses the levels and hides them" in printed, printed


@pytest.mark.parametrize(
    ("game", "actions", "outcomes"),
    [
        ("maze", [4], {"timed out": 0}),
        ("maze", range(9), {"won": 10, "timed out": 0}),
        ("coinrun", [7, 8], {"won": 10, "lost": 0}),
    ],
)
def test_the_server_records_how_each_episode_ended(serve, game, actions, outcomes):
    server, envs = serve(game, episodes=8), client.make_vec(8)
    rng = np.random.default_rng(0)
    while envs.live.any():
        assert envs.step(rng.choice(actions, 8))[-1] == {}
    report = server.finish()
    assert set(zip(report.outcomes, report.returns, strict=True)) == set(outcomes.items())


@pytest.mark.slow
@pytest.mark.parametrize("game", ["bigfish", "heist", "leaper", "maze", "miner", "plunder"])
def test_no_episode_outlasts_its_game_s_step_limit(game):
    episode = SingleEpisode(GameSettings(env_name=game), level=1)
    while not episode.step(4)[1]:
        pass
    assert episode.steps <= longest_episode(game)
    assert (episode.outcome == "timed out") == (game not in ("bigfish", "plunder"))


def test_a_failure_of_ffmpeg_is_reported_and_leaves_no_file(serve, tmp_path, monkeypatch):
    (ffmpeg := tmp_path / "ffmpeg").write_text(
        "#!/bin/sh\ncat >/dev/null; echo No room >&2; exit 3"
    )
    ffmpeg.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(ffmpeg))
    server, env = serve(episodes=1, videos=tmp_path / "videos"), client.make()
    while env.live:
        env.step(4)
    report = server.finish()
    assert report.video_error.endswith("episode-1.mp4: ffmpeg exited with status 3. No room")
    assert len(report.returns) == 1 and list((tmp_path / "videos").iterdir()) == []
