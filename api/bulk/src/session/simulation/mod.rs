//! Scheduling and failover, on a simulated network of eight rails beside tcp.
//!
//! `UDAPL_SEEDS=FIRST..END` chooses the seeded runs.

mod ledger;
mod network;
mod world;

use std::time::Duration;

use ledger::{CELL, Order, SLOT, SLOTS};
use network::Condition;
use world::{MS, PATHS, World};

use super::Reach;

fn order(cells: usize, is_write: bool) -> Order {
    Order { cells, is_write, notifies: true, ..Order::default() }
}

/// A world whose paths have all been measured.
fn warm(paths: usize, shape: impl FnOnce(&mut [network::Link])) -> World {
    let mut world = World::new(1, paths, shape);
    (0..4).for_each(|round| _ = world.time(order(SLOT, round % 2 == 0)));
    world
}

fn retries(world: &World) -> u64 {
    world.sides[0].session.paths().map(|(_, path)| path.retries).sum()
}

fn bytes_on(world: &World, path: usize) -> u64 {
    world.sides[0].session.paths().nth(path).unwrap().1.bytes
}

/// One random change of the network or of the programs.
fn disturb(world: &mut World) {
    let (side, path, choice) =
        (world.random.usize(..2), world.random.usize(..world.links.len()), world.random.u8(..20));
    let jobs = &world.ledger.jobs;
    let job = world.random.choice(jobs.len().saturating_sub(4)..jobs.len()).map(|id| (id, jobs[id].order));
    let runs = |side: usize| !world.sides[side].is_stopped;
    match (choice, job) {
        (0..8, _) if runs(side) => {
            let random = &mut world.random;
            let order = Order {
                side,
                slot: random.usize(..SLOTS),
                cells: [1, 3, 20, 100][random.usize(..4)],
                is_write: random.u8(..3) > 0,
                notifies: random.bool(),
                timeout: (random.u8(..4) == 0).then(|| Duration::from_micros(1 << random.u8(..20))),
                is_paged: random.u8(..4) == 0 && !world.sides[1 - side].is_stopped,
            };
            if world.ledger.is_free(side, order.slot) {
                world.start(order);
            }
        }
        (8 | 9, Some((id, order))) if runs(order.side) => world.cancel(id),
        (10 | 11, Some((id, order))) if order.is_paged && runs(1 - order.side) => world.recall(id),
        (12, _) if runs(side) => {
            let padding = [0, 0, 5000, 100_000][world.random.usize(..4)];
            world.send_numbered(side, padding);
        }
        (13 | 14, _) => {
            let condition = [Condition::BlackHole, Condition::MtuHole, Condition::Down(side)][world.random.usize(..3)];
            world.set_condition(path, condition);
        }
        (15, _) => (0..world.links.len()).for_each(|path| world.set_condition(path, Condition::Sound)),
        (16, _) => world.links[path].speed = [1e6, 1e7, 1e9][world.random.usize(..3)],
        (17, _) => world.links[path].loss = (0.2, MS * (1 << world.random.u8(..10))),
        (18, _) => world.set_stopped(side, runs(side)),
        (19, _) => world.break_connection(side, path),
        _ => {}
    }
}

/// Returns whether the peers were still connected at the end. A stopped client that has cut its last rail seems to have exited.
fn play(seed: u64) -> bool {
    let is_lost = |world: &World| world.sides.iter().any(|side| side.session.is_over());
    let mut world = World::new(seed, [1, 2, 3, PATHS][seed as usize % 4], |links| {
        // In every third run the memory is a GPU's, which only some cards reach.
        let mut random = fastrand::Rng::with_seed(!seed);
        for reach in links.iter_mut().flat_map(|link| &mut link.reach).filter(|_| seed.is_multiple_of(3)) {
            *reach = [Reach::Direct, Reach::Flushed, Reach::Staged][random.usize(..3)];
        }
    });
    for _ in 0..24 {
        disturb(&mut world);
        let pause = Duration::from_micros(1 << world.random.u8(..20));
        if world.run_until(pause, is_lost) {
            return false;
        }
    }
    for path in 0..world.links.len() {
        world.links[path].speed = 1e9;
        world.links[path].loss.0 = 0.0;
        world.set_condition(path, Condition::Sound);
    }
    (0..2).for_each(|side| world.set_stopped(side, false));
    assert!(world.run_until(59_000 * MS, |world| world.ledger.is_quiet() || is_lost(world)), "it never finished");
    if is_lost(&world) {
        return false;
    }
    let last = world.start(order(3, true));
    assert!(world.run_until(59_000 * MS, |world| world.ledger.jobs[last].outcome.is_some()));
    world.ledger.check_end();
    !is_lost(&world)
}

