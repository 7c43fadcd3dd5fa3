"""The planner as the pure function that it is: made-up components and readings, and no tensors."""

import random

import pytest
import torch

from h3_kiln.errors import NoRoomAtAllError, NoRoomError
from h3_kiln.loaders.component import Component, Unit
from h3_kiln.memory.budget import Budget, Readings
from h3_kiln.memory.placement import Needs
from h3_kiln.memory.plan import (
    Holding,
    Reading,
    check_fits,
    plan_preloading,
    plan_reading_ahead,
    plan_release,
    plan_stage,
    plan_work,
)
from h3_kiln.memory.process_claims import Claim

GB = 10**9
CUDA = torch.device("cuda", 0)
GB10 = Readings(128 * GB, 115 * GB)


def component(kind, gigabytes, name="a"):
    """Of units of 1 GB each."""
    units = {f"unit.{index}": Unit(GB, None) for index in range(gigabytes)}
    return Component(kind, name, "bf16", (), units, options=name)


ENCODER = component("encoder", 15)
TRANSFORMER = component("transformer", 40)
OLD_TRANSFORMER = component("transformer", 40, "old")
VAE = component("vae", 1)
SAMPLING = Needs("sampling", TRANSFORMER, [], list(TRANSFORMER.units), working=2 * GB)
ENCODING = Needs("encoding", ENCODER, [], list(ENCODER.units), working=GB, one_pass=True)


def whole(part, **options):
    return Holding(part, frozenset(part.units), **options)


def reading(gigabytes, *holdings, ram=None, cap=None, **options):
    """Half a GB more, for the reader's buffers."""
    budget = Budget(int((gigabytes + 0.5) * GB), ram and ram * GB, cap and int((cap + 0.5) * GB))
    return Reading(CUDA, budget, holdings, **options)


def count(pieces):
    parts = [piece.component for piece in pieces]
    return {part: parts.count(part) for part in parts}


@pytest.mark.parametrize(
    ("readings", "reserve", "expected"),
    [
        (GB10, 0, 109.88),
        (GB10, 0.4, 109.88),  # ComfyUI's default is below the pack's own
        (GB10, 20, 95),
        (Readings(64 * GB, 60 * GB, 24 * GB), 0.4, 23.4),
        (Readings(64 * GB, 60 * GB, 24 * GB), 4, 20),
        (GB10, 200, 0),
    ],
)
def test_the_budget_leaves_the_larger_of_the_two_reserves(readings, reserve, expected):
    assert Budget.of(readings, reserve=int(reserve * GB)).device == pytest.approx(expected * GB)


def test_nothing_goes_while_all_fits():
    plan = plan_stage(SAMPLING, reading(100, whole(OLD_TRANSFORMER), whole(ENCODER), host_holds=20 * GB))
    assert (plan.evict, plan.from_host, len(plan.load)) == ([], 0, 40)


@pytest.mark.parametrize(
    ("budget", "host", "evicted", "from_host"),
    [
        (90, 10, {OLD_TRANSFORMER: 8}, 0),
        (55, 10, {OLD_TRANSFORMER: 40}, 3),
        (43, 10, {OLD_TRANSFORMER: 40, ENCODER: 5}, 10),
        (42, 0, {OLD_TRANSFORMER: 40, ENCODER: 15, VAE: 1}, 0),
    ],
)
def test_room_comes_from_the_replaced_model_then_the_host_then_the_least_useful(budget, host, evicted, from_host):
    plan = plan_stage(
        SAMPLING, reading(budget, whole(VAE), whole(OLD_TRANSFORMER), whole(ENCODER), host_holds=host * GB)
    )
    assert count(plan.evict) == evicted
    assert plan.from_host == pytest.approx(from_host * GB, abs=0.5 * GB)
    assert len(plan.placement.resident) == 40


def test_a_host_that_has_gone_into_the_reserve_is_asked_for_that_too():
    budget = Budget.of(Readings(128 * GB, 2 * GB), reserve=12 * GB)
    plan = plan_stage(SAMPLING, Reading(CUDA, budget, host_holds=100 * GB))
    assert plan.from_host == pytest.approx(52 * GB, abs=0.5 * GB)
    with pytest.raises(NoRoomError):
        check_fits(SAMPLING, Reading(CUDA, budget, host_holds=12 * GB))


def test_the_host_is_not_asked_when_the_cap_is_the_limit():
    plan = plan_stage(SAMPLING, reading(30, cap=30, host_holds=50 * GB))
    assert (plan.from_host, len(plan.placement.resident)) == (0, 25)


