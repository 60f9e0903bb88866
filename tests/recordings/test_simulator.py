from sklearn.ensemble import RandomForestClassifier

from thinwire.bundle.feature_spec import matching
from thinwire.bundle.pipeline import load_pipeline
from thinwire.recordings.simulator import simulate, simulated_pipeline


def test_the_seed_decides_the_data():
    assert simulate(ticks=50).equals(simulate(ticks=50))
    assert not simulate(ticks=50).equals(simulate(ticks=50, seed=1))


def test_the_pipeline_gives_each_channel_one_device():
    frame = simulate(sites=1, ticks=5, devices=30, channels=8)
    devices = load_pipeline(simulated_pipeline(devices=30)).devices.values()
    claimed = [name for device in devices for name in matching(device.channels[0], frame.columns)]
    assert claimed == frame.columns[2:-2]


def test_the_state_takes_several_devices_to_tell():
    train, test = simulate(sites=1), simulate(sites=1, seed=1)

    def score(pattern):
        forest = RandomForestClassifier(10, random_state=0)
        forest.fit(train.select(pattern).to_numpy(), train["state"].to_numpy())
        return forest.score(test.select(pattern).to_numpy(), test["state"].to_numpy())

    assert score("^._.*$") > 0.9
    assert max(score(f"^{device}_.*$") for device in "abc") < 0.6
