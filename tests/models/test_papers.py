"""Each fused network against a layer-by-layer implementation of its paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from srzoo.geometry.resampling import upsample_bicubic


def convolve(params, x):
    numbers = ("NHWC", "HWIO", "NHWC")
    return params["bias"] + lax.conv_general_dilated(
        x, params["kernel"], (1, 1), "SAME", None, None, numbers, precision="highest"
    )


def concatenate(*feature_maps):
    return jnp.concatenate(feature_maps, axis=-1)


def upsample(params, x, scale):
    for index, r in enumerate({2: [2], 3: [3], 4: [2, 2], 8: [2, 2, 2]}[scale]):
        x = convolve(params[f"step{index}"], x)
        n, h, w, _ = x.shape
        x = x.reshape(n, h, w, r, r, -1).transpose(0, 1, 3, 2, 4, 5).reshape(n, h * r, w * r, -1)
    return convolve(params["output"], x)


def apply_reference_csn(module, params, low_res):
    x0 = convolve(
        params["head"]["last"],
        convolve(params["head"]["middle"], convolve(params["head"]["first"], low_res)),
    )
    x, outputs = x0, []
    for block in (params[f"block{i}"] for i in range(module.blocks)):
        u, v = x[..., : module.features // 2], x[..., module.features // 2 :]
        for top, bottom in ((block[f"top{i}"], block[f"bottom{i}"]) for i in range(module.stages)):
            a = (u + v) / 2
            u = convolve(top["second"], jax.nn.relu(convolve(top["first"], u))) + a
            v = (
                convolve(
                    bottom["second"], concatenate(v, jax.nn.relu(convolve(bottom["first"], v)))
                )
                + a
            )
        x = x + 0.1 * convolve(block["merge"], concatenate(u, v))
        outputs.append(x)
    x = convolve(params["smooth"], convolve(params["fuse"], concatenate(x0, *outputs))) + x0
    return upsample(params["tail"], x, module.scale) + upsample_bicubic(
        low_res, module.scale, (1, 2)
    )


def apply_reference_fc2n(module, params, low_res):
    def concatenate_weighted(params, *feature_maps):
        return convolve(
            params["mix"],
            concatenate(*(a * x for a, x in zip(params["scalars"], feature_maps, strict=True))),
        )

    feature_maps = [convolve(params["head"], low_res)]
    for group in (params[f"group{i}"] for i in range(module.groups)):
        x = feature_maps[-1]
        for block in (group[f"block{i}"] for i in range(module.blocks)):
            h = convolve(block["join"]["last"], jax.nn.relu(convolve(block["widen"], x)))
            x = concatenate_weighted(block["join"], x, h)
        feature_maps.append(concatenate_weighted(group["join"], feature_maps[-1], x))
    return upsample(
        params["tail"],
        convolve(params["smooth"], concatenate_weighted(params["fuse"], *feature_maps)),
        module.scale,
    )


CSN = {"blocks": 2, "stages": 2, "features": 16, "growth": 4}
FC2N = {"groups": 2, "blocks": 2, "features": 12, "expansion": 2}


@pytest.mark.parametrize(
    ("name", "apply_reference", "fields"),
    [
        ("csn", apply_reference_csn, {"blocks": 1, "stages": 1, "features": 32, "growth": 16}),
        ("csn", apply_reference_csn, CSN | {"scale": 3}),
        ("csn", apply_reference_csn, CSN | {"scale": 4, "blocks": 1, "stages": 1, "features": 52}),
        (
            "csn",
            apply_reference_csn,
            CSN | {"scale": 8, "blocks": 1, "stages": 1, "features": 100, "channels": 2},
        ),
        ("csn", apply_reference_csn, CSN | {"channels": 7, "blocks": 1}),
        ("fc2n", apply_reference_fc2n, FC2N),
        ("fc2n", apply_reference_fc2n, {"groups": 1, "blocks": 1, "channels": 3, "scale": 3}),
        ("fc2n", apply_reference_fc2n, FC2N | {"scale": 8, "groups": 1}),
    ],
)
@pytest.mark.slow
def test_fused_network_values_and_gradients_match_the_paper(
    make_random_model, name, apply_reference, fields
):
    model = make_random_model(name, **fields)
    module, rng = model.module, np.random.default_rng(1)
    low_res = rng.random((2, 5, 7, module.channels), np.float32)
    cotangent = rng.standard_normal(
        (2, 5 * module.scale, 7 * module.scale, module.channels), np.float32
    )

    def compute_value_and_vjp(network):
        high_res, vjp_fn = jax.vjp(network, model.params, low_res)
        return high_res, vjp_fn(cotangent)

    actual_tree = jax.jit(
        lambda: compute_value_and_vjp(lambda params, x: module.apply({"params": params}, x))
    )()
    expected_tree = jax.jit(
        lambda: compute_value_and_vjp(lambda params, x: apply_reference(module, params, x))
    )()
    for actual, expected in zip(
        jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
