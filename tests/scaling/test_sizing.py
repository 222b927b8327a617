import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.configs import UserError, config_from_dict, load_config
from manyheads.configs.sizing import sized
from manyheads.model import Network


def dial(name, parameters, *overrides):
    config = load_config(name, overrides)
    values = sized(config, parameters, 1000, [override.partition("=")[0] for override in overrides])
    unset = dict.fromkeys(["model.ffn_width", "model.head_size", "optim.decay_steps"])
    return config_from_dict(config.to_dict(), unset | values | {"model.vocab_size": 1000})


@settings(max_examples=25)
@given(st.floats(5.3, 11), st.sampled_from(["decoder", "gpt2", "llama-8b", "transformer"]))
def test_the_network_has_about_the_parameters_asked_for(digits, name):
    config = dial(name, round(10**digits))
    assert Network(config.model).parameter_count() == pytest.approx(10**digits, rel=0.15)
    assert 16 <= config.model.width / config.model.blocks <= 200


@pytest.mark.parametrize(("parameters", "width", "tokens"), [(85e6, 768, 2**18), (6.4e9, 4096, 2**22)])
def test_shapes_and_batches_are_near_those_of_gpt2_and_llama(parameters, width, tokens):
    config = dial("decoder", int(parameters), "data.seq_len=1024")
    assert config.model.width == width
    assert config.train.batch * 1024 == pytest.approx(tokens, rel=0.5)


def test_what_the_user_set_stays_and_the_rest_makes_up_for_it():
    config = dial("decoder", 50_000_000, "model.layers=3", "model.heads=8", "train.batch=7")
    assert (config.model.layers, config.model.heads, config.train.batch) == (3, 8, 7)
    assert Network(config.model).parameter_count() == pytest.approx(5e7, rel=0.1)
    grouped = dial("llama-8b", 7 * 10**9).model
    assert grouped.heads == 4 * grouped.kv_heads
    with pytest.raises(UserError, match=r"model\.heads=1031"):
        sized(load_config("decoder").replace({"model.heads": 1031}), 10**6, 1000, ["model.heads"])