#[test]
fn seeded_faults_break_no_promise() {
    let seeds = std::env::var("UDAPL_SEEDS").unwrap_or("0..2000".into());
    let (first, end) = seeds.split_once("..").expect("UDAPL_SEEDS is FIRST..END");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let survives = |seed: &u64| std::panic::catch_unwind(|| play(*seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    let (lost, all) = (seeds.clone().filter(|seed| !survives(seed)).count(), seeds.count());
    assert!(lost <= 1 + all / 100, "{lost} of {all} runs lost their peer");
}

#[test]
fn eight_rails_are_nearly_eight_times_as_fast_as_one() {
    for is_write in [false, true] {
        let [one, eight] = [2, PATHS].map(|paths| warm(paths, |_| {}).time(order(SLOT, is_write)));
        assert!(eight * 7 < one, "{eight:?} beside {one:?}");
    }
}

#[test]
fn a_gpus_memory_goes_by_the_cards_that_reach_it_and_is_staged_once_those_are_down() {
    let mut world = warm(4, |links| {
        links.iter_mut().for_each(|link| link.reach = [Reach::Staged; 2]);
        links[2].reach = [Reach::Direct; 2];
        links[3].reach[0] = Reach::Direct;
    });
    for path in [2, 3, 1, 0] {
        world.time(order(64, true));
        let before = [0, 1, 2, 3].map(|path| bytes_on(&world, path));
        (0..2).for_each(|round| _ = world.time(order(64, round == 0)));
        assert_eq!(Vec::from_iter((0..4).filter(|path| bytes_on(&world, *path) > before[*path])), [path]);
        world.set_condition(path, Condition::Down(0));
    }
}

#[test]
fn a_hung_gpu_holds_up_no_batch_on_the_host_whatever_the_paths_speeds() {
    for (speed, cells) in [1e6, 1e8, 3e8, 1e9].into_iter().flat_map(|speed| [4, 32, 100, SLOT].map(|it| (speed, it))) {
        for is_write in [false, true] {
            let mut world = warm(3, |links| links[2].speed = speed);
            let set_reach = |world: &mut World, reach| world.links.iter_mut().for_each(|link| link.reach[0] = reach);
            world.set_gpus_hung(true);
            set_reach(&mut world, Reach::Staged);
            let on_gpu = world.start(order(cells, is_write));
            set_reach(&mut world, Reach::Direct);
            let on_host = world.start(Order { slot: 1, ..order(cells, is_write) });
            let has_ended = world.run_until(5000 * MS, |world| world.ledger.jobs[on_host].outcome.is_some());
            assert!(has_ended, "{cells} cells, beside a path of {speed} B/s");
            world.set_gpus_hung(false);
            [on_host, on_gpu].into_iter().for_each(|id| _ = world.finish(id));
        }
    }
}

#[test]
fn a_further_path_never_makes_a_batch_slower() {
    for (speed, latency) in [(1e6, 10), (1e7, 10), (1e8, 10), (5e8, 10), (1e9, 1000), (1e9, 20_000)] {
        let mut alone = warm(2, |_| {});
        let mut both = warm(3, |links| (links[2].speed, links[2].latency) = (speed, Duration::from_micros(latency)));
        for cells in [1, 4, 32, 128, SLOT] {
            let [alone, both] = [&mut alone, &mut both].map(|world| world.time(order(cells, false)));
            assert!(
                both <= alone.mul_f64(1.05),
                "{cells} cells, {speed} B/s, {latency} µs: {both:?}, and {alone:?} alone"
            );
        }
    }
}

#[test]
fn a_dead_path_costs_under_a_second_and_one_that_is_reported_under_50_ms() {
    let faults = [(Condition::BlackHole, 1000), (Condition::MtuHole, 1000), (Condition::Down(0), 50)];
    for (path, (condition, limit)) in (1..3).flat_map(|path| faults.map(|fault| (path, fault))) {
        let mut world = warm(PATHS, |_| {});
        let usual = world.time(order(SLOT, true));
        world.set_condition(path, condition);
        let first = world.time(order(SLOT, true));
        assert!(first < usual + limit * MS && retries(&world) > 0, "{condition:?}: {first:?}");
        let before = bytes_on(&world, path);
        for _ in 0..20 {
            world.run_for(150 * MS);
            assert!(world.time(order(SLOT, true)) < 2 * usual, "{condition:?} cost more than once");
        }
        assert_eq!(bytes_on(&world, path), before);
        world.set_condition(path, Condition::Sound);
        world.run_for(2000 * MS);
        world.time(order(SLOT, true));
        assert!(bytes_on(&world, path) > before, "{condition:?}: the path never came back");
    }
}

#[test]
fn a_path_that_loses_long_frames_from_the_start_holds_up_no_batch() {
    let mut world = World::new(1, 3, |links| links[2].condition = Condition::MtuHole);
    for _ in 0..20 {
        assert!(world.time(order(128, false)) < 10 * MS);
        world.run_for(200 * MS);
    }
}

#[test]
fn loss_congestion_and_a_stopped_peer_are_not_death() {
    let mut lossy = warm(2, |_| {});
    lossy.links[1].loss = (0.02, 540 * MS);
    (0..500).for_each(|_| _ = lossy.time(order(1, true)));
    // One packet is lost again and again, while the path carries others.
    let mut slowest = Duration::ZERO;
    for _ in 0..10 {
        lossy.links[1].loss = (1.0, 3000 * MS);
        let (start, id) = (lossy.now, lossy.start(order(1, true)));
        lossy.links[1].loss.0 = 0.0;
        slowest = slowest.max(lossy.finish(id) - start);
    }
    assert!(slowest > 1000 * MS);

    let mut congested = warm(1, |_| {});
    congested.links[0].speed = 1e5;
    congested.time(order(64, true));

    let mut stopped = warm(PATHS, |_| {});
    stopped.set_stopped(1, true);
    let id = stopped.start(order(SLOT, true));
    stopped.run_for(9000 * MS);
    stopped.set_stopped(1, false);
    stopped.finish(id);
    assert!(stopped.sides[0].session.paths().all(|(_, path)| path.cause.is_empty()));

    assert_eq!([&lossy, &congested].map(retries), [0; 2]);
    assert_eq!(bytes_on(&lossy, 0), 0);
}

#[test]
fn batches_go_oldest_first_and_short_ones_pass_long_ones() {
    let mut world = warm(2, |_| {});
    let (start, layer) = (world.now, Duration::from_secs_f64((SLOT * CELL) as f64 / 1e9));
    let layers = [0, 1, 2].map(|slot| world.start(Order { slot, ..order(SLOT - slot, false) }));
    world.run_for(5 * MS);
    // It waits behind one window, and so does the answer to its notification.
    assert!(world.time(Order { slot: 3, ..order(1, false) }) < 6 * MS);
    for (index, id) in layers.into_iter().enumerate() {
        assert!(world.finish(id) - start < layer.mul_f64(1.05 + index as f64));
    }
}

#[test]
fn short_batches_never_starve_a_long_one() {
    let mut world = warm(2, |_| {});
    let long = world.start(order(512, false));
    let mut short: std::collections::VecDeque<_> = (0..200).map(|_| world.start(order(4, false))).collect();
    while world.ledger.jobs[long].outcome.is_none() {
        assert!(world.ledger.jobs.len() < 2000);
        world.finish(short.pop_front().unwrap());
        short.push_back(world.start(order(4, false)));
    }
}