def test_the_encoder_streams_and_leaves_the_transformer_resident():
    plan = plan_stage(ENCODING, reading(50, whole(TRANSFORMER)))
    assert (plan.evict, len(plan.placement.resident)) == ([], 6)


def test_a_component_in_use_stays_even_if_the_stage_is_refused():
    with pytest.raises(NoRoomAtAllError, match=r"needs 4\.\d GB at the least, and 2\.5 GB is available\."):
        plan_stage(SAMPLING, reading(17, whole(ENCODER, in_use=True)))


def test_a_refusal_names_the_other_process_and_the_reserve():
    other = Claim(7, 0, "other.py", "host", held=60 * GB, working=0)
    with pytest.raises(NoRoomError, match=r"other\.py, pid 7\) holds 60\.0 GB.*--reserve-vram.*keep 50\.0 GB"):
        check_fits(SAMPLING, reading(1, others=[other], host_reserve=50 * GB))


def test_what_the_host_could_give_up_counts_before_a_refusal():
    check_fits(SAMPLING, reading(1, host_holds=10 * GB))
    results = Needs("decoding", VAE, list(VAE.units), ram=20 * GB)
    check_fits(results, reading(10, ram=5, host_holds_in_ram=30 * GB))
    with pytest.raises(NoRoomError, match="20.0 GB of RAM"):
        check_fits(results, reading(10, ram=5))


def test_beside_a_card_streamed_layers_are_staged_in_ram_that_the_host_may_have_pinned():
    staged = Holding(OLD_TRANSFORMER, staged=frozenset(list(OLD_TRANSFORMER.units)[:8]))
    plan = plan_stage(SAMPLING, reading(15, staged, ram=12))
    assert (len(plan.load), len(plan.stage), count(plan.unstage)) == (10, 12, {OLD_TRANSFORMER: 8})
    plan = plan_stage(SAMPLING, reading(15, ram=12, host_holds_in_ram=50 * GB))
    assert (len(plan.stage), plan.from_host_ram) == (30, 18 * GB)


def test_later_stages_are_read_ahead_only_if_nothing_has_to_go():
    assert count(plan_preloading(ENCODING, [SAMPLING], reading(57))) == {TRANSFORMER: 40}
    assert plan_preloading(ENCODING, [SAMPLING], reading(57, whole(VAE))) == []
    assert count(plan_reading_ahead(SAMPLING, 2 * GB, reading(58, whole(ENCODER)))) == {TRANSFORMER: 40}
    assert plan_reading_ahead(SAMPLING, 3 * GB, reading(58, whole(ENCODER))) == []


def test_a_release_and_plain_work_take_the_least_useful_and_no_more():
    holdings = [whole(VAE), whole(TRANSFORMER), whole(ENCODER)]
    assert count(plan_release(holdings, 17 * GB)) == {ENCODER: 15, TRANSFORMER: 2}
    from_host, evict = plan_work(6 * GB, reading(56, *holdings, host_holds=2 * GB))
    assert (from_host, count(evict)) == (2 * GB, {ENCODER: 4})


def test_any_plan_fits_its_budget_and_once_carried_out_has_nothing_left_to_do():
    rng = random.Random(0)
    planned = 0
    for _ in range(300):
        held = {
            part: frozenset(rng.sample(list(part.units), rng.randint(0, len(part.units))))
            for part in rng.sample([ENCODER, TRANSFORMER, OLD_TRANSFORMER, VAE], 4)
        }
        needs = rng.choice([SAMPLING, ENCODING])
        busy = rng.choice([None, VAE, OLD_TRANSFORMER])
        budget = rng.randint(1, 100)

        def now(held=held, busy=busy, budget=budget):
            return reading(budget, *(Holding(part, names, in_use=part is busy) for part, names in held.items()))

        try:
            plan = plan_stage(needs, now())
        except NoRoomError:
            assert budget - len(held.get(busy, ())) < 5  # two units in flight, and the working memory
            continue
        planned += 1
        assert busy not in count(plan.evict)
        for piece in plan.evict:
            held[piece.component] -= {piece.name}
        held[needs.component] |= set(plan.load)
        in_flight = 0 if held[needs.component] == set(needs.layers) else 2 + plan.placement.prefetch
        assert sum(map(len, held.values())) + in_flight + needs.working / GB <= budget + 0.5
        again = plan_stage(needs, now())
        assert (again.evict, again.load) == ([], [])
    assert planned > 200
